"""Builds that share a remote cache, as a folder and over HTTP. test_cluster.py has it on S3."""

import os
import shutil

import pytest

from modelkiln_runtime.files import file_sha256, seal
from pipeline.cache.local import FORMAT_VERSION, CacheEntry
from tests.support.http_server import Reply, serve
from tests.support.sharing import SIGNED, files_in, key_of, machine

pytestmark = pytest.mark.slow

COMPILE = "compile:m:network"


@pytest.fixture(scope="module")
def ci(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ci")
    kiln = machine(folder, MODELKILN_REMOTE=str(folder / "remote"), **SIGNED)
    kiln.remote = folder / "remote"
    kiln.run(MODELKILN_PUSH="true")
    return kiln


@pytest.fixture
def remote(ci, tmp_path):
    return shutil.copytree(ci.remote, tmp_path / "remote")


@pytest.fixture
def laptop(remote, tmp_path):
    return machine(tmp_path / "laptop", MODELKILN_REMOTE=str(remote), **SIGNED)


def test_a_laptop_restores_over_http_what_ci_built_and_no_credential_is_written_down(ci, laptop):
    with serve() as server:
        for name, content in files_in(ci.remote).items():
            server.add(f"cache/{name}", content)
        url = server.url("cache").replace("//", "//me:s3cr3t@")
        result = laptop.run(MODELKILN_REMOTE=f"{url}/?token=s3cr3t", MODELKILN_PUSH="true")
    assert {task.partition(":")[0] for task in result.built} == {"fetch", "split", "release"}
    assert laptop.released("m") == ci.released("m")
    assert all(seen.query == "token=s3cr3t" and "Authorization" in seen.headers for seen in server.seen)
    written = files_in(laptop.folder.parent) | files_in(ci.folder.parent) | {"output": result.output.encode()}
    assert not [name for name, content in written.items() if b"s3cr3t" in content]


def test_new_weights_relink_from_the_template_that_ci_pushed_and_nothing_is_pushed_unasked(remote, tmp_path):
    before = files_in(remote)
    laptop = machine(tmp_path / "laptop", [("m", 1)], MODELKILN_REMOTE=str(remote), **SIGNED)
    assert COMPILE in laptop.run(COMPILE).built
    assert "relinked" in laptop.log(COMPILE).read_text()
    assert files_in(remote) == before


def test_a_corrupted_blob_is_rebuilt_from_shared_kernels_and_a_push_mends_it(ci, remote, laptop):
    blob = remote / "v1/blobs" / ci.receipt(COMPILE)["outputs"]["unit.artifact"]
    blob.write_bytes(blob.read_bytes()[:-1] + b"!")
    shutil.rmtree(remote / "v1/templates")
    result = laptop.run(COMPILE, MODELKILN_PUSH="true")
    assert COMPILE in result.built and "holds damaged files" in result.output
    assert "lowered 0 kernels" in laptop.log(COMPILE).read_text()
    assert file_sha256(blob) == blob.name


def test_forged_entries_kernels_and_templates_are_refused(ci, remote, laptop):
    (evil := remote / "evil").write_bytes(b"not what CI built")
    shutil.copy(evil, remote / "v1/blobs" / file_sha256(evil))
    key, outputs = key_of(ci, COMPILE), ci.receipt(COMPILE)["outputs"] | {"unit.artifact": file_sha256(evil)}
    forged = {f"steps/{key}": CacheEntry(FORMAT_VERSION, key, outputs, 1.0).encode()}
    forged |= {name: body for name, body in files_in(ci.cache).items() if name.startswith(("kernels/", "templates/"))}
    for name, body in forged.items():
        (remote / "v1" / name).write_bytes(seal(name, body, b"another key"))
    result = laptop.run(COMPILE)
    assert COMPILE in result.built and "not signed with your key" in result.output
    assert "took 0 from the cache" in laptop.log(COMPILE).read_text()
    assert laptop.receipt(COMPILE)["outputs"] == ci.receipt(COMPILE)["outputs"]


def test_a_failed_push_shows_in_the_summary_and_the_next_run_makes_up_for_it(ci, tmp_path):
    (blocked := tmp_path / "remote").write_text("a file, where a folder should be")
    result = ci.run(MODELKILN_REMOTE=str(blocked), MODELKILN_PUSH="true")
    assert f"the push to {blocked} failed for" in "".join(result.output.splitlines()[-4:])
    blocked.unlink()
    assert not ci.run(MODELKILN_REMOTE=str(blocked), MODELKILN_PUSH="true").ran
    assert sorted(os.listdir(blocked / "v1/steps")) == sorted(os.listdir(ci.remote / "v1/steps"))


def test_a_cache_that_hangs_mid_build_is_asked_no_more_and_the_build_goes_on(ci, laptop):
    with serve() as server:
        for name, content in files_in(ci.remote).items():
            server.add(name, content, then=Reply(stall=name.endswith(key_of(ci, COMPILE))))
        result = laptop.run("-n", 1, COMPILE, MODELKILN_REMOTE=server.url(""), MODELKILN_REMOTE_TIMEOUT="3")
    assert COMPILE in result.built and "metadata:m:network" in result.restored
    assert len({line for line in result.output.splitlines() if "warning" in line}) == 1
    assert server.seen[-1].path.endswith(key_of(ci, COMPILE))


def test_a_step_is_restored_whatever_the_tuning_says_of_other_models_kernels(remote, laptop, tmp_path):
    other = machine(tmp_path / "other", MODELKILN_REMOTE=str(remote), **SIGNED)
    for kiln, kernel in ((laptop, "1" * 16), (other, "2" * 16)):
        kiln.write("tuning.txt", f"version 1\ncpu {kernel} never read\n")
    laptop.run(COMPILE, MODELKILN_PUSH="true")
    assert COMPILE in other.run(COMPILE).restored
