"""The process in which a stage runs. It ends with its request, unless the stage asks to stay warm."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import resource
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from stages.process import errors, sources
from stages.process.channel import channel
from stages.protocol.messages import Raised, Request, Returned, Started, unpack

_PR_SET_PDEATHSIG = 1


def serve(server: socket.socket) -> int:
    """Runs the requests that the fork server passes on, and returns the exit status.

    After a request that leaves it warm, it tells the server how many bytes of memory it holds.
    """
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        for text in server.makefile("rb"):
            if not _succeeds(Request.decode(text)):
                return 1
            if not channel.is_staying_warm:
                break
            _write_output_to(os.devnull)  # the pipeline is about to remove the request's folders
            os.chdir("/")
            server.sendall(b"%d\n" % _shrunk_size())
        return 0
    finally:
        atexit._run_exitfuncs()  # tinygrad hands its devices back in these, and `os._exit` skips them
        sys.stdout.flush()
        sys.stderr.flush()


def _succeeds(request: Request) -> bool:
    channel.begin_request()
    channel.send(Started(os.getpid()))
    try:
        _write_output_to(request.log)
        faulthandler.enable()
        os.chdir(request.scratch)
        os.environ["TMPDIR"], tempfile.tempdir = request.scratch, None  # tempfile remembers its first folder
        stage = importlib.import_module(f"stages.{request.stage}")
        channel.send(Returned(stage.run(unpack(request.packed), request.context)))
        if edited := sources.edited():
            raise KilnError(f"{edited} was changed while it was in use: run the step again")
        return True
    except Exception as error:
        channel.send(Raised(errors.describe(error)))
        traceback.print_exc()
        return False


def _write_output_to(path: str) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    with open(path, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


def _shrunk_size() -> int:
    """Frees what the last request left behind, and returns the bytes that are still resident."""
    gc.collect()
    gc.freeze()  # what is left is tinygrad's caches, which every later collection would search in vain
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS tells only the peak, in bytes
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
