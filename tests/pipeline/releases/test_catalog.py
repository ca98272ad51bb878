"""`modelkiln catalog`"""

import hashlib
import json
import shutil

import requests

from tests.support.echo_models import write_echo_models
from tests.support.http_server import serve
from tests.support.kiln import ROOT, TINY, edit_manifest


def catalog(kiln, name="catalog.json"):
    return json.loads((kiln.folder / "artifacts/cpu" / name).read_text())


def test_a_file_is_put_together_from_the_catalogs_urls(kiln, echoes):
    release = shutil.copytree(echoes.release("in_parts"), kiln.release("in_parts"))
    with serve() as server:
        for path in release.iterdir():
            server.add(f"v1/in_parts/{path.name}", path.read_bytes())
        kiln.registry({"in_parts": TINY}, catalog={"base_url": server.url("v1/")}).run("catalog")
        (model,) = catalog(kiln)["models"]
        file = next(file for file in model["files"] if file["name"] == "network_tinygrad.pkl")
        whole = b"".join(requests.get(part["url"]).content for part in file["parts"])
        assert file["sha256"] in requests.get(file["index"]["url"]).text
    assert (len(whole), hashlib.sha256(whole).hexdigest(), None) == (file["size"], file["sha256"], file["url"])
    assert (catalog(kiln)["format_version"], model["synthetic"], model["ran_on_hardware"]) == (1, True, True)


def test_a_model_that_failed_or_does_not_verify_is_left_out(kiln):
    kiln.registry(dict.fromkeys(("good", "broken", "damaged"), TINY)).run()
    (kiln.release("damaged") / "network_tinygrad.pkl").write_bytes(b"")
    (kiln.release("good") / "NOTES.md").touch()
    kiln.write("artifacts/cpu/catalog_starpilot.json", '{"models": ["by hand"]}')
    kiln.registry({"good": TINY, "broken": {"onnx": "gone.onnx"}, "damaged": TINY, "new": TINY}).fail("release:broken")
    output = kiln.run("catalog").output
    assert kiln.release("broken").exists()
    assert [model["id"] for model in catalog(kiln)["models"]] == ["good"]
    assert "left out broken: its last build failed, at fetch:broken:network" in output
    assert "listed   good (synthetic)\n" in output and catalog(kiln, "catalog_starpilot.json") == {
        "models": ["by hand"]
    }
    output = kiln.registry({"good": {"onnx": {"synthetic": "network", "seed": 1}}}).run("catalog").output
    assert "listed   good (synthetic) (stale, by fetch:good:network: " in output
    shutil.rmtree(kiln.release("good"))
    kiln.fail("catalog")
    assert catalog(kiln)["models"] == []


def test_a_release_that_could_not_load_is_left_out(kiln):
    stored = ROOT / "tests/format_1_published/releases"
    for name in ("v25", "v26"):
        shutil.copytree(stored / name, kiln.release(name))
    kiln.registry({"v25": TINY, "v26": {"onnx": {"synthetic": "supercombo"}, "cameras": ["1344x760"]}})
    edit_manifest(kiln.release("v25"), lambda manifest: manifest["toolchain"].update(tinygrad="0" * 64))
    output = kiln.fail("catalog").output
    assert "left out v25: it was built with another tinygrad" in output
    assert "left out v26: the registry declares the camera 1344x760" in output


def test_starpilots_form_leaves_out_what_publish_would_refuse(kiln):
    shutil.copytree(ROOT / "tests/format_1_published/releases/v25", kiln.release("v25"))
    kiln.registry({"v25": TINY | {"exports": ["starpilot"], "catalog": {"name": "A, B"}}})
    assert "left out v25: its `name` has a comma" in kiln.run("catalog").output
    assert (len(catalog(kiln)["models"]), catalog(kiln, "catalog_starpilot.json")["models"]) == (1, [])


def test_starpilots_form_states_what_was_built_and_what_the_registry_knows(kiln):
    write_echo_models(kiln.folder / "echo", "supercombo")
    model = {"onnx": "echo", "model_size": "16x8", "cameras": ["384x256"], "behavior_version": "v15"}
    listing = {"name": "Écho", "series": "Tests", "released": "2026-01-02", "community_favorite": True}

    def registry(revision):
        v26 = {"starpilot": {"catalog": "v26", "compiler_revision": revision}}
        return kiln.registry(
            {"old": model | {"exports": ["starpilot"]}, "m": model | {"exports": v26, "catalog": listing}}
        )

    registry("a" * 40).run()
    assert "left out old: its export has another `catalog`" in registry("1" * 40).run("catalog").output
    bundle = (kiln.release("m") / "starpilot/m_driving_tinygrad.pkl").read_bytes()
    entry = {"id": "m", **listing, "name": "Écho (synthetic: made-up weights)", "version": "v15"}
    entry |= {"uses_external_gpu": False, "artifact_format": "tinygrad_single_v1_arena", "artifact_chunk_count": 0}
    assert catalog(kiln, "catalog_starpilot.json") == {
        "generation": "v26",
        "compiler_revision": "a" * 40,
        "artifact_abi": "tinygrad_single_v1_arena",
        "models": [entry | {"artifact_sha256": hashlib.sha256(bundle).hexdigest(), "artifact_size": len(bundle)}],
    }
