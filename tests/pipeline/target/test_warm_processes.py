"""Which process serves a request. The real servers run a stage that only reports on its own process."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.execute import scheduling
from pipeline.target import fork_servers
from pipeline.target.fork_servers import ForkServers, Placement
from stages.protocol.failures import StageFailed, StageFailure
from stages.protocol.launch import server_launch
from stages.protocol.messages import Request, pack
from tests.support.kiln import ROOT, copy_code
from tests.support.processes import wait_until

STAGE = """
import atexit, os, pathlib, signal, tempfile
from modelkiln_runtime.errors import KilnError, WrongValues
from stages.process.channel import channel

held = []

def run(code, context):
    print("serving", context.scratch.name)
    with open("output", "x"):
        exec(code)
    return {"pid": os.getpid(), "cwd": os.getcwd(), "tmp": tempfile.gettempdir()}
"""
WARM = "channel.stay_warm()"
SOLE, ONE, OTHER = Placement(sole_process=True), Placement("one"), Placement("other")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    copy_code(ROOT / "stages", folder / "stages")
    for name in ("making", "checking"):
        (folder / f"stages/{name}.py").write_text(STAGE)
    packages = {"stages": str(folder), "modelkiln_runtime": str(ROOT)}
    return server_launch(sys.executable, packages, str(folder / "bytecode"), {})


class Caller(ForkServers):
    def __init__(self, launch, folder):
        super().__init__()
        self.launch, self.folder, self.count = launch, folder, 0

    def reply(self, code=WARM, placement=ONE, stage="making", timeout_s=60):
        self.count += 1
        (scratch := self.folder / str(self.count)).mkdir()
        request = Request(stage, pack(code), {}, str(scratch), str(self.folder), f"{scratch}.log", [])
        reply = self.run(self.launch, request, timeout_s, lambda update: None, placement=placement)
        shutil.rmtree(scratch)
        return reply

    def pid(self, *arguments, **options):
        return self.reply(*arguments, **options).value["pid"]


@pytest.fixture
def servers(launch, tmp_path):
    with contextlib.closing(Caller(launch, tmp_path)) as servers:
        yield servers


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_a_warm_process_serves_the_next_request_in_that_requests_folder_and_log(servers, tmp_path):
    first, second = servers.reply().value, servers.reply().value
    assert second == {"pid": first["pid"], "cwd": str(tmp_path / "2"), "tmp": str(tmp_path / "2")}
    assert [(tmp_path / f"{count}.log").read_text() for count in (1, 2)] == ["serving 1\n", "serving 2\n"]


def test_each_affinity_goes_back_to_its_own_process_whatever_ran_in_between(servers):
    one, other, unrelated = servers.pid(), servers.pid(placement=OTHER), servers.pid(placement=Placement())
    assert len({one, other, unrelated}) == 3 and not is_alive(unrelated)
    assert (servers.pid(), servers.pid(placement=OTHER)) == (one, other)


@pytest.mark.parametrize("code", ["", f"{WARM}; channel.provisional('it timed out')"])
def test_a_process_ends_if_it_does_not_ask_to_stay_or_has_met_a_fault(servers, code):
    pid = servers.pid()
    reply = servers.reply(code)
    assert reply.value["pid"] == pid and not is_alive(pid)
    assert reply.provisional == ("it timed out" if code else None)


def test_another_kind_of_stage_begins_only_when_the_warm_process_has_handed_its_device_back(servers, tmp_path):
    pid = servers.pid(f"{WARM}; atexit.register(pathlib.Path({str(tmp_path)!r}, 'handed back').touch)", SOLE)
    assert servers.pid(placement=SOLE) == pid and not (tmp_path / "handed back").exists()
    assert servers.pid(f"os.stat({str(tmp_path / 'handed back')!r})", SOLE, stage="checking") != pid
    assert not is_alive(pid)


def test_a_sole_process_ends_a_warm_one_of_another_server(servers):
    pid = servers.pid(placement=SOLE)
    servers.launch = replace(servers.launch, env=(*servers.launch.env, ("OTHER", "1")))
    servers.pid(f"assert not os.path.exists('/proc/{pid}')", SOLE)
    assert not is_alive(pid)


@pytest.mark.parametrize("fault", ["raise MemoryError", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_what_fails_only_in_a_warm_process_runs_again_in_a_new_one(servers, fault):
    pid = servers.pid(f"{WARM}; held.append(1)")
    assert servers.pid(f"if held: {fault}") != pid and not is_alive(pid)


def test_a_request_that_runs_again_has_only_the_time_that_is_left(servers, monkeypatch):
    limits, events = [], fork_servers._ForkServer.events
    servers.pid(f"{WARM}; held.append(1)")

    def noting(server, request, timeout_s):
        limits.append(timeout_s)
        return events(server, request, timeout_s)

    monkeypatch.setattr(fork_servers._ForkServer, "events", noting)
    servers.pid("if held: __import__('time').sleep(0.1); raise MemoryError")
    assert limits[1] <= 60 - 0.1


def test_a_warm_process_that_was_killed_while_it_waited_fails_no_request(servers):
    os.kill(pid := servers.pid(), signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    assert servers.pid() != pid


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("raise WrongValues('off by 1')", StageFailure("off by 1", has_wrong_values=True)),
        ("raise KilnError('parity: TypeError: only words')", StageFailure("parity: TypeError: only words")),
        ("raise StopIteration('none')", StageFailure("StopIteration: none", crash="StopIteration")),
        ("os.kill(os.getpid(), signal.SIGSEGV)", StageFailure("it crashed with SIGSEGV", crash="SIGSEGV")),
    ],
)
def test_a_failure_has_its_type_whatever_its_words_and_leaves_nothing_warm(servers, code, failure):
    servers.pid()
    with pytest.raises(StageFailed) as raised:
        servers.pid(f"{WARM}; {code}")
    assert raised.value.failure == failure and not servers.idle_bytes()


def test_a_process_ends_once_it_has_grown_too_much(servers, monkeypatch):
    monkeypatch.setattr(fork_servers, "_WARM_GROWTH_BYTES", 30 << 20)
    assert len({servers.pid(f"{WARM}; freed = b'x' * (20 << 20); del freed") for _ in range(4)}) == 1
    pids = [servers.pid(f"{WARM}; held.append(b'x' * (20 << 20))") for _ in range(3)]
    assert pids[0] == pids[1] != pids[2]


def test_the_longest_idle_process_ends_when_together_they_hold_too_much(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_MEMORY_MIB", "300")
    with contextlib.closing(Caller(launch, tmp_path)) as servers:
        pids = [servers.pid(f"{WARM}; held.append(b'x' * (50 << 20))", placement) for placement in (ONE, OTHER)]
        assert list(map(is_alive, pids)) == [False, True]


def test_a_gpu_stays_claimed_until_its_warm_process_has_ended(servers, monkeypatch):
    monkeypatch.setattr(scheduling, "WARM_WAIT_S", 0.5)
    seen, pids = [], []

    @contextlib.contextmanager
    def claim():
        seen.append("claimed")
        yield
        seen.append("freed too soon" if any(map(is_alive, pids)) else "freed")

    gpus = scheduling.Gpus(False, claim, servers)
    with gpus.used(0):
        pids.append(servers.pid(placement=SOLE))
    wait_until(lambda: len(seen) == 2)
    assert seen == ["claimed", "freed"]


def test_a_warm_process_ends_with_a_pipeline_that_is_killed(launch, tmp_path):
    script = f"""
        import pathlib, sys
        from stages.protocol.launch import Launch
        from {__name__} import Caller
        servers = Caller({launch!r}, pathlib.Path({str(tmp_path)!r}))
        print(servers.pid(), flush=True)
        sys.stdin.read()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as pipeline:
        pid = int(pipeline.stdout.readline())
        assert is_alive(pid)
        pipeline.kill()
    wait_until(lambda: not is_alive(pid))
