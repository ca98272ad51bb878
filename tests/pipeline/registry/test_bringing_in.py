"""Staging roots, refs, split sources and `modelkiln add`."""

import codecs
import hashlib
import os
import shutil
from dataclasses import replace

import pytest
import yaml
from onnx import load as load_onnx
from onnx import save as save_onnx

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from pipeline.project import Project
from pipeline.registry import sources, staging
from pipeline.registry.editing import with_models
from pipeline.registry.load import load
from pipeline.variables import Variables
from stages.export.fit import is_big
from stages.export.format import Subject
from stages.protocol.params import File
from tests.runtime.format.test_parts import as_openpilot_chunks
from tests.stages.fetch.test_logins import add_store, pointer_to
from tests.stages.onnx_io.test_onnx_wire import model_bytes, weights
from tests.support.echo_models import write_echo_models
from tests.support.http_server import Reply, serve
from tests.support.small_onnx import write_dense

OLD_FOLDER, NEW_FOLDER = "selfdrive/modeld/models", "openpilot/selfdrive/modeld/models"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return write_echo_models(tmp_path_factory.mktemp("echo"), "split")


@pytest.fixture
def server():
    with serve() as running:
        yield running


def staged(kiln, names, setting="staged", models=None):
    """The file names of each model that the registry finds."""
    for name in names:
        kiln.write(f"staged/{name}", "")
    found = load(kiln.registry(models or {}, staged=setting).folder).models
    return {name: {key: source.path.name for key, source in model.sources.items()} for name, model in found.items()}


def test_a_staging_root_gives_its_folders_its_flat_files_and_its_bare_ones(kiln):
    names = ["one/driving_vision.onnx", "one/driving_policy.onnx", "one/dmonitoring_model.onnx", "notes/readme.txt"]
    names += ["my_two_driving_vision.onnx", "my_two_on_policy.onnx", "my_two_driving_offpolicy.ONNX"]
    names += ["vision2_supercombo.onnx.chunk01of01", "vision2_supercombo.onnx.chunkmanifest", "eyes_dm.onnx"]
    assert staged(kiln, [*names, "driving_supercombo.onnx", "._x_vision.onnx"]) == {
        "staged": {"supercombo": "driving_supercombo.onnx"},
        "eyes": {"dmonitoring": "eyes_dm.onnx"},
        "my_two": {
            "vision": "my_two_driving_vision.onnx",
            "on_policy": "my_two_on_policy.onnx",
            "off_policy": "my_two_driving_offpolicy.ONNX",
        },
        "one": {"vision": "driving_vision.onnx", "policy": "driving_policy.onnx"},
        "one_dmonitoring": {"dmonitoring": "dmonitoring_model.onnx"},
        "vision2": {"supercombo": "vision2_supercombo.onnx"},
    }


def test_files_of_two_models_are_never_paired(kiln):
    assert staged(kiln, ["a_vision_fp16.onnx", "b-policy (1).onnx"]).keys() == {"a", "b"}


def test_a_staged_supercombo_wins_unless_split_is_preferred(kiln):
    names = ["a_supercombo.onnx", "a_vision.onnx", "a_policy.onnx", "b_supercombo.onnx"]
    assert list(staged(kiln, names)["a"]) == ["supercombo"]
    preferring = staged(kiln, [], {"folder": "staged", "prefer": "split"})
    assert (list(preferring["a"]), list(preferring["b"])) == (["vision", "policy"], ["supercombo"])


def test_an_entry_adds_to_a_staged_model_or_replaces_its_files(kiln):
    setting = {"folder": "staged", "each": {"fused": True, "behavior_version": "v1"}}
    models = {"a": {"behavior_version": "v2"}, "b": {"onnx": "elsewhere/supercombo.onnx"}}
    files = staged(kiln, [f"{name}_supercombo.onnx" for name in "abc"] + ["dm.onnx"], setting, models)
    assert files["b"] == {"supercombo": "supercombo.onnx"}
    entries = {name: (each.entry.fused, each.entry.behavior_version) for name, each in load(kiln.folder).models.items()}
    assert entries == {"a": (True, "v2"), "b": (False, None), "c": (True, "v1"), "staged": (False, None)}


