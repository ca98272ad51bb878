"""A real scheduler, workers that share nothing but an S3 server, and builds that use them."""

import contextlib
import importlib.util
import json
import os
import signal
import sysconfig
from dataclasses import dataclass

import pytest

from modelkiln_runtime.files import file_sha256, seal
from pipeline.cache.local import FORMAT_VERSION, CacheEntry
from tests.support.devices import PYTHON_3_13, foreign_python, needs_opencl, needs_python_3_13
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.processes import wait_until, working_in
from tests.support.sharing import S3, SIGNED, Cluster, files_in, key_of, machine
from tests.support.small_onnx import write_dense

pytestmark = pytest.mark.slow

if not all(map(importlib.util.find_spec, ("distributed", "moto", "s3fs"))):
    pytest.skip("needs the dev extra", allow_module_level=True)

COMPILE = "compile:m:network"


@dataclass
class Farm:
    s3: S3
    cluster: Cluster
    workers: list

    def machine(self, folder, models=(("m", 0),)):
        return machine(folder, models, **self.s3.env, **SIGNED)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("farm")
    with contextlib.closing(S3()) as s3, Cluster(folder) as cluster:
        farm = Farm(s3, cluster, [])
        farm.workers = cluster.join(*(farm.machine(folder / name, ()) for name in ("one", "two")))
        yield farm


def test_a_cluster_gives_the_local_release_and_a_second_checkout_then_compiles_nothing(farm, tmp_path, shared_cache):
    local, client, second = machine(tmp_path / "local"), farm.machine(tmp_path / "a"), farm.machine(tmp_path / "b")
    local.cache = shared_cache
    local.run()
    result = client.run(farm.cluster.variable)
    assert client.released("m") == local.released("m")
    for task in (COMPILE, "validate:m:network", "selftest:m:network"):
        assert task in result.built and any(f"built    {task}" in worker.output for worker in farm.workers)
    assert "on the worker" in (text := client.log(COMPILE).read_text()) and "lowered" in text
    assert {task.partition(":")[0] for task in second.run().built} == {"fetch", "split", "release"}
    assert second.released("m") == local.released("m")
    said = [result.output, farm.cluster.scheduler.output, *(worker.output for worker in farm.workers)]
    assert "s3cr3t" not in "".join(said) + str(files_in(client.folder))


def test_a_pinned_target_has_keys_without_its_gpu_and_is_built_by_no_other(kiln):
    write_dense(kiln.folder / "m.onnx")
    pinned = {"cuda": {"arch": "sm_00", "compiler": "NVRTCCompiler 0.0"}}
    kiln.registry({"m": {"onnx": {"network": "m.onnx"}}}, target="cuda", targets=pinned)
    assert "cannot open" not in kiln.run("why", COMPILE).output
    assert kiln.fail(COMPILE).failed == {"probe:m"}  # the first step on the device
    assert kiln.receipt("probe:m", "cuda")["key"]["toolchain"]["arch"] == "sm_00"
    assert "failed" in kiln.run("status").output


@pytest.mark.parametrize(
    ("address", "env", "complaint"),
    [("127.0.0.1:1", {"MODELKILN_REMOTE": "x"}, "tcp://HOST:PORT"), ("tcp://127.0.0.1:1", {}, "set cache.remote")],
)
def test_a_cluster_needs_an_address_and_a_remote_cache(tmp_path, address, env, complaint):
    assert complaint in machine(tmp_path, **env).fail(f"cluster={address}").output


def test_footage_reaches_no_cluster_unless_it_may_be_pushed(kiln, tmp_path):
    (kiln.folder / "road").mkdir()
    kiln.registry(
        {"m": {"onnx": {"synthetic": "split"}, "cameras": ["1344x760"], "footage": "road"}},
        cache={"remote": str(tmp_path / "remote")},
    )
    assert "push_footage: true" in kiln.fail("cluster=tcp://127.0.0.1:1").output
    assert not files_in(tmp_path / "remote")


