"""`add --catalog`."""

import hashlib
import json

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.commands.parser import CommandParser
from pipeline.registry.importing import read_catalog
from pipeline.registry.load import load
from tests.stages.onnx_io.test_onnx_wire import model_bytes, weights
from tests.support.http_server import Reply, serve

TARGETS = {"target": ["car", "egpu"], "targets": {"car": {"extends": "qcom"}, "egpu": {"extends": "amd-egpu"}}}
ODD = {"number": "1.0e5", "word": "oN", "lines": "a\nb\u2028c: #", "empty": "", "none": None, "deep": [{"a": 1e-07}]}


def listed(name, **keys):
    return {"id": name, "name": f"{name} \N{EYES}", "version": "v15", "released": "2026-01-02", **keys}


def bundle(name, ref, **keys):
    return {
        "short_name": name,
        "display_name": f"{name} (May 1, 2026)",
        "is_big": False,
        "ref": ref,
        "environment": "release",
        "index": 7,
        "minimum_selector_version": "20",
        "generation": "12",
        "overrides": {"folder": "Mine", "lat": ".1"},
        "models": [{"type": "chunked", "artifact": {"file_name": "old.pkl"}}],
    } | keys


def add(kiln, form, content, run="run"):
    kiln.write("catalog.json", json.dumps(content))
    return getattr(kiln, run)("add", "--catalog", "catalog.json", "--format", form).output


def test_starpilots_models_come_from_the_staging_root_and_it_can_be_run_again(kiln):
    models = [
        listed("small", artifact_sha256="0" * 64, model_lab_eligible=True, **ODD),
        listed("both", community_favorite=True, accelerator_artifacts={"amd": {"artifact_size": 1}}),
        listed("big", uses_external_gpu=True),
        listed("010"),
    ]
    for name in ("small/driving_supercombo", "both_supercombo", "big/driving_supercombo", "big/big_driving_supercombo"):
        kiln.write(f"staged/{name}.onnx", "")
    (kiln.folder / "staged/big/big_driving_supercombo.onnx").write_bytes(model_bytes(weights("w", 3)))
    kiln.write("staged/010/big_driving_supercombo.onnx", "not for a comma device")
    kiln.registry({}, staged="staged", defaults={"targets": "car"}, **TARGETS)
    assert "for: 010\n" in add(kiln, "starpilot", catalog := {"generation": "v26", "models": models})
    found, first = load(kiln.folder).models, (kiln.folder / "models.yaml").read_text()
    assert {name: (found[name].targets, found[name].sources["supercombo"].path.name) for name in list(found)[:3]} == {
        "small": (("car",), "driving_supercombo.onnx"),
        "both": (("car", "egpu"), "both_supercombo.onnx"),
        "big": (("egpu",), "big_driving_supercombo.onnx"),
    }
    small, listing = found["small"], found["small"].entry.catalog
    assert (small.exports["starpilot"].catalog, small.entry.behavior_version) == ("v26", "v15")
    assert (listing.name, listing.released) == ("small \N{EYES}", "2026-01-02")
    assert listing.extra == {"model_lab_eligible": True, **ODD} and found["both"].entry.catalog.community_favorite
    assert first.partition("  small:\n")[2].partition("  both:")[0].count("\n") == 3

    assert "added 0 models" in add(kiln, "starpilot", catalog) and (kiln.folder / "models.yaml").read_text() == first
    kiln.write("staged/010/driving_supercombo.onnx", "")
    assert "added 1 model " in add(kiln, "starpilot", catalog)
    assert (kiln.folder / "models.yaml").read_text().startswith(first + "  '010':\n")


def test_sunnypilots_two_catalogs_come_from_their_refs(lone_kiln):
    files = {"a/driving_vision": 1, "a/driving_policy": 2, "a/big_driving_supercombo": 3, "c/driving_supercombo": 4}
    files = {name: model_bytes(weights(f"w{number}", 3)) for name, number in files.items()}
    small = [bundle("A", "a"), bundle("GONE", "b"), bundle("C (2)", "c", minimum_selector_version="21")]
    with serve() as server:
        for name, content in files.items():
            server.add(name.replace("/", "/selfdrive/modeld/models/") + ".onnx", content)
        server.add("d/selfdrive/modeld/models/driving_supercombo.onnx", b"", then=Reply(status=403))
        url = server.add("models.json", json.dumps({"bundles": small}).encode())
        lone_kiln.registry({}, openpilot_url=server.url(""), defaults={"exports": ["sunnypilot"]}, target="qcom")
        assert "for: GONE\n" in lone_kiln.run("add", "--catalog", url, "--format", "sunnypilot").output
        big = [bundle("D", "d"), bundle("A", "a", is_big=True, index=0), bundle("C", "c", is_big=True)]
        output = add(lone_kiln, "sunnypilot", {"bundles": big}, "fail")
        assert "could not add D" in output and "for: C\n" in output and "some are for amd-egpu" in output
        assert "added 0 models" in add(lone_kiln, "sunnypilot", {"bundles": [big[1]]})
    found = load(lone_kiln.folder).models
    assert {
        name: (each.targets, each.exports["sunnypilot"].container, each.entry.catalog.extra.get("short_name"))
        for name, each in found.items()
    } == {"A": (("qcom",), "oob", None), "C-2": (("qcom",), "sptg", "C (2)"), "A-big": (("amd-egpu",), "oob", "A")}
    source = found["A-big"].sources["supercombo"]
    assert source.sha256 == hashlib.sha256(files["a/big_driving_supercombo"]).hexdigest() and "big_" in source.urls[0]
    listing = found["A"].entry.catalog
    assert (listing.generation, listing.overrides) == (12, {"folder": "Mine", "lat": ".1"})
    assert listing.extra == {"ref": "a", "environment": "release", "index": 7, "minimum_selector_version": "20"}