@pytest.mark.parametrize(
    ("names", "models", "complaint"),
    [
        ([], {}, r"models.yaml:3: staged: cannot read the folder"),
        (["a/vision.onnx", "a_policy.onnx"], {}, "a is staged twice"),
        (["my model/supercombo.onnx"], {}, "must be a name of .* but is 'my model'"),
        (["A_supercombo.onnx"], {"a": {"onnx": "x.onnx"}}, "only in case"),
        (["a_supercombo.onnx"], {"b": {"fused": True}}, "models.b: `onnx` is missing"),
    ],
)
def test_an_unclear_staging_root_is_refused(kiln, names, models, complaint):
    with pytest.raises(KilnError, match=complaint):
        staged(kiln, names, models=models)


def test_staged_chunks_and_parts_are_joined_and_a_damaged_part_is_caught(kiln, echo):
    root = kiln.registry({}, staged="staged").folder / "staged"
    root.mkdir()
    as_openpilot_chunks(root / "m_driving_vision.onnx", echo["vision"].read_bytes(), 40, 400)
    pieces = parts.split(echo["policy"], root, "m_driving_policy.onnx", "parts", 400)
    kiln.run("fetch:m")
    assert [sha256(kiln.build("m") / f"onnx/{name}/model.onnx") for name in echo] == list(map(sha256, echo.values()))
    pieces[1].write_bytes(pieces[1].read_bytes()[::-1])
    (root / "m_driving_vision.onnx.chunkmanifest").write_text("99")
    result = kiln.fail("--continue", "fetch:m")
    assert "do not join to the hash in staged/m_driving_policy.onnx.sha256" in result.output
    assert "chunk01of99 is missing" in result.output


def test_a_ref_stands_for_openpilots_addresses(kiln):
    kiln.registry({"m": {"onnx": {"supercombo": {"ref": "v0.9.7", "sha256": "a" * 64}}}})
    source = load(kiln.folder).models["m"].sources["supercombo"]
    assert isinstance(source, sources.Remote)
    assert f"https://github.com/commaai/openpilot/raw/v0.9.7/{OLD_FOLDER}/supercombo.onnx" in source.urls
    assert [url.split("/")[2] for url in source.urls if url.endswith("a" * 64)] == ["huggingface.co", "gitlab.com"]
    with pytest.raises(KilnError, match="a ref needs a sha256"):
        load(kiln.registry({"m": {"onnx": {"supercombo": {"ref": "v0.9.7"}}}}).folder)


def test_add_pins_a_ref_and_the_entry_fetches_from_an_empty_cache(lone_kiln, echo, server):
    for name, path in echo.items():
        server.add(f"0123456/{NEW_FOLDER}/driving_{name}.onnx", path.read_bytes())
    lone_kiln.registry({}, openpilot_url=server.url("")).run("add", "010", "--ref", "0123456")
    assert yaml.safe_load((lone_kiln.folder / "models.yaml").read_text())["models"]["010"]["onnx"] == {
        "ref": "0123456",
        "sha256": {name: sha256(path) for name, path in echo.items()},
    }
    shutil.rmtree(lone_kiln.cache)
    assert lone_kiln.run("fetch").built == {"fetch:010:vision", "fetch:010:policy"}


def test_a_ref_may_be_in_another_repository_and_add_sets_keys(lone_kiln, echo, server):
    for name, path in echo.items():
        server.add(f"me/fork/raw/v1/{OLD_FOLDER}/driving_{name}.onnx", path.read_bytes())
    keys = ["--set", "behavior_version=1.10", "--set", "catalog={extra: {rank: 3, code: '3'}}"]
    lone_kiln.registry({}).run("add", "m", "--ref", "v1", "--repo", server.url("me/fork.git"), *keys)
    entry = load(lone_kiln.folder).models["m"].entry
    assert (entry.behavior_version, entry.catalog.extra) == ("1.10", {"rank": 3, "code": "3"})
    shutil.rmtree(lone_kiln.cache)
    assert lone_kiln.run("fetch").built == {"fetch:m:vision", "fetch:m:policy"}
    onnx = {"ref": "v1", "repo": "me/fork", "sha256": {"supercombo": "a" * 64}}
    urls = load(lone_kiln.registry({"m": {"onnx": onnx}}).folder).models["m"].sources["supercombo"].urls
    assert all(url.startswith("https://github.com/me/fork/raw/v1/") for url in urls)