def test_models_of_one_architecture_compile_once_and_relink_on_both_workers(farm, tmp_path):
    client = farm.machine(tmp_path, [(name, 0) for name in "abcde"])
    for seed, name in enumerate("abcde"):
        write_dense(client.folder / f"{name}.onnx", seed, width=28)
    events = map(json.loads, client.run(farm.cluster.variable, "progress=json", "compile").output.splitlines())
    assert any(event["event"] == "progress" and event["unit"] == "kernels" for event in events)
    logs = [client.log(f"compile:{name}:network").read_text() for name in "abcde"]
    assert sum("relinked" in text for text in logs) == 4
    assert all(any(worker.name in text for text in logs) for worker in farm.workers)


def test_an_input_that_is_corrupted_on_s3_is_sent_again(farm, tmp_path):
    client = farm.machine(tmp_path, [("m", 7)])
    client.run("prepare", MODELKILN_REMOTE="")
    for path in (client.build("m")).rglob("weights.bin"):
        farm.s3.put(f"blobs/{file_sha256(path)}", bytes(path.stat().st_size))
    client.run(farm.cluster.variable, "--single", COMPILE)
    assert any("holds damaged files" in worker.output for worker in farm.workers)
    client.run(farm.cluster.variable, "validate")


def test_a_corrupted_output_and_a_forged_entry_on_s3_are_built_again_and_mended(farm, tmp_path):
    first, second, third = (farm.machine(tmp_path / name, [("m", 9)]) for name in "abc")
    first.run(farm.cluster.variable)
    farm.s3.put(f"blobs/{first.receipt(COMPILE)['outputs']['unit.artifact']}", b"corrupted")
    key = key_of(first, validate := "validate:m:network")
    forged = CacheEntry(FORMAT_VERSION, key, first.receipt(validate)["outputs"], 1.0)
    farm.s3.put(f"steps/{key}", seal(f"steps/{key}", forged.encode(), None))
    result = second.run(farm.cluster.variable)
    assert {COMPILE, validate} <= result.built
    assert "holds damaged files" in result.output and "not signed with your key" in result.output
    assert {COMPILE, validate} <= third.run().restored and third.released("m") == first.released("m")


def test_a_bucket_that_does_not_exist_is_named_and_not_made(farm, tmp_path):
    result = farm.machine(tmp_path).run("metadata", MODELKILN_REMOTE="s3://mistyped/cache", MODELKILN_PUSH="true")
    assert "s3://mistyped/cache (NoSuchBucket)" in result.output and "failed for 2 of 2 steps" in result.output
    assert "mistyped" not in [bucket["Name"] for bucket in farm.s3.client.list_buckets()["Buckets"]]


def test_workers_that_differ_are_refused_at_once_with_the_reason(farm, tmp_path):
    def refusal(client, **env):
        result = client.fail(farm.cluster.variable, **env)
        assert not result.ran and all(worker.name in result.output for worker in farm.workers)
        return result.output

    client = farm.machine(tmp_path)
    assert "MODELKILN_SIGNING_KEY differs" in refusal(client, MODELKILN_SIGNING_KEY="another")
    models = {"m": {"onnx": {"network": "m.onnx"}}}
    client.registry(models, targets={"cpu": {"env": {"NOOPT": 1}}})
    assert "NOOPT is unset, not 1" in refusal(client)
    client.registry(models, target="cuda", targets={"cuda": {"arch": "sm_90", "compiler": "NVRTCCompiler 12.9"}})
    assert "it builds only cpu" in refusal(client)
    client.registry(models).own_code(tmp_path / "code")
    with (client.code / "stages/selftest.py").open("a") as file:
        file.write("assert True\n")
    assert "code differs" in refusal(client)