def test_bundles_with_one_short_name_are_staged_under_their_refs(kiln):
    catalog = {"bundles": [bundle("NM", "abc"), bundle("NM", "def"), bundle("WD40", "123")]}
    with serve() as server:
        kiln.write("staged/def_supercombo.onnx", "").write("staged/wd40_supercombo.onnx", "")
        kiln.registry({}, staged="staged", openpilot_url=server.url(""))
        assert "for: abc\n" in add(kiln, "sunnypilot", catalog)
        assert "added 1 model " in add(kiln.write("staged/abc_supercombo.onnx", ""), "sunnypilot", catalog)
    names = {name: each.entry.catalog.extra["short_name"] for name, each in load(kiln.folder).models.items()}
    assert names == {"def": "NM", "wd40": "WD40", "abc": "NM"}


@pytest.mark.parametrize(
    ("form", "content", "complaint"),
    [
        ("starpilot", b'{"models": [\n{"id": "a",]}', "c.json:2: this is not valid JSON"),
        ("starpilot", b"\x80\x04pickle", "no catalog of starpilot's"),
        ("starpilot", b"[" * 100_000, "no catalog of starpilot's"),
        ("starpilot", b'{"models": [{"id": "a", "rank": NaN}]}', "NaN is no number"),
        ("starpilot", {"bundles": []}, "it has no list `models`"),
        ("starpilot", {"models": [listed("a"), "b"]}, "entry 2 of `models` has no text as its `id`"),
        ("starpilot", {"models": [listed("a"), listed("a")]}, "lists the id 'a' twice"),
        ("starpilot", {"models": [listed("../a")]}, "an id must be a name"),
        ("starpilot", {"models": [listed("a", uses_external_gpu="no")]}, "entry 1, 'a', uses_external_gpu cannot be"),
        ("starpilot", {"generation": "v27", "models": []}, "its generation is 'v27'"),
        ("sunnypilot", {"bundles": [bundle("A", "a", generation="new")]}, "`generation` of 'A' must be a whole number"),
        ("sunnypilot", {"bundles": [bundle("A", "a", generation="0")]}, "entry 'A': catalog.generation: must be"),
        ("sunnypilot", {"bundles": [bundle("A", 5)]}, "`ref` of 'A' must be text"),
        ("sunnypilot", {"bundles": [bundle("A", "a"), bundle("A", "a")]}, "lists 'A' twice"),
        ("sunnypilot", {"bundles": [bundle("A", "a", index="7")]}, "`index` of 'A' must be a whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_catalog_is_a_clear_error(form, content, complaint):
    with pytest.raises(KilnError, match=complaint):
        read_catalog(content if isinstance(content, bytes) else json.dumps(content).encode(), form, "c.json")


def test_a_catalog_with_one_bad_entry_changes_nothing(kiln):
    kiln.write("staged/a_supercombo.onnx", "").registry({}, staged="staged")
    before = (kiln.folder / "models.yaml").read_bytes()
    assert "entry 2" in add(kiln, "starpilot", {"models": [listed("a"), listed("b", version=15)]}, "fail")
    assert (kiln.folder / "models.yaml").read_bytes() == before


def test_an_override_may_be_empty(kiln):
    kiln.write("staged/a/driving_supercombo.onnx", "").registry({}, staged="staged")
    add(kiln, "sunnypilot", {"bundles": [bundle("a", "abc", overrides={"folder": ""})]})
    assert load(kiln.folder).models["a"].entry.catalog.overrides == {"folder": ""}


@pytest.mark.parametrize("repo", ["http://me:secret@127.0.0.1:9/fork", "me:secret@127.0.0.1:9/fork"])
def test_a_login_in_the_repository_reaches_neither_the_registry_nor_a_message(repo):
    with pytest.raises(KilnError, match="--repo") as caught:
        CommandParser("add").run(["m", "--ref", "abc", "--repo", repo])
    assert "secret" not in str(caught.value)
