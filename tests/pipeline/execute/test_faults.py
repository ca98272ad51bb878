"""Whatever goes wrong around a build, nothing wrong is released and the next run mends it."""

import json
import os
import random
import shutil
import signal

import pytest

from tests.soak import Soak
from tests.support.disks import small_disk
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY, Kiln, Result
from tests.support.processes import wait_until, working_in
from tests.support.small_onnx import write_dense

KILLED = ["compile:m:network", "validate:m:network", "fetch:m:network", "split:m", "selftest:m:network", "release:m"]


@pytest.fixture(scope="module")
def soak(tmp_path_factory):
    return Soak(tmp_path_factory.mktemp("soak"))


@pytest.mark.slow
@pytest.mark.parametrize("task", KILLED)
def test_a_killed_build_loses_nothing(soak, task):
    assert soak.round(KILLED.index(task), task) or "compile" not in task  # the others may end before the signal


INTERRUPTED_SWAP = """
import os, signal, sys, time
from pipeline import cli, own_files

def sync_tree(folder, sync=own_files.sync_tree):
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)
    sync(folder)

own_files.sync_tree = sync_tree
sys.exit(cli.main())
"""


@pytest.mark.parametrize("notes", [{}, {"NOTES.md": b"a user's own"}])
def test_an_interrupted_build_finishes_a_swap_before_its_scratch_folders_are_removed(soak, notes):
    kiln = soak.changed(f"swap-{len(notes)}")
    for name, content in notes.items():
        (kiln.release("m") / name).write_bytes(content)
    kiln.command = [kiln.command[0], "-P", "-c", INTERRUPTED_SWAP]
    assert kiln.attempt("-n", "2").status == 130
    assert kiln.released("m") == soak.after | notes
    assert os.listdir(kiln.release("")) == ["m"]


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    return str(vendor_tinygrad(tmp_path_factory.mktemp("fork")))


def with_faults(kiln, fork, *faults, **settings):
    for fault in faults:
        write_dense(kiln.folder / f"{fault}.onnx", output=fault)
    target = {"tinygrad": fork, "optimize": False, "env": {"GATE": str(kiln.folder / "gate")}}
    return kiln.registry({fault: {"onnx": f"{fault}.onnx"} for fault in faults}, targets={"cpu": target}, **settings)


def finish(build):
    return Result(build.wait(), build.stdout.read())


@pytest.mark.slow
def test_a_stage_that_crashes_or_runs_out_of_memory_fails_alone(kiln, fork):
    result = with_faults(kiln, fork, "segfault", "killed", "greedy", "sound").fail("-n", "2", "--continue")
    assert result.failed == {f"compile:{fault}:network" for fault in ("segfault", "killed", "greedy")}
    for cause in ("crashed with SIGSEGV", "most likely for lack of memory", "ran out of memory"):
        assert cause in " ".join(result.output.split())
    assert "string_at" in kiln.log("compile:segfault:network").read_text()
    assert os.listdir(kiln.release("")) == ["sound"]


@pytest.mark.slow
def test_a_stage_that_hangs_is_ended_with_all_that_it_started(kiln, fork):
    with_faults(kiln, fork, "hang").run("metadata", "probe")
    assert "still running after 5 s" in with_faults(kiln, fork, "hang", timeout_s=5).fail().output
    wait_until(lambda: not working_in(kiln.folder), seconds=20)


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGHUP])
def test_killing_the_build_ends_its_stages_and_keeps_what_had_finished(kiln, fork, blow):
    with with_faults(kiln, fork, "waits").start() as build:
        wait_until((kiln.folder / "gate.reached").exists)
        assert len(working_in(kiln.folder)) >= 3
        build.send_signal(blow)
        assert finish(build).status != 0
    wait_until(lambda: not working_in(kiln.folder), seconds=20)
    assert kiln.run("metadata").ran == set()


