"""`modelkiln publish`, held against downloaders that follow the forks' rules."""

import json
import os
import pickletools
import shutil
from pathlib import Path

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.cache.remote_files import Files
from pipeline.commands.parser import CommandParser
from tests.support import downloaders
from tests.support.downloaders import served
from tests.support.kiln import ROOT, Kiln, edit_manifest
from tests.support.sharing import S3, files_in
from tests.support.shipping import KEYS, REVISION, V26, write_supercombo

CATALOG = "manifests/model_names_v26.json"
FILE = "models/v26/new/new_driving_tinygrad.pkl"
ON_CPU = ("--allow", "device")
SUNNY = {"name": "Sunny", "series": "Tests", "generation": 12, "overrides": {"lat": ".1"}}
MODELS = {
    "new": KEYS | {"onnx": "a/supercombo.onnx", "exports": V26 | {"sunnypilot": None}, "catalog": SUNNY},
    "old": KEYS | {"onnx": "a/supercombo.onnx", "exports": ["starpilot"]},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("publishing"), shared_cache)
    write_supercombo(kiln.folder / "a/supercombo.onnx")
    kiln.registry(MODELS).run()
    return kiln


@pytest.fixture
def project(built, kiln, monkeypatch):
    """A copy of that build, in which commands also run in this process."""
    shutil.copytree(built.folder, kiln.folder, dirs_exist_ok=True)
    monkeypatch.chdir(kiln.folder)
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))
    return kiln


@pytest.fixture
def site(tmp_path):
    return tmp_path / "my site"


@pytest.fixture
def publish(project, site, capsys):
    def run(form, *words, to=site):
        capsys.readouterr()
        assert CommandParser("publish").run([str(to), "--format", form, *words]) == 0
        return capsys.readouterr().out

    return run


def exported(kiln, model, form):
    manifest = kiln.manifest(model)
    (name,) = manifest["exports"][form]["files"]
    return b"".join((kiln.release(model) / piece).read_bytes() for piece in manifest["files"][name]["parts"] or [name])


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def sent(output):
    return [line.split()[1].rstrip(",") for line in output.splitlines() if line.startswith("sent ")]


def test_starpilots_downloaders_get_each_its_generation_and_only_changes_are_sent(project, publish, site):
    assert f"would send {FILE}" in publish("starpilot", *ON_CPU, "--dry-run") and not site.exists()
    first = sent(project.run("publish", site, "--format", "starpilot", *ON_CPU).output)
    assert [name.partition("/")[0] for name in first] == ["Models", "models", "Models", "manifests"]
    with served(site) as base:
        assert downloaders.starpilot_v26(base, REVISION) == {"new": exported(project, "new", "starpilot")}
        assert downloaders.starpilot_v25(base) == {"old": exported(project, "old", "starpilot")}
    assert "is up to date" in publish("starpilot", *ON_CPU)
    (site / FILE).write_bytes(bytes((site / FILE).stat().st_size))
    assert sent(publish("starpilot", *ON_CPU)) == [FILE]


def test_a_v25_file_takes_its_size_from_the_tinygrad_so_that_cars_download_a_bump(built):
    count = int(built.manifest("old")["toolchain"]["tinygrad"][:3], 16)
    values = [value for _, value, _ in pickletools.genops(exported(built, "old", "starpilot")) if value is not None]
    assert values[values.index("padding") + 1] == bytes(count)


def test_nothing_at_the_destination_is_lost_or_left_to_shadow_a_file(project, publish, site, monkeypatch):
    (theirs := site / "Models/v25/old").mkdir(parents=True)
    for suffix, content in {"chunk01of02": "a", "chunk02of02": "b", "chunkmanifest": "2"}.items():
        (theirs / f"old_driving_tinygrad.pkl.{suffix}").write_text(content)
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda file: synced.add((os.fstat(file).st_ino, (site / CATALOG).exists())))
    publish("starpilot", *ON_CPU)
    assert {((site / name).stat().st_ino, False) for name in (FILE, CATALOG)} <= synced
    assert (theirs / "old_driving_tinygrad.pkl.chunkmanifest").read_text() == "1" and len(os.listdir(theirs)) == 4
    (site / CATALOG).symlink_to((site / CATALOG).rename(site / "served.json"))
    with pytest.raises(KilnError, match=f"{CATALOG} is a link"):
        publish("starpilot", *ON_CPU, "--remove", "new")


