"""Runs stage requests on this machine, each in a child process of a server (see stages/process/fork_server.py)."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from modelkiln_runtime.comma.guard import Guard
from pipeline.target.launch import Launch
from stages.protocol.failures import StageFailed, StageFailure
from stages.protocol.messages import (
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
    Update,
    Want,
    decode_event,
)

Listener = Callable[[Update], None]
_STOPPING_S = 1.0


class Cancelled(Exception):
    """The build is stopping. The step neither passed nor failed."""


@dataclass(frozen=True)
class Reply:
    """What a stage that succeeded has to say."""

    value: Any  # what it returned, as JSON gives it back
    provisional: str | None  # why its outputs may serve only this build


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
        self.log: str | None = None  # of the request that it serves
        self.is_cancelled = False

    def events(self, request: Request, timeout_s: float) -> Iterator[Event]:
        deadline = time.monotonic() + timeout_s
        self.line.sendall(request.encode())
        while True:
            self.line.settimeout(min(max(deadline - time.monotonic(), 1e-3), 1e8))
            if not (text := self._reader.readline()).endswith(b"\n"):
                raise ConnectionError
            yield decode_event(text)

    def signal(self, number: int) -> None:
        if pid := self.stage_pid:
            with contextlib.suppress(OSError):
                os.killpg(pid, number)

    def stop(self) -> None:
        self.signal(signal.SIGKILL)
        with contextlib.suppress(OSError):
            self.line.shutdown(socket.SHUT_RDWR)
        if not self.stage_pid:
            self._process.kill()  # it has no stage to reap
        self._process.wait()


class ForkServers:
    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = guard or Guard()
        self._idle: list[_ForkServer] = []
        self._busy: set[_ForkServer] = set()
        self._timed: _ForkServer | None = None
        self._closed = False
        self._state = threading.Condition()

    def run(
        self,
        launch: Launch,
        request: Request,
        timeout_s: float,
        listen: Listener,
        bring: Callable[[str], None] = lambda name: None,
    ) -> Reply:
        """Raises StageFailed if the stage fails, and DeviceNeeded if openpilot needs this machine."""
        with self._guard.watching((request.scratch, request.cache), self.close, lambda text: listen(Note(text))):
            return self._run(launch, request, timeout_s, listen, bring)

    def _run(
        self, launch: Launch, request: Request, timeout_s: float, listen: Listener, bring: Callable[[str], None]
    ) -> Reply:
        server, answer, provisional, error, status = self._take(launch), None, None, None, None
        server.log = request.log
        try:
            for event in server.events(request, timeout_s):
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
        except TimeoutError:
            error = StageFailure(f"it was still running after {timeout_s:g} s: raise `timeout_s` if it needs longer")
        except (OSError, ValueError):
            error = error or StageFailure("its server process died")
        finally:
            self._give_back(server, reusable=status == 0 and not server.is_cancelled)
        if status != 0:
            raise Cancelled if self._closed or server.is_cancelled else StageFailed(error or _death(status or 1))
        return Reply(answer, provisional)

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
            servers = [*self._idle, *self._busy]
            self._state.notify_all()
        for server in servers:
            server.stop()
        self._guard.close()

    def _take(self, launch: Launch) -> _ForkServer:
        with self._state:
            self._state.wait_for(lambda: self._closed or not self._timed)
            if self._closed:
                raise Cancelled
            if server := next((server for server in self._idle if server.launch == launch), None):
                self._idle.remove(server)
            self._busy.add(server := server or _ForkServer(launch))
            return server

    def _give_back(self, server: _ForkServer, reusable: bool) -> None:
        if not reusable:
            server.stop()
        with self._state:
            server.stage_pid = None
            self._busy.discard(server)
            self._idle += [server] if reusable else []
            self._resume_after(server)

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
        # One that is opening or closing a GPU stops only when the driver has finished.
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
    """Only Linux tells."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[:1] in ([b"R"], [b"D"], [b"S"])
    return False


def _death(status: int) -> StageFailure:
    if status == -signal.SIGKILL:
        return StageFailure(
            "it was killed, most likely for lack of memory: free some, or run fewer steps at once with -n"
        )
    if status > 0:
        return StageFailure(f"it ended with status {status}")
    name = signal.Signals(-status).name
    return StageFailure(f"it crashed with {name}", crash=name)
