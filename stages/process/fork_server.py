"""Serves stage requests from the socket on standard input, each in a new process.

The server only imports, and then forks: a stage starts with its libraries loaded, and with no device or tensor.
When the socket closes, as it does when the pipeline dies, the running stage is killed with all that it started.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback

from modelkiln_runtime.errors import KilnError, WrongValues, full_disk
from stages.process import sources, tinygrad_errors
from stages.process.channel import channel
from stages.process.tinygrad_settings import adapt_environment
from stages.protocol.failures import StageFailure
from stages.protocol.messages import Exited, Raised, Request, Returned, Started, unpack

_PR_SET_PDEATHSIG = 1
_FORK_IS_SAFE = sys.platform == "linux"  # macOS's frameworks do not survive a fork once numpy has loaded them


def serve() -> None:
    line = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    channel.connect(line)
    gc.set_threshold(100_000)  # imports and graphs are many small objects, and next to none of them are garbage
    sources.watch()
    adapt_environment()
    with contextlib.suppress(ConnectionError):
        for text in line.makefile("rb"):
            request = Request.decode(text)
            if _FORK_IS_SAFE:
                with contextlib.suppress(Exception):  # the stage's own process meets the error again, and reports it
                    importlib.import_module(f"stages.{request.stage}")
                if table := sys.modules.get("stages.capabilities"):
                    table.preload()
            gc.freeze()  # or a collection in the stage would copy every page that holds an object
            channel.send(Exited(_supervise(line, request)))


def _supervise(line: socket.socket, request: Request) -> int:
    ended, alive = os.pipe()
    if (pid := os.fork()) == 0:
        status = 1
        try:
            status = _run(request)
        finally:
            os._exit(status)
    os.close(alive)
    with contextlib.suppress(OSError):  # the child does the same; whichever is first wins
        os.setpgid(pid, pid)
    watch = select.poll()
    watch.register(ended, select.POLLIN)
    watch.register(line, select.POLLHUP)
    watch.poll()
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    os.close(ended)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _run(request: Request) -> int:
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel.send(Started(os.getpid()))
    try:
        log = os.open(request.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for stream in (1, 2):
            os.dup2(log, stream)
        faulthandler.enable()
        os.chdir(request.scratch)
        os.environ["TMPDIR"] = request.scratch
        stage = importlib.import_module(f"stages.{request.stage}")
        channel.send(Returned(stage.run(unpack(request.packed), request.context)))
        if edited := sources.edited():
            raise KilnError(f"{edited} was changed while it was in use: run the step again")
        return 0
    except Exception as error:
        channel.send(Raised(_describe(error)))
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()  # tinygrad hands its devices back in these, and `os._exit` skips them
        sys.stdout.flush()
        sys.stderr.flush()


def _describe(error: Exception) -> StageFailure:
    if isinstance(error, KilnError):
        return StageFailure(str(error), has_wrong_values=isinstance(error, WrongValues))
    if isinstance(error, MemoryError):
        return StageFailure("it ran out of memory: free some, or run fewer steps at once with -n")
    if full := full_disk(error):
        return StageFailure(full)
    if explained := tinygrad_errors.explain(error):
        return explained
    if isinstance(error, ModuleNotFoundError):
        return StageFailure(f"{sys.executable} has no module {error.name}: install it there")
    name = type(error).__name__
    return StageFailure(f"{name}: {next(iter(str(error).splitlines()), '')[:300]}", crash=name)