def test_entries_of_others_stay_until_they_are_removed(project, publish, site):
    publish("starpilot", *ON_CPU)
    theirs = {"id": "theirs", "name": "Theirs", "version": "v11", "model_size": "small"}

    def as_the_fork_wrote_it(catalog):
        catalog["models"][0] |= {"released": "2025-01-01", "runtime_artifacts": [{"artifact_sha256": "0" * 64}]}
        catalog.update(models=[theirs, *catalog["models"]], comment="by hand")

    edit(site / CATALOG, as_the_fork_wrote_it)
    assert sent(publish("starpilot", *ON_CPU)) == [CATALOG]
    catalog = json.loads((site / CATALOG).read_text())
    assert (catalog["comment"], catalog["models"][0]) == ("by hand", theirs)
    assert catalog["models"][1]["released"] == "2025-01-01" and "runtime_artifacts" not in catalog["models"][1]
    with pytest.raises(KilnError, match="their cannot be removed"):
        publish("starpilot", *ON_CPU, "--remove", "their")
    publish("starpilot", *ON_CPU, "--remove", "new")
    assert json.loads((site / CATALOG).read_text())["models"] == [theirs] and (site / FILE).exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda catalog: catalog["models"][0].update(version="v14"), "may not change its version"),
        (lambda catalog: catalog["models"][0].update(uses_external_gpu=True), "may not change its hardware"),
        (
            lambda catalog: catalog.update(
                compiler_revision="f" * 40,
                models=[catalog["models"][0] | {"id": "theirs", "artifact_sha256": "0" * 64}],
            ),
            "still list files of another tinygrad for theirs",
        ),
        (lambda catalog: catalog.update(models={}), "is not a catalog of this format"),
        (lambda catalog: catalog["models"][0].update(accelerator_artifacts=[]), r"models\[0\].accelerator_artifacts"),
    ],
)
def test_a_catalog_that_starpilot_would_reject_is_not_written(publish, site, change, cause):
    publish("starpilot", *ON_CPU)
    edit(site / CATALOG, change)
    before = files_in(site)
    with pytest.raises(KilnError, match=cause):
        publish("starpilot", *ON_CPU)
    assert files_in(site) == before


def test_an_egpu_build_joins_the_entry_of_its_id(project, publish, site):
    publish("starpilot", *ON_CPU, "new")
    edit_manifest(project.release("new"), lambda m: m["toolchain"].update(device="AMD", env={"DEV": "USB+AMD:LLVM"}))
    publish("starpilot", "--allow", "stale,device", "new")
    with served(site) as base:
        assert downloaders.starpilot_v26(base, REVISION, "amd").keys() == {"new"}
        assert downloaders.starpilot_v26(base, REVISION).keys() == {"new"}


def test_each_reason_refuses_until_it_is_allowed(project, publish, site):
    write_supercombo(project.folder / "a/supercombo.onnx", seed=1)
    assert "listed   new (stale, by fetch:new:supercombo" in project.run("catalog").output
    edit_manifest(
        project.release("new"), lambda m: m.update(synthetic=True, toolchain=m["toolchain"] | {"cross": True})
    )
    reasons = ["stale", "unverified", "synthetic", "device"]
    for reason in reasons:
        with pytest.raises(KilnError, match=f"nothing was published:\n  new: [^\n]*, or --allow {reason}$"):
            publish("starpilot", "new", *(f"--allow={other}" for other in reasons if other != reason))
    with pytest.raises(KilnError, match=r"old: its release is stale \(fetch:old:supercombo"):
        publish("modelkiln", "old")
    assert not site.exists()
    publish("starpilot", "new", "--allow", ",".join(reasons))
    assert json.loads((site / CATALOG).read_text())["models"][0]["name"] == "Sunny (synthetic: made-up weights)"