@pytest.mark.parametrize(
    ("onnx", "complaint"),
    [
        ({"ref": "v1"}, "needs each component's sha256"),
        ({"ref": "v1", "sha256": {"visoin": "a" * 64}}, "sha256.visoin: .* did you mean vision"),
        ({"ref": "v1", "sha256": {"vision": "a" * 64}, "policy": "p.onnx"}, "exactly one of"),
        ({"folder": "f", "repo": "me/fork"}, "repo: it goes only with `ref`"),
        ({"ref": "v1", "repo": "fork", "sha256": {"vision": "a" * 64}}, "repo: must be a repository's URL"),
    ],
)
def test_an_unclear_ref_is_refused(kiln, onnx, complaint):
    with pytest.raises(KilnError, match=complaint):
        load(kiln.registry({"m": {"onnx": onnx}}).folder)


def test_add_finds_old_folders_big_files_and_pointers_and_all_of_them_fetch(lone_kiln, server):
    contents = {name: model_bytes(weights(name, 3)) for name in ("old", "small", "big", "only_big", "pointed")}
    server.add("v0.8.9/models/supercombo.onnx", contents["old"])
    server.add(f"both/{NEW_FOLDER}/driving_supercombo.onnx", contents["small"])
    server.add(f"both/{NEW_FOLDER}/big_driving_supercombo.onnx", contents["big"])
    server.add(f"egpu/{OLD_FOLDER}/big_driving_supercombo.onnx", contents["only_big"])
    server.add(f"lfs/{OLD_FOLDER}/supercombo.onnx", pointer_to(contents["pointed"]))
    server.add(f"lfs/{OLD_FOLDER}/driving_supercombo.onnx", b"", Reply(status=429), then=Reply(status=404))
    server.add("lfs/.lfsconfig", f"[lfs]\n\turl = {server.url('store')}\n".encode())
    add_store(server, "store", contents["pointed"])
    lone_kiln.registry({}, openpilot_url=server.url(""))
    for name, words in zip(contents, ("v0.8.9", "both", "both --prefer big", "egpu", "lfs"), strict=True):
        lone_kiln.run("add", name, "--ref", *words.split())
        source, data = load(lone_kiln.folder).models[name].sources["supercombo"], contents[name]
        assert (source.sha256, "/big_" in source.urls[0]) == (hashlib.sha256(data).hexdigest(), "big" in name)
    shutil.rmtree(lone_kiln.cache)
    assert "404" not in lone_kiln.run("fetch").output
    for name, data in contents.items():
        assert (lone_kiln.build(name) / "onnx/supercombo/model.onnx").read_bytes() == data


def test_of_a_small_and_a_big_model_one_is_taken_whole(tmp_path):
    def taken(prefer=None):
        return sorted(path.name for path in staging.in_folder(tmp_path, "f", prefer).values())

    small = ["driving_policy.onnx", "driving_vision.onnx"]
    for name in (*small, "dmonitoring_model.onnx"):
        (tmp_path / name).touch()
    with pytest.raises(KilnError, match="no name tells a big model"):
        taken("big")
    for name in (*small, "driving_off_policy.onnx"):
        (tmp_path / f"big_{name}").touch()
    assert (taken(), taken("big")) == (small, [f"big_{name}" for name in ("driving_off_policy.onnx", *small)])
    for name in ("driving_supercombo.onnx", "big_driving_supercombo.onnx.chunkmanifest"):
        (tmp_path / name).touch()
    assert (taken(), taken("big")) == (["driving_supercombo.onnx"], ["big_driving_supercombo.onnx"])
    assert (taken("split"), taken("dmonitoring")) == (small, ["dmonitoring_model.onnx"])