@pytest.mark.slow
def test_an_onnx_replaced_during_its_compile_is_never_taken_for_built(kiln, fork):
    with with_faults(kiln, fork, "waits").start("compile") as build:
        wait_until((kiln.folder / "gate.reached").exists)
        write_dense(kiln.folder / "waits.onnx", seed=1, output="waits")
        shutil.copy(kiln.folder / "waits.onnx", kiln.build("waits") / "onnx/network/model.onnx")
        (kiln.folder / "gate").touch()
        assert "was changed while the step ran" in finish(build).output
    assert not (kiln.build("waits") / "network_tinygrad.pkl").exists()
    assert {"fetch:waits:network", "compile:waits:network"} <= kiln.run("compile").built


@pytest.mark.slow
def test_two_builds_in_one_folder_and_a_third_on_their_cache_do_each_step_once(lone_kiln, tmp_path):
    elsewhere = Kiln(tmp_path / "elsewhere", lone_kiln.cache).registry({"m": TINY})
    with lone_kiln.registry({"m": TINY}).start() as first, lone_kiln.start() as second, elsewhere.start() as third:
        results = [finish(build) for build in (first, second, third)]
    assert [result.status for result in results] == [0, 0, 0]
    assert not results[0].ran & results[1].ran
    for task in ("compile:m:network", "validate:m:network"):
        assert sum(task in result.built for result in results) == 1
    assert lone_kiln.released("m") == elsewhere.released("m")


def test_a_full_disk_is_named_and_keeps_the_previous_release(kiln):
    with small_disk(kiln.folder / "artifacts", "size=4m") as disk:
        kiln.registry({"m": TINY}).run()
        before = kiln.released("m")
        kiln.registry({"m": TINY | {"behavior_version": "v2"}})
        for room in (0, 12_000):  # it fills in the pipeline, and then in the stage
            (disk / "ballast").unlink(missing_ok=True)
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - room))
            assert "the disk is full" in kiln.fail().output
            assert kiln.released("m") == before
        (disk / "ballast").unlink()
        assert kiln.run().ran == {"release:m"}


@pytest.mark.slow
@pytest.mark.parametrize("options", ["ro", "size=4k"])
def test_a_read_only_or_full_cache_costs_one_warning(cold_kiln, options):
    with small_disk(cold_kiln.cache, options):
        result = cold_kiln.registry({"m": TINY}).run()
    assert result.output.count("cannot write to the cache") == 1
    assert cold_kiln.manifest("m")["units"]["network"]["selftest"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_state_deleted_truncated_or_altered_is_mended(soak, seed):
    """Each seed damages a third of all files, in the folder and in the cache, in one of the three ways."""
    kiln, chance = (
        soak.changed(f"damage-{seed}").registry({"m": {"onnx": {"synthetic": "network", "seed": 1}}}),
        random.Random(seed),
    )
    kiln.run()
    files = sorted(
        path for folder in (kiln.folder / "artifacts", kiln.cache) for path in folder.rglob("*") if path.is_file()
    )
    for path in chance.sample(files, len(files) // 3):
        data = bytearray(path.read_bytes())
        if seed % 3 == 0:
            path.unlink()
        elif seed % 3 == 1:
            path.write_bytes(data[: len(data) // 2])
        elif data:
            for _ in range(1 + len(data) // 2000):
                data[chance.randrange(len(data))] ^= 1
            path.write_bytes(data)
    kiln.run()
    assert kiln.released("m") == soak.before
    assert kiln.run().ran == set()


@pytest.mark.parametrize("change", ["parent", "absolute"])
def test_a_manifest_entry_outside_its_release_is_refused(kiln, change):
    kiln.registry({"m": TINY}).run()
    manifest = kiln.manifest("m")
    name = {"parent": "../../build/m/network_tinygrad.pkl", "absolute": str(kiln.build("m") / "network_tinygrad.pkl")}[
        change
    ]
    entry = manifest["files"]["network_tinygrad.pkl"]
    entry["parts"] = {name: {"size": entry["size"], "sha256": entry["sha256"]}}
    (kiln.release("m") / "manifest.json").write_text(json.dumps(manifest))
    assert "outside the release" in kiln.fail("verify", kiln.release("m")).output
