"""`verify`, and `split-file` and `join-file`."""

import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from modelkiln_runtime.verify import Verdict
from pipeline.releases.verify import Verifier
from tests.support.kiln import ROOT, TINY, copy_code, edit_manifest


@pytest.fixture
def copied(kiln, echoes):
    """Copies releases to a folder with no registry."""
    return lambda name: shutil.copytree(echoes.release(name), kiln.folder / "copies" / name)


@pytest.mark.slow
def test_a_copy_verifies_with_a_vendored_runtime_and_no_pipeline(kiln, copied):
    (copied("split") / ".DS_Store").touch()
    copied("in_parts")
    copy_code(ROOT / "modelkiln_runtime", kiln.folder / "vendored")
    command = [sys.executable, "-E", "-m", "vendored", "verify", "copies"]
    done = subprocess.run(command, cwd=kiln.folder, env=kiln.environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("ok  ")) == (0, 2), done.stdout + done.stderr
    assert "device and 3 selftests" in done.stdout


def test_every_problem_of_every_release_is_listed(kiln, copied):
    split, in_parts = copied("split"), copied("in_parts")
    (split / "warp_384x256_tinygrad.pkl").unlink()
    (split / "policy_tinygrad.pkl").write_bytes((split / "policy_tinygrad.pkl").read_bytes()[::-1])
    (split / "notes.txt").touch()
    edit_manifest(split, lambda manifest: manifest["units"]["vision"].update(selftest="0" * 64))
    (in_parts / "network_tinygrad.pkl.p01").write_bytes(b"short")
    (in_parts / "network_tinygrad.pkl.p42").write_bytes(b"old")
    edit_manifest(copied("network"), lambda manifest: manifest["toolchain"].update(tinygrad="0" * 64, device="METAL"))
    edit_manifest(copied("sibling"), lambda manifest: manifest["cameras"].append([1344, 760]))
    (kiln.folder / "copies/empty").mkdir()
    output = kiln.fail("verify", "copies").output
    for problem in (
        "warp_384x256_tinygrad.pkl: copy or build",
        "policy_tinygrad.pkl is damaged",
        "vision computes differently here",
        "p01 has 5 bytes",
        "p42 is left over from another version of network_tinygrad.pkl",
        "built with another tinygrad",
        "built for another device, METAL",
        "it declares warp_1344x760",
        "empty is not a release",
    ):
        assert problem in output
    assert "notes.txt" not in output


ALLOWED = ("--allow", "unchecked")
WITHOUT_CLANG = """
import importlib.util, runpy
find = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "ziglang" else find(name, *rest)
runpy.run_module("modelkiln_runtime", run_name="__main__")
"""


def test_running_nothing_fails_on_the_right_kind_of_machine_and_is_unchecked_on_another(kiln, copied):
    release = copied("network")
    assert "1 selftest" in kiln.run("verify", "--require-device", release).output
    ours, kiln.command = kiln.command, [sys.executable, "-c", WITHOUT_CLANG]
    assert "no selftest could run" in (output := kiln.fail("verify", release, PATH="").output) and "clang" in output
    edit_manifest(release, lambda manifest: manifest["toolchain"].update(arch="riscv64,generic"))
    for kiln.command in (ours, [sys.executable, "-m", "modelkiln_runtime"]):
        assert "no selftest ran" in kiln.fail("verify", release).output
        assert kiln.run("verify", *ALLOWED, release).output.startswith("unchecked ")
        assert "no selftest ran" in kiln.fail("verify", *ALLOWED, "--require-device", release).output


def test_a_release_whose_steering_is_unchecked_passes_only_if_that_is_allowed(kiln, copied):
    release, not_made = copied("split"), {"parity of plan": "its tolerance is too wide"}
    edit_manifest(release, lambda manifest: manifest["units"]["policy"]["checks"].update(not_made=not_made))
    assert "could not check plan" in kiln.fail("verify", release).output
    assert kiln.run("verify", *ALLOWED, release).output.startswith("unchecked ")


def test_parts_that_join_to_another_file_are_found(kiln, copied):
    release = copied("in_parts")
    edit_manifest(release, lambda manifest: manifest["files"]["network_tinygrad.pkl"].update(sha256="0" * 64))
    assert "do not join to the manifest's sha256" in kiln.fail("verify", release).output


def test_with_no_folder_the_releases_are_held_against_the_registry(kiln, echoes):
    shutil.copytree(echoes.release("split"), kiln.release("split"))
    split = {"onnx": "staged", "cameras": ["384x256", "1344x760"]}
    output = kiln.registry({"split": split, "new": TINY, "rare": TINY | {"on_demand": True}}).fail("verify").output
    assert "declares the camera 1344x760, and the release lacks it" in output
    assert "run `modelkiln release:new`" in output
    assert "rare" not in output
    assert "run `modelkiln target=qcom release:new`" in kiln.fail("verify", "target=qcom").output
    assert "no release to verify" in kiln.registry({}).fail("verify").output


@pytest.mark.parametrize(
    ("scheme", "size", "names"),
    [("parts", 7, [".p00", ".sha256"]), ("chunks", (1 << 20) + 1, [".chunk01of02", ".chunk02of02", ".chunkmanifest"])],
)
def test_any_file_is_split_and_joined_again(kiln, scheme, size, names):
    content, file = random.Random(0).randbytes(size), kiln.folder / "my file.bin"
    file.write_bytes(content)
    kiln.run("split-file", file.name, "--scheme", scheme, "--part-mib", 1)
    assert sorted(path.name.removeprefix(file.name) for path in kiln.folder.iterdir()) == ["", *names]
    file.write_bytes(b"newer")
    assert "is there already" in kiln.fail("join-file", file.name).output
    kiln.run("join-file", file.name + names[0], "--force")
    assert file.read_bytes() == content


def test_splitting_replaces_a_files_own_checksum_but_no_list_of_checksums(kiln):
    (kiln.folder / "a.bin").write_bytes(b"content")
    index, lines = kiln.folder / "a.bin.sha256", [f"{'0' * 64}  {name}\n" for name in ("a.bin", "b.bin")]
    index.write_text("".join(lines))
    assert "a.bin.sha256 is in the way" in kiln.fail("split-file", "a.bin").output
    assert index.read_text() == "".join(lines)
    index.write_text(lines[0])
    kiln.run("split-file", "a.bin")


def test_a_device_is_kept_open_for_minutes_until_one_release_of_its_toolchain_has_passed(tmp_path, monkeypatch):
    def call(_verifier, _folder, _manifest, query):
        asked.append(query.outlasts)
        return Verdict(("it froze",) if len(asked) == 1 else (), selftests=1)

    asked = []
    monkeypatch.setattr(Verifier, "_call", call)
    with Verifier(None, None) as verifier:
        for tinygrad in "aaab":
            verifier._verify(tmp_path, SimpleNamespace(toolchain=SimpleNamespace(cross=False, tinygrad=tinygrad)), ())
    assert asked == [True, True, False, True]