@pytest.mark.parametrize(
    ("small", "big"),
    [
        ("m/driving_supercombo", "m/big_driving_vision m/big_driving_policy"),
        ("m/driving_vision m/driving_policy", "m/big_driving_supercombo"),
        ("m_driving_supercombo", "big_m_driving_supercombo"),
        ("driving_vision driving_policy", "big_driving_vision big_driving_policy"),
    ],
)
def test_each_target_gets_its_own_size_of_whatever_kind_and_wherever_it_is_staged(kiln, small, big):
    for name in f"{small} {big}".split():
        kiln.write(f"m/{name}.onnx", "")
    registry = load(kiln.registry({}, staged="m").folder)
    for target, names in (("qcom", small), ("amd-egpu", big)):
        sources = registry.for_target(target).models["m"].sources.values()
        assert [source.label for source in sources] == [f"m/{name}.onnx" for name in names.split()]


def test_the_egpu_takes_the_big_model_and_a_small_one_never_gets_its_name(kiln):
    for name in (
        "both/driving_supercombo",
        "both/big_driving_supercombo",
        "small/driving_supercombo",
        "mine/supercombo",
    ):
        kiln.write(f"staged/{name}.onnx", "")
    models = {"folder": {"onnx": "staged/both"}, "pinned": {"onnx": {"supercombo": {"ref": "v1", "sha256": "0" * 64}}}}
    models["preferred"] = {"onnx": {"ref": "v1", "prefer": "big", "sha256": {"supercombo": "0" * 64}}}
    registry = load(kiln.registry(models, staged="staged", defaults={"exports": "openpilot"}).folder)

    def built(target, model, size=1):
        with (kiln.folder / "model.onnx").open("wb") as fetched:
            fetched.truncate(size)
        plan = Project(registry, Variables(target=target, cross=target != "cpu")).plan
        fit = plan.steps[f"metadata:{model}:export_openpilot"].params
        fit = replace(fit, sources={"supercombo": File(kiln.folder, files={"model.onnx": ""})})
        source = next(iter(plan.steps[f"fetch:{model}:supercombo"].inputs.values()), "")
        subject = Subject(None, (), None, {}, fit.device, fit.warp_device, is_big=is_big(fit))
        return os.path.basename(source), registry.default_exports["openpilot"].variant(["supercombo"]).prefix(subject)

    for model in ("both", "folder"):
        assert built("amd-egpu", model) == ("big_driving_supercombo.onnx", "big_")
        assert built("cpu", model) == ("driving_supercombo.onnx", "")
    assert built("amd-egpu", "small") == ("driving_supercombo.onnx", "")
    for model in ("mine", "pinned", "preferred"):  # only their sizes tell
        assert [built("amd-egpu", model, size)[1] for size in (100 << 20, 1800 << 20)] == ["", "big_"]


@pytest.mark.parametrize("source", ["both", "--ref both"])
def test_add_pins_the_big_model_for_the_egpu(lone_kiln, server, source):
    small, big = (model_bytes(weights(name, 3)) for name in ("small", "big"))
    for name, data in {"driving_supercombo.onnx": small, "big_driving_supercombo.onnx": big}.items():
        lone_kiln.write(f"both/{name}", "")
        (lone_kiln.folder / "both" / name).write_bytes(data)
        server.add(f"both/{NEW_FOLDER}/{name}", data)
    lone_kiln.registry({}, target=["qcom", "amd-egpu"], openpilot_url=server.url(""))
    lone_kiln.run("add", "a", *source.split())
    lone_kiln.run("add", "b", *source.split(), "--set", "targets=amd-egpu")

    def pins(target):
        models = load(lone_kiln.folder).for_target(target).models
        return {name: model.sources["supercombo"].sha256 for name, model in models.items()}

    assert pins("qcom") == {"a": hashlib.sha256(small).hexdigest()}
    assert pins("amd-egpu") == dict.fromkeys(("a-big", "b"), hashlib.sha256(big).hexdigest())


