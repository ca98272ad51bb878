"""A second process on the device, as driver monitoring is for a car's driving model. It replays a unit of its own.

Like openpilot's, it is forked after tinygrad's import, keeps to one core, collects no garbage, and sees the clock jump.
"""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tinygrad

from ..errors import KilnError, first_line
from ..format import export_manifest
from ..format.devices import ADRENO
from ..format.release import Release
from ..run import compatibility, samples
from ..run.samples import Array
from ..run.unit import Unit
from ..run.unpacking import units_in

_DEVICES = ("CPU", ADRENO)  # others may refuse a second process, as the eGPU does
_REST = 4  # times as long as a call, since the drive beside it is cut short if its frames are slow
_CLOCK_JUMPS_S = 0, 3600, -3600
_READY = b"ready\n"


@contextlib.contextmanager
def running(release: Release, units: Mapping[str, Unit]) -> Iterator[None]:
    """Meanwhile it runs whichever of the units has the smallest file. Its outputs must not change either."""
    record = release.manifest
    if record.toolchain.device not in _DEVICES:
        yield
        return
    name = min(units, key=lambda each: record.files[record.every_unit()[each].file].size)
    rights = [samples.digest(units[name].run(each)) for each in _inputs(units[name])]
    with _started(record.toolchain.device, os.fspath(release.path), name, *rights) as process:
        assert process.stdout
        said = b""
        try:
            for said in process.stdout:
                if said == _READY:
                    yield
                    if process.poll() is None:
                        return
        finally:
            process.kill()  # its child ends when the pipe to it closes
    cause = said.decode(errors="replace").strip() if said not in (b"", _READY) else "it stopped"
    raise KilnError(f"together: a second process could not run {name} beside it: {cause}")


@contextlib.contextmanager
def _started(device: str, *arguments: str) -> Iterator["subprocess.Popen[bytes]"]:
    """It gets this very runtime and tinygrad, which need not be on Python's path."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        for name, file in {"modelkiln_runtime": Path(__file__).parent, "tinygrad": Path(tinygrad.__file__)}.items():
            Path(folder, name).symlink_to(file.absolute().parent)
        env = os.environ | {"PYTHONPATH": os.pathsep.join([folder, *map(os.path.abspath, sys.path)])}
        env.setdefault("DEV", device)  # tinygrad's search for one can reset a GPU
        command = [sys.executable, "-P", "-Wignore", "-m", "modelkiln_runtime.check.neighbour", *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
            yield process


def _inputs(unit: Unit) -> list[dict[str, Array]]:
    return [samples.sample(unit.signature, index) for index in (0, 2)]


def _replay(release: Release, name: str, rights: Sequence[str]) -> None:
    compatibility.why_absent(release.manifest.toolchain)  # this opens the devices
    for problem in release.problems(file := release.manifest.every_unit()[name].file):
        raise KilnError(problem)
    unit = units_in(release, file)[name]
    clock, jumps = time.time, itertools.cycle(_CLOCK_JUMPS_S)
    time.time = lambda: clock() + next(jumps)  # a car sets its clock once it has a GPS fix
    for call, (each, right) in enumerate(itertools.cycle(zip(_inputs(unit), rights, strict=True))):
        if call == len(rights) * len(_CLOCK_JUMPS_S):
            os.write(sys.stdout.fileno(), _READY)
        start = time.perf_counter()
        if samples.digest(unit.run(each)) != right:
            raise KilnError("the same input gives another output")
        time.sleep(_REST * (time.perf_counter() - start))


def _end_with_the_caller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    if child := os.fork():
        os._exit(os.waitpid(child, 0)[1] != 0)
    gc.disable()
    if sys.platform == "linux":
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    try:
        with export_manifest.opened(Path(sys.argv[1])) as opened:
            _replay(opened, sys.argv[2], sys.argv[3:])
    except Exception as error:  # drivers raise anything
        print(first_line(error))
