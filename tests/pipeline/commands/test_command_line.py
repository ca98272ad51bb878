import os
import shutil
import sys
from xml.etree import ElementTree

import pytest

from tests.support.kiln import ROOT, TINY
from tests.support.small_onnx import write_dense

SPLIT = {"onnx": {"synthetic": "split"}}


@pytest.fixture
def three(kiln):
    return kiln.registry({"one": SPLIT, "two": TINY, "rare": SPLIT | {"on_demand": True}}, cameras=["64x48"])


def listed(kiln, *patterns):
    return set(kiln.run("list", "--quiet", *patterns).output.split())


def test_every_level_of_a_name_is_a_group_and_patterns_match(three):
    assert listed(three, "compile:one") == {"compile:one:vision", "compile:one:policy", "compile:one:warp_64x48"}
    assert listed(three, "compile:*:warp_*") == {"compile:one:warp_64x48", "compile:rare:warp_64x48"}
    assert {"fetch", "metadata", "compile", "validate", "selftest", "split", "release"} <= listed(three)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compile:*:wrap_*"], "no task matches compile:*:wrap_*"),
        (["compile:one:visoin"], "did you mean compile:one:vision?"),
        (["valdate"], "did you mean validate?"),
        (["two"], "did you mean release:two?"),
        (["traget=cuda"], "did you mean target?"),
        (["target=cdua"], "did you mean cuda?"),
        (["all=maybe"], "all is true or false"),
        (["--contine"], "did you mean --continue?"),
        (["-n", "two"], "two"),
        (["validate:rar*"], "on demand"),
        (["ignore", "release:one"], "on_demand: true"),
    ],
)
def test_a_slip_is_one_line_and_builds_nothing(three, arguments, words):
    result = three.fail(*arguments)
    assert words in result.output
    assert (result.status, len(result.output.splitlines())) == (2, 1)
    assert not three.build("one").exists()


def test_validate_fails_with_nothing_to_validate(kiln):
    assert "nothing to do" in kiln.registry({}).fail("validate").output
    assert "nothing to do" in kiln.registry({"m": TINY | {"on_demand": True}}).fail("validate").output


def test_a_model_on_demand_is_built_only_when_asked_for(kiln):
    kiln.registry({name: {"onnx": "m.onnx", "on_demand": name != "a"} for name in "abc"})
    write_dense(kiln.folder / "m.onnx")
    result = kiln.run("fetch")
    assert result.ran == {"fetch:a:network"}
    assert "on demand, not built: b, c" in result.output
    assert kiln.run("fetch:b", "-n", "1").ran == {"fetch:b:network"}
    assert kiln.run("fetch", "all=true").ran == {"fetch:c:network"}


def test_with_continue_one_bad_model_lets_the_others_release_and_still_fails(kiln):
    kiln.registry({"bad": {"onnx": "nowhere"}, "good": TINY})
    result = kiln.fail("release", "--continue")
    assert "cannot take a model from the folder nowhere" in result.output
    assert kiln.manifest("good")["synthetic"] is True
    assert not kiln.release("bad").exists()
    suite = ElementTree.parse(kiln.folder / "artifacts/cpu/junit.xml").getroot()
    cases = {case.get("name"): [child.tag for child in case] for case in suite}
    assert cases["validate:good:network"] == []
    assert cases["validate:bad:vision"] == ["skipped"]
    assert cases["fetch:bad:vision"] == ["failure"]


def test_init_then_doit_work_in_an_empty_folder_with_a_module_named_stages(kiln):
    assert "modelkiln init" in kiln.fail().output
    kiln.run("init")
    written = (kiln.folder / "models.yaml").read_text()
    assert "already" in kiln.fail("init").output
    assert (kiln.folder / "models.yaml").read_text() == written
    kiln.write("stages.py", "raise SystemExit('shadowed')")
    assert kiln.run("fetch:demo:vision").ran == {"fetch:demo:vision"}
    (kiln.folder / "stages.py").unlink()
    kiln.command = [sys.executable, "-m", "doit"]
    assert kiln.run("fetch:demo", "-n", "2").ran == {"fetch:demo:policy"}
    assert not list(kiln.folder.glob(".doit*"))


@pytest.mark.slow
def test_the_callers_settings_never_reach_a_build(kiln, tmp_path):
    kiln.registry({"m": TINY}).run("compile:m")
    before = (kiln.build("m") / "network_tinygrad.pkl").read_bytes()
    noise = {"DEV": "PYTHON", "NOOPT": "1", "JIT": "0", "CC": "gcc", "DEFAULT_FLOAT": "half", "NUM_CPU_THREADS": "7"}
    assert kiln.run("compile:m", **noise).ran == set()
    kiln.run("forget", "compile:m")
    assert kiln.run("compile:m", **noise, MODELKILN_CACHE=str(tmp_path / "empty")).built == {"compile:m:network"}
    assert (kiln.build("m") / "network_tinygrad.pkl").read_bytes() == before


def test_a_missing_gpu_is_one_line_that_says_what_to_do(kiln):
    result = kiln.registry({"m": TINY, "n": TINY}).fail("target=cuda", CUDA_VISIBLE_DEVICES="")
    assert len(result.output.splitlines()) == 1
    assert "cannot open the device CUDA" in result.output
    assert "an NVIDIA GPU" in result.output


def test_a_missing_compiler_is_one_line_that_says_what_to_do(kiln):
    kiln.registry({"m": TINY})
    hidden = "import sys; sys.modules['ziglang'] = None; from pipeline.cli import main; sys.exit(main())"
    kiln.command = [sys.executable, "-c", hidden]
    assert kiln.fail(PATH=os.devnull).output.endswith("none was found: run `pip install ziglang`\n")


def test_a_registrys_text_never_reaches_a_shell(kiln):
    name = "a b;$(touch hit)`touch hit`'\"é.onnx"
    write_dense(kiln.folder / name)
    kiln.registry({"m": {"onnx": name, "behavior_version": "$(touch hit)"}}).run()
    assert kiln.manifest("m")["behavior_version"] == "$(touch hit)"
    assert not list(kiln.folder.parent.rglob("hit"))


def test_a_warp_of_the_real_sc2_builds_with_no_onnx_at_hand(kiln):
    shutil.copy(ROOT / "models.yaml", kiln.folder)
    assert kiln.run("compile:sc2:warp_1928x1208").ran == {"probe:sc2", "compile:sc2:warp_1928x1208"}
    kiln.run("selftest:sc2:warp_1928x1208")
    assert '"622d4616c582' in (kiln.build("sc2") / "records/warp_1928x1208.selftest.json").read_text()