def test_add_pins_urls_and_folders(kiln, echo, server):
    vision, policy = server.add("driving_vision.onnx", echo["vision"].read_bytes()), server.url("blob") + "?a=b"
    server.add("blob", echo["policy"].read_bytes())
    shutil.copytree(echo["vision"].parent, kiln.folder / "my files")
    kiln.registry({}).run("add", "remote", "--url", vision, "--url", f"policy={policy}")
    kiln.run("add", "local", kiln.folder / "my files")
    remote, local = (model.sources for model in load(kiln.folder).models.values())
    assert (remote["policy"].urls, local["policy"].label) == ((policy,), "my files/policy.onnx")
    for name, path in echo.items():
        assert remote[name].sha256 == local[name].sha256 == sha256(path)


def test_a_failed_add_leaves_the_registry_as_it_was(kiln, echo, server):
    server.add(f"half/{OLD_FOLDER}/driving_vision.onnx", echo["vision"].read_bytes())
    for name, path in echo.items():
        server.add(f"locked/{OLD_FOLDER}/driving_{name}.onnx", path.read_bytes())
    server.add(f"locked/{OLD_FOLDER}/driving_off_policy.onnx", b"", then=Reply(status=403))
    kiln.registry({"taken": {"onnx": "x.onnx"}}, openpilot_url=server.url(""))
    kiln.write("lfs/supercombo.onnx", "version https://git-lfs.github.com/spec/v1\n")
    before = (kiln.folder / "models.yaml").read_bytes()
    for arguments, complaint in {
        "m --ref nowhere": "found no supercombo or split model at the ref nowhere",
        "m --ref half": "also needs its policy",
        "m --ref locked": "answered 403",
        "m lfs": "Git LFS pointer",
        "Taken lfs": "has a model taken already",
        "../m lfs": "a model's id must be",
        "m lfs --ref half": "exactly one of",
        "m --ref half --set fsued=true": "--set: fsued: unknown key",
    }.items():
        assert complaint in kiln.fail("add", *arguments.split()).output
    assert (kiln.folder / "models.yaml").read_bytes() == before


NEW = {"new": {"onnx": "n.onnx"}}
ENTRY = "  new:\n    onnx: n.onnx\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize(
    ("head", "added", "tail"),
    [
        ("# né\nversion: 1\nmodels:\n  a: {onnx: a.onnx}  # mine\n  # b: gone\n", ENTRY, "\n# why\ntarget: cpu\n"),
        ("version: 1\nmodels:\n    a:\n        onnx: a.onnx", "\n    new:\n        onnx: n.onnx\n", ""),
        ("---\nversion: 1\nmodels:  # none yet\n", ENTRY, "...\n"),
        ("version: 1\n# none yet\n", "models:\n" + ENTRY, ""),
        ("version: 1\nx-a: &a {onnx: é.onnx}\nmodels: {b: {onnx: é.onnx}, a: *a", ", new: {onnx: n.onnx}", ",}\n"),
    ],
)
def test_appending_changes_no_byte_that_was_there(tmp_path, newline, mark, head, added, tail):
    (path := tmp_path / "models.yaml").write_bytes(mark + (head + tail).replace("\n", newline).encode())
    assert with_models(path, NEW) == mark + (head + added + tail).replace("\n", newline).encode()


def test_appending_fills_an_empty_mapping_and_refuses_what_it_cannot_extend(tmp_path):
    (path := tmp_path / "models.yaml").write_text("models: {}  # none\nversion: 1\n")
    assert with_models(path, NEW).decode() == f"models:  # none\n{ENTRY}version: 1\n"
    path.write_text("version: 1\nx-all: &all {a: {onnx: a.onnx}}\nmodels: *all\n")
    with pytest.raises(KilnError, match="Add this by hand:\nnew:"):
        with_models(path, NEW)


def test_add_pins_the_external_data_of_a_local_file(kiln):
    path, weights = write_dense(kiln.folder / "src/m.onnx"), kiln.folder / "src/weights.bin"
    save_onnx(load_onnx(path), path, save_as_external_data=True, location=weights.name, size_threshold=0)
    kiln.registry({}).run("add", "m", "src/m.onnx")
    kiln.run("fetch")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "weights.bin, the external data of src/m.onnx, has the wrong hash" in kiln.fail("fetch").output
    weights.unlink()
    assert "does not exist" in kiln.fail("add", "again", "src/m.onnx").output
