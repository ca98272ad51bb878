"""Runs stage requests on this machine, each in a child process of a worker (see stages/process/fork_server.py)."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from modelkiln_runtime.errors import KilnError
from pipeline.target.environment import Launch

Listener = Callable[[dict[str, Any]], None]  # gets a stage's "progress", "note" and "want" events


class Cancelled(Exception):
    """The build is stopping. The step neither passed nor failed."""


class _Worker:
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

    def events(self, message: dict[str, Any], timeout_s: float) -> Iterator[dict[str, Any]]:
        deadline = time.monotonic() + timeout_s
        self.line.sendall(json.dumps(message).encode() + b"\n")
        while True:
            self.line.settimeout(min(max(deadline - time.monotonic(), 1e-3), 1e8))
            if not (text := self._reader.readline()).endswith(b"\n"):
                raise ConnectionError
            yield json.loads(text)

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


class Workers:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._timed: _Worker | None = None
        self._closed = False
        self._state = threading.Condition()

    def run(self, launch: Launch, request: dict[str, Any], log: str, timeout_s: float, listen: Listener) -> None:
        """Returns once the stage has written its outputs, and raises KilnError with the cause if it has not."""
        worker, error, status = self._take(launch), None, None
        worker.log = log
        try:
            for event in worker.events({"request": request, "log": log}, timeout_s):
                if "exit" in event:
                    status = event["exit"]
                    break
                error = event.get("error", error)
                self._handle(worker, event, listen)
        except TimeoutError:
            error = f"it was still running after {timeout_s:g} s: raise `timeout_s` if it needs longer"
        except (OSError, ValueError):
            error = error or "its worker process died"
        finally:
            self._give_back(worker, reusable=status is not None and not worker.is_cancelled)
        if status != 0:
            raise Cancelled if self._closed or worker.is_cancelled else KilnError(error or _death(status or 1))

    def cancel(self, log: str) -> None:
        """Kills the stage that writes this log, if it is running."""
        with self._state:
            for worker in self._busy:
                if worker.log == log and worker.stage_pid:
                    worker.is_cancelled = True
                    worker.signal(signal.SIGKILL)

    def close(self) -> None:
        with self._state:
            self._closed = True
            workers = [*self._idle, *self._busy]
            self._state.notify_all()
        for worker in workers:
            worker.stop()

    def _take(self, launch: Launch) -> _Worker:
        with self._state:
            self._state.wait_for(lambda: self._closed or not self._timed)
            if self._closed:
                raise Cancelled
            if worker := next((worker for worker in self._idle if worker.launch == launch), None):
                self._idle.remove(worker)
            self._busy.add(worker := worker or _Worker(launch))
            return worker

    def _give_back(self, worker: _Worker, reusable: bool) -> None:
        if not reusable:
            worker.stop()
        with self._state:
            worker.stage_pid = None
            self._busy.discard(worker)
            self._idle += [worker] if reusable else []
            self._resume_after(worker)

    def _handle(self, worker: _Worker, event: dict[str, Any], listen: Listener) -> None:
        if "progress" in event or "note" in event or "want" in event:
            listen(event)
            if "want" in event:  # the stage waits for this
                worker.line.sendall(b"\n")
            return
        with self._state:
            if "pid" in event:
                worker.stage_pid = event["pid"]
                self._state.notify_all()
            elif event.get("alone"):
                self._pause_all_but(worker)
                worker.line.sendall(b"\n")
            elif "alone" in event:
                self._resume_after(worker)

    def _pause_all_but(self, worker: _Worker) -> None:
        """Pausing the others takes an instant, where waiting for them to end would idle the cores."""
        self._state.wait_for(lambda: self._closed or (not self._timed and all(each.stage_pid for each in self._busy)))
        self._timed = worker
        for other in self._busy - {worker}:
            other.signal(signal.SIGSTOP)

    def _resume_after(self, worker: _Worker) -> None:
        if self._timed is worker:
            self._timed = None
            for other in self._busy:
                other.signal(signal.SIGCONT)
        self._state.notify_all()


def _death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, most likely for lack of memory: free some, or run fewer steps at once with -n"
    return f"it crashed with {signal.Signals(-status).name}" if status < 0 else f"it ended with status {status}"