def test_a_worker_on_another_cache_is_named(farm, tmp_path):
    result = farm.machine(tmp_path, [("m", 8)]).fail(farm.cluster.variable, MODELKILN_REMOTE=str(tmp_path / "own"))
    assert "must read and write one remote cache" in result.output


def test_workers_and_their_scheduler_listen_on_loopback_alone(farm):
    import psutil

    for each in (*farm.workers, farm.cluster.scheduler):
        sockets = psutil.Process(each.process.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


@needs_python_3_13
def test_the_scheduler_may_run_under_another_python(tmp_path):
    # dask and what it needs are plain Python, or can do without their compiled parts. NumPy is that Python's own.
    packages = os.pathsep.join([f"{PYTHON_3_13}/usr/lib/python3/dist-packages", sysconfig.get_path("purelib")])
    python, remote = foreign_python(PYTHON_3_13, tmp_path / "python"), {"MODELKILN_REMOTE": str(tmp_path / "remote")}
    with Cluster(tmp_path, python=python, PYTHONPATH=packages, PYTHONDONTWRITEBYTECODE="1") as cluster:
        (worker,) = cluster.join(machine(tmp_path / "worker", **remote))
        result = machine(tmp_path / "client", **remote).run(cluster.variable, COMPILE)
        worker.wait_for(f"built    {COMPILE}")
    assert "Warning" not in result.output


class Held:
    """A farm whose compiles wait, half done, until `gate` exists."""

    def __init__(self, folder, s3, cluster):
        self.s3, self.cluster, self.gate = s3, cluster, folder / "gate"
        self.client, *self.machines = (self._machine(folder / name) for name in ("client", "one", "two"))
        self.workers = cluster.join(*self.machines)

    def _machine(self, folder):
        kiln = machine(folder, **self.s3.env, **SIGNED)
        write_dense(kiln.folder / "m.onnx", output="waits")
        target = {"tinygrad": str(vendor_tinygrad(folder / "vendored")), "env": {"GATE": str(self.gate)}}
        return kiln.registry({"m": {"onnx": {"network": "m.onnx"}}}, targets={"cpu": target})

    @contextlib.contextmanager
    def mid_compile(self, *tasks, **env):
        """Gives the build, the worker that has the compile, and a function that lists the compile's processes."""
        reached = self.gate.with_suffix(".reached")
        reached.unlink(missing_ok=True)
        with self.client.start(self.cluster.variable, *tasks, **env) as build:
            try:
                wait_until(lambda: reached.exists() or build.poll() is not None)
                assert build.poll() is None, build.stdout.read()
                index = next(index for index, kiln in enumerate(self.machines) if working_in(kiln.env["TMPDIR"]))
                yield build, self.workers[index], lambda: working_in(self.machines[index].env["TMPDIR"])
            finally:
                build.kill()


@pytest.fixture
def held(tmp_path):
    with contextlib.closing(S3()) as s3, Cluster(tmp_path) as cluster:
        yield Held(tmp_path, s3, cluster)


def test_ctrl_c_cancels_a_compile_and_that_of_a_killed_worker_runs_again_elsewhere(held):
    with held.mid_compile() as (build, worker, stages):
        build.send_signal(signal.SIGINT)
        assert "Traceback" not in build.communicate(timeout=60)[0] and build.returncode == 130
        wait_until(lambda: not stages())
        worker.wait_for("stopped")
    with held.mid_compile() as (build, worker, stages):
        worker.process.kill()
        wait_until(lambda: not stages())
        held.gate.touch()
        output = build.communicate(timeout=300)[0]
    (survivor,) = (other for other in held.workers if other is not worker)
    assert build.returncode == 0 and f"{worker.name} is gone, so it runs again on {survivor.name}" in output, output
    held.client.run("verify")


def test_a_build_fails_when_its_last_worker_or_its_scheduler_goes(held):
    with held.mid_compile() as (build, worker, stages):
        for each in held.workers:
            each.process.terminate()
        assert "no worker at" in build.communicate(timeout=60)[0] and build.returncode == 1
        assert [each.process.wait(60) for each in held.workers] == [0, 0] and not stages()
    assert "start one with `modelkiln worker" in held.client.fail(held.cluster.variable).output
    held.workers = held.cluster.join(held.machines[0])
    with held.mid_compile() as (build, worker, stages):
        held.cluster.scheduler.close()
        output = build.communicate(timeout=120)[0]
        assert build.returncode == 1 and "scheduler" in output and "Traceback" not in output, output
        assert worker.process.wait(60) and "is gone" in worker.output and not stages()
    assert "cannot join the scheduler" in held.client.fail(held.cluster.variable).output
    held.client.run("status", held.cluster.variable)


def test_when_s3_goes_down_mid_build_the_build_ends_here_and_says_that_its_push_failed(held):
    with held.mid_compile(MODELKILN_REMOTE_TIMEOUT="20") as (build, _, _):
        held.s3.close()
        held.gate.touch()
        output = build.communicate(timeout=300)[0]
    assert build.returncode == 0 and "failed for" in output and "s3cr3t" not in output, output
    assert len({line for line in output.splitlines() if "going on without it" in line}) == 1
    assert "on the worker" not in held.client.log(COMPILE).read_text()
    held.client.run("verify")


def test_a_failure_on_a_worker_comes_back_with_its_log_and_an_edited_tinygrad_there_is_refused(held):
    write_dense(held.client.folder / "m.onnx", output="segfault")
    assert "SIGSEGV (on the worker" in held.client.fail(held.cluster.variable).output
    assert "Segmentation fault" in held.client.log(COMPILE).read_text()
    write_dense(held.client.folder / "m.onnx")
    for kiln in held.machines:
        (kiln.folder.parent / "vendored/tinygrad/new.py").write_text("")
    assert "tinygrad was changed" in held.client.fail(held.cluster.variable).output


@needs_opencl
def test_a_gpu_worker_tells_its_pin_and_takes_one_step_at_a_time_over_tls(tmp_path):
    import distributed

    security, env = distributed.Security.temporary(), {"MODELKILN_REMOTE": str(tmp_path / "remote")}
    (tmp_path / "cert.pem").write_text(security.tls_ca_file)
    (tmp_path / "key.pem").write_text(security.tls_client_key)
    tls = {"DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(tmp_path / "cert.pem")}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        tls |= {
            f"DASK_DISTRIBUTED__COMM__TLS__{role}__{part.upper()}": str(tmp_path / f"{part}.pem")
            for part in ("cert", "key")
        }
    client = machine(tmp_path / "client", [("m", 0), ("n", 1)], **env)
    with Cluster(tmp_path, "tls", **tls) as cluster:
        (worker,) = cluster.join(machine(tmp_path / "gpu", **env, **tls), arguments=("target=opencl", "-n", "4"))
        pin = json.loads(worker.wait_for("pin it with (.*)")[1])
        models = {name: {"onnx": {"network": f"{name}.onnx"}} for name in "mn"}
        client.registry(models, target="opencl", targets={"opencl": pin})
        client.env["OCL_ICD_VENDORS"] = os.devnull  # so it has no device
        assert "TLS" in client.fail(cluster.variable).output
        client.run(cluster.variable, **tls)
        assert client.manifest("n", "opencl")["toolchain"]["arch"] == pin["arch"]
        with distributed.Client(cluster.address, security=security) as dask:
            (offered,) = dask.scheduler_info(n_workers=-1)["workers"].values()
        assert list(offered["resources"].values()) == [1]
        client.registry(models, target="opencl", targets={"opencl": pin | {"arch": "another"}})
        assert f"arch is {pin['arch']}, not another" in client.fail(cluster.variable, **tls).output
    del client.env["OCL_ICD_VENDORS"]
    assert "this machine lacks the target's toolchain" in client.fail().output
