"""Serves stage requests from the socket on standard input, each in a child process.

The server only imports, and then forks: a stage starts with its libraries loaded, and with no device or tensor.
A child process that stays warm gets the next request too, if that is of the same kind. Any other request ends it first.
When the socket closes, as it does when the pipeline dies, the running stage is killed with all that it started.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import select
import signal
import socket
import sys

from stages.process import sources, stage_process
from stages.process.channel import channel
from stages.process.tinygrad_settings import adapt_environment
from stages.protocol.messages import END_WARM, Exited, Request, StaysWarm

_FORK_IS_SAFE = sys.platform == "linux"  # macOS's frameworks do not survive a fork once numpy has loaded them
_PARTING_S = 10  # how long a warm process may take to hand its devices back


def serve() -> None:
    pipeline = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    channel.connect(pipeline)
    gc.set_threshold(100_000)  # imports and graphs are many small objects, and next to none of them are garbage
    sources.watch()
    adapt_environment()
    warm: _StageProcess | None = None
    with contextlib.suppress(ConnectionError):
        for text in pipeline.makefile("rb"):
            request = None if text == END_WARM else Request.decode(text)
            if warm and not (request and request.kind == warm.kind):
                warm.end()
                warm = None
            if not request:
                channel.send(Exited(0))
                continue
            process = warm or _StageProcess(request)
            last_event = process.run(request, pipeline)
            warm = process if isinstance(last_event, StaysWarm) else None
            channel.send(last_event)
    if warm:
        warm.end()


def _import_for(request: Request) -> None:
    """After an error here, the stage's own process meets it again, and reports it. A crash shows in the log."""
    with contextlib.suppress(Exception), open(request.log, "ab") as log:
        faulthandler.enable(log)
        importlib.import_module(f"stages.{request.stage}")
        if table := sys.modules.get("stages.capabilities"):
            table.preload(frozenset(request.without))
    faulthandler.disable()


class _StageProcess:
    """The server's handle on a child process, and on the process group that holds all that the child starts."""

    def __init__(self, first: Request) -> None:
        if _FORK_IS_SAFE:
            _import_for(first)
        gc.freeze()  # or a collection in the stage would copy every page that holds an object
        self.kind = first.kind
        self._socket, childs_end = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            status = 1
            try:
                self._socket.close()
                status = stage_process.serve(childs_end)
            finally:
                os._exit(status)
        childs_end.close()
        with contextlib.suppress(OSError):  # the child does the same; whichever is first wins
            os.setpgid(self._pid, self._pid)

    def run(self, request: Request, pipeline: socket.socket) -> Exited | StaysWarm:
        watch = select.poll()
        watch.register(self._socket, select.POLLIN)
        watch.register(pipeline, select.POLLHUP)
        with contextlib.suppress(ConnectionError):  # a warm process may have been killed while it waited
            self._socket.sendall(request.encode())
            if pipeline.fileno() not in dict(watch.poll()) and (size := self._socket.recv(64)):
                return StaysWarm(int(size))
        return Exited(self._kill())

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(_PARTING_S)
            self._socket.recv(1)  # it returns when the process has exited
        self._kill()

    def _kill(self) -> int:
        """Returns the exit status."""
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
        self._socket.close()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
