"""Runs stage requests on this machine, each in a child process of a server (see stages/process/fork_server.py)."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from modelkiln_runtime.comma.guard import Guard
from modelkiln_runtime.files import remove
from pipeline.target.fallback import doing_without, with_suspects_from_log
from stages.protocol.failures import StageFailed, StageFailure, death
from stages.protocol.launch import Launch
from stages.protocol.machine import available_memory
from stages.protocol.messages import (
    END_WARM,
    Alone,
    Event,
    Exited,
    Note,
    Progress,
    Provisional,
    Raised,
    Request,
    Returned,
    Started,
    StaysWarm,
    Update,
    Want,
    decode_event,
)

Listener = Callable[[Update], None]
WARM_WAIT_S = 10.0  # how long an idle warm process may keep a device from other builds
_STOPPING_S = 1.0
_WARM_GROWTH_BYTES = 512 << 20  # a warm process ends once it holds this much more than after its first request
_WARM_SHARE = 1 / 3  # idle warm processes hold at most this share of the available memory
_SERVER_DIED = StageFailure("its server process died")


class Cancelled(Exception):
    """The build is stopping. The step neither passed nor failed."""


@dataclass(frozen=True)
class Reply:
    """What a stage that succeeded has to say."""

    value: Any  # what it returned, as JSON gives it back
    provisional: str | None  # why its outputs may serve only this build


@dataclass(frozen=True)
class Placement:
    """Which process should run a request. By default it is a new one, which ends with the request."""

    affinity: str | None = None  # the warm process that last served this affinity, if there is one
    sole_process: bool = False  # the device has room for one: whichever is warm either serves the request or ends

    def accepts(self, warm: "_WarmProcess") -> bool:
        return self.sole_process or (self.affinity is not None and self.affinity == warm.affinity)


ANY_PROCESS = Placement()


@dataclass(frozen=True)
class _WarmProcess:
    kind: str
    affinity: str | None
    first_bytes: int  # its resident memory after its first request
    resident_bytes: int


class _FailedWarm(Exception):
    """A request failed in a process that had served others."""


class _ForkServer:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.line, theirs = socket.socketpair()
        with theirs:  # in a session of its own, so that Ctrl-C reaches only the pipeline
            self._process = subprocess.Popen(
                launch.command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=dict(launch.env),
                start_new_session=True,
            )
        self._reader = self.line.makefile("rb")
        self.stage_pid: int | None = None
        self.log: str | None = None  # the log of the request that it serves
        self.warm: _WarmProcess | None = None
        self.is_cancelled = False

    def events(self, request: Request, timeout_s: float) -> Iterator[Event]:
        deadline = time.monotonic() + timeout_s
        self.line.sendall(request.encode())
        while True:
            self.line.settimeout(min(max(deadline - time.monotonic(), 1e-3), 1e8))
            if not (text := self._reader.readline()).endswith(b"\n"):
                raise ConnectionError
            yield decode_event(text)

    def end_warm(self) -> bool:
        """Returns whether the server is still there."""
        self.warm = None
        with contextlib.suppress(OSError):
            self.line.settimeout(None)
            self.line.sendall(END_WARM)
            return bool(self._reader.readline())
        return False

    def signal(self, number: int) -> None:
        if pid := self.stage_pid:
            with contextlib.suppress(OSError):
                os.killpg(pid, number)

    def stop(self) -> None:
        self.signal(signal.SIGKILL)
        with contextlib.suppress(OSError):
            self.line.shutdown(socket.SHUT_RDWR)
        if not self.stage_pid and not self.warm:
            self._process.kill()  # it has no child process to reap
        self._process.wait()


class ForkServers:
    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = guard or Guard()
        self._idle: list[_ForkServer] = []
        self._busy: set[_ForkServer] = set()
        self._timed: _ForkServer | None = None
        self._closed = False
        self._most_idle_bytes = available_memory() * _WARM_SHARE
        self._state = threading.Condition()

    def run(
        self,
        launch: Launch,
        request: Request,
        timeout_s: float,
        listen: Listener,
        bring: Callable[[str], None] = lambda name: None,
        placement: Placement = ANY_PROCESS,
    ) -> Reply:
        """Raises StageFailed if the stage fails, and DeviceNeeded if openpilot needs this machine.

        All of its attempts share `timeout_s`.
        """
        has_run, last_without, start = False, {}, time.monotonic()

        def attempt(without: dict[str, str]) -> Reply:
            nonlocal has_run, last_without
            if has_run:
                for path in (*request.outputs, request.scratch):
                    remove(path)
                os.mkdir(request.scratch)
            has_run, last_without = True, without
            try:
                reduced = replace(request, without=without)
                return self._attempt(launch, reduced, start, timeout_s, listen, bring, placement)
            except _FailedWarm:  # what earlier requests left in its memory may be to blame
                listen(Note("it failed in a warm process, so it runs again in a new one"))
                return attempt(without)

        with self._guard.watching((request.scratch, request.cache), self.close, lambda text: listen(Note(text))):
            reply, failures = doing_without(attempt)
        for capability, why in last_without.items():
            listen(Note(f"it failed in the capability `{capability}` ({why}), and ran again without that"))
        passing = next((failure.cause for failure in failures if failure.is_passing), None)
        return replace(reply, provisional=reply.provisional or passing)

    def _attempt(
        self,
        launch: Launch,
        request: Request,
        start: float,
        timeout_s: float,
        listen: Listener,
        bring: Callable[[str], None],
        placement: Placement,
    ) -> Reply:
        server = self._take(launch, placement)
        reused = server.warm if server.warm and server.warm.kind == request.kind else None
        answer, provisional, error, status, warm = None, None, None, None, None
        server.log, logged = request.log, os.path.getsize(request.log) if os.path.exists(request.log) else 0
        try:
            for event in server.events(request, start + timeout_s - time.monotonic()):
                match event:
                    case Progress() | Note():
                        listen(event)
                    case Want():
                        bring(event.name)
                        server.line.sendall(b"\n")
                    case Started() | Alone():
                        self._coordinate(server, event)
                    case Provisional():
                        provisional = provisional or event.reason
                    case Returned():
                        answer = event.value
                    case Raised():
                        error = event.failure
                    case Exited():
                        status = event.status
                        break
                    case StaysWarm(size):
                        status = 0
                        warm = _WarmProcess(
                            request.kind, placement.affinity, reused.first_bytes if reused else size, size
                        )
                        break
        except TimeoutError:
            reused = None  # a new process would be slower still
            error = StageFailure(f"it was still running after {timeout_s:g} s: raise `timeout_s` if it needs longer")
        except (OSError, ValueError):
            error = error or _SERVER_DIED
        finally:
            server.warm = warm
            is_whole = status == 0 or (status == 1 and error is not None)  # a stage that died may have cut an event off
            self._give_back(server, placement, reusable=is_whole and not server.is_cancelled)
        if status == 0:
            return Reply(answer, provisional)
        if self._closed or server.is_cancelled:
            raise Cancelled
        failure = error or death(status or 1)
        if failure is _SERVER_DIED or failure.crash in signal.Signals.__members__:
            failure = with_suspects_from_log(failure, request.log, logged)
        raise _FailedWarm if reused else StageFailed(failure)

    @property
    def is_timing(self) -> bool:
        """Whether a stage has asked to have the machine to itself."""
        return self._timed is not None

    def is_warm_for(self, affinity: str) -> bool:
        with self._state:
            return any(server.warm and server.warm.affinity == affinity for server in self._idle)

    def idle_bytes(self) -> int:
        """The memory of the warm processes that wait for a request."""
        with self._state:
            return sum(server.warm.resident_bytes for server in self._idle if server.warm)

    def end_warm(self, most_bytes: float = 0) -> None:
        """Ends idle warm processes, the longest idle first, until the rest hold no more than this."""
        with self._state:
            for server in [server for server in self._idle if server.warm]:
                if self.idle_bytes() > most_bytes and not server.end_warm():
                    self._idle.remove(server)
                    server.stop()

    def cancel(self, log: str) -> None:
        """Kills the stage that writes this log, if it is running."""
        with self._state:
            for server in self._busy:
                if server.log == log and server.stage_pid:
                    server.is_cancelled = True
                    server.signal(signal.SIGKILL)

    def close(self) -> None:
        with self._state:
            self._closed = True
            servers, self._idle = [*self._idle, *self._busy], []
            self._state.notify_all()
        for server in servers:
            server.stop()
        self._guard.close()

    def _take(self, launch: Launch, placement: Placement) -> _ForkServer:
        with self._state:
            self._state.wait_for(lambda: self._closed or not self._timed)
            if self._closed:
                raise Cancelled
            idle = [server for server in self._idle if server.launch == launch]
            warm = (each for each in idle if each.warm and placement.accepts(each.warm))
            if server := next(warm, None) or next((each for each in idle if not each.warm), None):
                self._idle.remove(server)
            if placement.sole_process:
                self.end_warm()
            self._busy.add(server := server or _ForkServer(launch))
            return server

    def _give_back(self, server: _ForkServer, placement: Placement, reusable: bool) -> None:
        if not reusable:
            server.stop()
        with self._state:
            if reusable and server.warm:  # it may have been paused just as its request ended
                server.signal(signal.SIGCONT)
            server.stage_pid = None
            self._busy.discard(server)
            self._resume_after(server)
            if not reusable or self._closed:
                return
            if (
                (warm := server.warm)
                and (placement == ANY_PROCESS or self._is_too_large(warm))
                and not server.end_warm()
            ):
                server.stop()
            else:
                self._idle.append(server)
                self.end_warm(self._most_idle_bytes)

    def _is_too_large(self, warm: _WarmProcess) -> bool:
        return warm.resident_bytes > min(warm.first_bytes + _WARM_GROWTH_BYTES, self._most_idle_bytes)

    def _coordinate(self, server: _ForkServer, event: Started | Alone) -> None:
        with self._state:
            if isinstance(event, Started):
                server.stage_pid = event.pid
                self._state.notify_all()
            elif event.is_on:
                self._pause_all_but(server)
                server.line.sendall(b"\n")
            else:
                self._resume_after(server)

    def _pause_all_but(self, server: _ForkServer) -> None:
        """Pausing the others takes an instant, where waiting for them to end would idle the cores."""
        self._state.wait_for(lambda: self._closed or (not self._timed and all(each.stage_pid for each in self._busy)))
        self._timed = server
        for other in self._busy - {server}:
            other.signal(signal.SIGSTOP)
        # A process that is opening or closing a GPU stops only when the driver has finished.
        deadline, others = time.monotonic() + _STOPPING_S, [other.stage_pid for other in self._busy - {server}]
        while any(map(_is_running, others)) and time.monotonic() < deadline:
            time.sleep(0.001)

    def _resume_after(self, server: _ForkServer) -> None:
        if self._timed is server:
            self._timed = None
            for other in self._busy:
                other.signal(signal.SIGCONT)
        self._state.notify_all()


def _is_running(pid: int | None) -> bool:
    """Only Linux shows a process's state, so elsewhere the answer is False."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[:1] in ([b"R"], [b"D"], [b"S"])
    return False