def test_mesas_kernels_go_to_cars_only_if_the_target_asks_for_them(project, publish):
    mesa = {"device": "QCOM", "env": {"DEV": "QCOM:IR3:a630"}}
    edit_manifest(project.release("new"), lambda m: m.update(toolchain=m["toolchain"] | mesa))
    words = ("starpilot", "new", "--allow", "stale")
    with pytest.raises(KilnError, match=r"its kernels are Mesa's.*--allow device"):
        publish(*words)
    project.registry(MODELS, targets={"cpu": {"env": {"DEV": "CPU;QCOM:IR3"}}})
    with pytest.raises(KilnError, match=r"nothing was published:\n  new: it has a warp for no camera[^\n]*$"):
        publish(*words)


def test_a_cross_build_goes_once_its_device_has_passed_it(project, publish):
    crossed = shutil.copytree(ROOT / "tests/format_1_project/releases/qcom/crossed", project.release("crossed"))
    project.registry({"crossed": MODELS["old"]})
    words = ("modelkiln", "--allow", "stale,synthetic")
    for sha256 in ("0" * 64, project.manifest("crossed")["files"]["network_tinygrad.pkl"]["sha256"]):
        with pytest.raises(KilnError, match="--allow unverified"):
            publish(*words)
        passed = {"on_device": {"network": {"sha256": sha256, "selftest": "", "step_ms": 1}}}
        (crossed / "measurements.json").write_text(json.dumps(passed))
    assert "is published" in publish(*words)


def test_what_no_reason_allows_is_refused(project, publish, site):
    project.registry({"new": MODELS["new"], "old": MODELS["old"] | {"catalog": {"name": "A, B"}}, "no": MODELS["old"]})
    (project.release("new") / "starpilot/new_driving_tinygrad.pkl").write_bytes(b"short")
    with pytest.raises(KilnError, match=r"(?s)new: .* has 5 bytes.*no: it has no release.*old: its `name` has a comma"):
        publish("starpilot", "--allow", "stale,unverified,synthetic,device")
    assert not site.exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("comma:/data --format modelkiln", "neither a folder nor a URL"),
        ("https://me:secret@127.0.0.1/x --format modelkiln", "cannot write to https://127.0.0.1/x"),
        ("site nwe --format modelkiln", "there is no model nwe"),
        ("site --format modelkiln --allow stael", "no reason 'stael'.*stale"),
        ("site --format sunnypilot", "--base-url"),
        ("site --format sunnypilot --base-url https://me:secret@example.org/a", "holds a login"),
        ("site --format sunnypilot --catalog ../x.json", "within the destination"),
    ],
)
def test_bad_arguments_are_named(project, words, cause):
    with pytest.raises(KilnError, match=cause):
        CommandParser("publish").run(words.split())


def test_a_publish_that_fails_half_way_leaves_the_old_catalog(project, publish, site, monkeypatch):
    publish("starpilot", *ON_CPU)
    edit(site / CATALOG, lambda catalog: catalog["models"][0].update(artifact_sha256="0" * 64))
    (site / FILE).unlink()
    before, upload = (site / CATALOG).read_bytes(), Files.upload

    def damaging(files, name, path):
        upload(files, name, path)
        (site / name).write_bytes(Path(path).read_bytes()[::-1])

    def overtaken(files, name, path):
        upload(files, name, path)
        (site / CATALOG).write_bytes(before + b" ")

    for fault, cause in ((damaging, "reads back differently"), (overtaken, "someone else has changed")):
        with monkeypatch.context() as patched, pytest.raises(KilnError, match=cause):
            patched.setattr(Files, "upload", fault)
            publish("starpilot", *ON_CPU)
        assert (site / CATALOG).read_bytes().strip() == before.strip()
    assert sent(publish("starpilot", *ON_CPU)) == [CATALOG]


def test_sunnypilots_downloader_gets_a_bundle_that_keeps_its_place_in_the_catalog(project, publish, site):
    path = site / "docs/driving_models_v26.json"
    with served(site) as base:
        words = ("sunnypilot", *ON_CPU, "--base-url", base)
        assert "for selector 20" in publish(*words)
        assert downloaders.sunnypilot(base, 20) == {"new": exported(project, "new", "sunnypilot")}
        assert "is up to date" in publish(*words)
        (bundle,) = json.loads(path.read_text())["bundles"]
        assert (bundle["generation"], bundle["overrides"]) == ("12", {"folder": "Tests", "lat": ".1"})
        assert (bundle["display_name"], bundle["is_20hz"], bundle["is_big"]) == ("Sunny", True, False)

        theirs = {"index": 7, "ref": "abc", "environment": "release", "minimum_selector_version": "19"}
        edit(path, lambda catalog: catalog["bundles"][0].update(theirs, generation="11", models=[]))
        project.registry(MODELS | {"new": MODELS["new"] | {"catalog": {}}})
        publish(*words)
        assert (theirs | {"generation": "11"}).items() <= json.loads(path.read_text())["bundles"][0].items()
        assert downloaders.sunnypilot(base, 19).keys() == {"new"}
        with pytest.raises(KilnError, match="generation, which is never guessed"):
            publish(*words, to=site / "empty")


def test_our_own_catalog_gives_releases_that_verify_and_overwrites_none(project, publish, site, tmp_path):
    publish("modelkiln")
    before = files_in(site)
    edit_manifest(project.release("old"), lambda manifest: manifest.update(tinygrad_commit=REVISION))
    publish("modelkiln", "--allow", "stale")
    assert [name for name, content in sorted(before.items()) if (site / name).read_bytes() != content] == [
        ".modelkiln/modelkiln/journal.json",
        "catalog.json",
    ]
    with served(site) as base:
        assert downloaders.modelkiln(base, tmp_path / "car") == ["new", "old"]
    assert files_in(tmp_path / "car") == files_in(project.release("new").parent)


@pytest.mark.slow
def test_a_bucket_is_published_to_and_a_change_in_it_is_noticed(project):
    bucket = S3()
    try:
        env = {name: value for name, value in bucket.env.items() if name.startswith("AWS_")} | {"NO_PROXY": "127.0.0.1"}
        words = ("publish", f"s3://{bucket.bucket}/site", "new", "--format", "starpilot", *ON_CPU)
        assert sent(project.run(*words, **env).output) == [FILE, CATALOG]
        place, content = {"Bucket": bucket.bucket, "Key": f"site/{FILE}"}, exported(project, "new", "starpilot")
        assert bucket.client.get_object(**place)["Body"].read() == content
        bucket.client.put_object(**place, Body=content[::-1])
        assert sent(project.run(*words, **env).output) == [FILE]
    finally:
        bucket.close()


@pytest.mark.slow
def test_every_downloader_gets_a_model_of_over_100_mib(lone_kiln, site, tmp_path):
    write_supercombo(lone_kiln.folder / "a/supercombo.onnx", padding_mib=101)
    lone_kiln.registry(MODELS).run()
    files = {
        key: exported(lone_kiln, *key) for key in (("new", "starpilot"), ("old", "starpilot"), ("new", "sunnypilot"))
    }
    assert min(map(len, files.values())) > 100 << 20
    assert (lone_kiln.release("new") / "starpilot/new_driving_tinygrad.pkl.chunk03of03").exists()
    with served(site) as base:
        for form in ("starpilot", "sunnypilot", "modelkiln"):
            lone_kiln.run("publish", site, "--format", form, "--base-url", base, *ON_CPU)
        assert downloaders.starpilot_v26(base, REVISION) == {"new": files["new", "starpilot"]}
        assert downloaders.starpilot_v25(base) == {"old": files["old", "starpilot"]}
        assert downloaders.sunnypilot(base, 20) == {"new": files["new", "sunnypilot"]}
        downloaders.modelkiln(base, tmp_path / "car")
    lone_kiln.run("verify", tmp_path / "car/old")
    shutil.rmtree(tmp_path)  # it holds gigabytes
