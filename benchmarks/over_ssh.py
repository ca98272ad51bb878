"""What building over SSH sends, and adds to a local build. The device is this machine, behind OpenSSH's server."""

import os
import re
import shlex
import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast
from unittest.mock import patch

from benchmarks.bench import Bench, NothingToMeasure
from benchmarks.sshd import HOST, SSHD, Server
from modelkiln_runtime.errors import KilnError
from pipeline.display.timeline import Timeline, read_timeline
from pipeline.execute.outcome import State
from pipeline.matrix.processes import Run
from pipeline.plan.paths import Paths
from pipeline.ssh.folder import CACHE

_ACCOUNT = re.compile(
    r"^ssh: sent (\d+) bytes, received (\d+), and took ([\d.]+) s beside the stage's ([\d.]+) s", re.M
)
_WIFI_BYTES_PER_S = 10e6
_ENDING_S = 60


def ssh(bench: Bench) -> None:
    if not os.path.exists(SSHD):
        raise NothingToMeasure("install OpenSSH's server")
    server = _TimedServer(bench.folder / "server", {"HOME": bench.folder, "PATH": os.environ["PATH"]})
    device = {"host": HOST, "python": sys.executable, "folder": str(bench.folder / "device")}
    source = {"synthetic": "split", "size": "small" if bench.quick else "full"}
    cases = {"A relinked model": [["a"]] if bench.quick else [["a"], ["b"], ["c"]]}  # the models of each build
    cases |= {} if bench.quick else {"Four in one build": [["d", "e", "f", "g"]]}
    names = ["first", *(name for builds in cases.values() for build in builds for name in build)]
    registry: dict[str, object] = {"cameras": []} if bench.quick else {}
    registry["models"] = {name: {"onnx": {**source, "seed": seed}} for seed, name in enumerate(names)}
    car, here = (
        bench.project("car", targets={bench.target: {"ssh": device}}, **registry),
        bench.project("here", **registry),
    )

    def over_ssh(*arguments: str) -> Run:
        with patch.dict(os.environ, server.env):
            run = bench.kiln(car, *arguments)
        return replace(run, cpu_seconds=run.cpu_seconds + server.cpu_seconds())

    contact_s = over_ssh("doctor", f"target={bench.target}").seconds
    code_bytes = sum(path.stat().st_size for path in (bench.folder / "device/files").iterdir())
    print(f"The first contact sends {code_bytes / 1e6:.1f} MB of code, and `doctor` takes {contact_s:.1f} s.")
    bench.say("the first model")
    _report(bench, "The first model", Paths(car, bench.target), over_ssh("release:first"))
    for cache in ("cache", f"device/{CACHE}"):  # the local builds start with all that both machines have learnt
        shutil.copytree(bench.folder / cache, bench.folder / "local cache", dirs_exist_ok=True)
    local = partial(replace(bench, quick=False).kiln, here, cache="local cache")  # a quick one would take the user's
    local("release:first")
    for title, builds in cases.items():
        bench.say(title.lower())
        pairs = []
        for build in builds:
            tasks = [f"release:{name}" for name in build]
            pairs.append((over_ssh(*tasks), local(*tasks)))
            if differing := _built(Paths(car, bench.target)).keys() ^ _built(Paths(here, bench.target)).keys():
                raise KilnError(f"only one of the two builds ran {min(differing)}, so they cannot be compared")
        _report(bench, title, Paths(car, bench.target), pairs[-1][0])
        _compare("wall time", [(there.seconds, alone.seconds) for there, alone in pairs])
        _compare("CPU time, at both ends", [(there.cpu_seconds, alone.cpu_seconds) for there, alone in pairs])


class _TimedServer(Server):
    """ssh does not wait for its server, so the device's CPU time is missing from that of a command."""

    def __init__(self, root: Path, variables: Mapping[str, object]) -> None:
        super().__init__(root, variables)
        self._times = root / "times"
        script = f"trap : HUP; {shlex.join(self.command)} -i; times >{shlex.quote(str(self._times))}"
        self.route(f"ProxyCommand sh -c {shlex.quote(script)}")

    def cpu_seconds(self) -> float:
        """Call it once after each connection."""
        deadline = time.monotonic() + _ENDING_S
        while not (self._times.exists() and (text := self._times.read_text())):
            if time.monotonic() > deadline:
                raise KilnError("OpenSSH's server did not end with its connection")
            time.sleep(0.01)
        self._times.unlink()
        return sum(60 * int(minutes) + float(seconds) for minutes, seconds in re.findall(r"(\d+)m([\d.]+)s", text))


def _compare(what: str, pairs: list[tuple[float, float]]) -> None:
    extra = statistics.median(there / alone - 1 for there, alone in pairs)
    each = "; ".join(f"{there:.1f} against {alone:.1f} s" for there, alone in pairs)
    print(f"Against the same build done locally, SSH adds {extra:+.1%} in {what} ({each}).")


def _built(paths: Paths) -> dict[str, Path]:
    """The log of each step that the last build ran."""
    spans = cast(Timeline, read_timeline(paths)).spans
    return {span.task: Path(paths.log(span.task)) for span in spans if span.state is State.BUILT}


def _report(bench: Bench, title: str, paths: Paths, whole: Run) -> None:
    steps: dict[str, list[list[float]]] = defaultdict(list)
    for log in _built(paths).values():
        if account := _ACCOUNT.search(log.read_text(encoding="utf-8")):
            for row in (log.stem.replace(".", ":"), "All"):
                steps[row].append(list(map(float, account.groups())))
    sums = {row: [sum(column) for column in zip(*steps[row], strict=True)] for row in sorted(steps, key="All".__eq__)}
    print()
    bench.table(
        [title, "Sent", "Received", "The stage", "Beside it"],
        [
            [row, f"{sent / 1e6:.2f} MB", f"{received / 1e6:.2f} MB", f"{stage_s:.2f} s", f"{beside_s:.2f} s"]
            for row, (sent, received, beside_s, stage_s) in sums.items()
        ],
    )
    sent, received, beside_s, _ = sums["All"]
    print(
        f"Steps spent {beside_s / whole.seconds:.1%} of the build's {whole.seconds:.1f} s beside their stages. "
        f"At {_WIFI_BYTES_PER_S / 1e6:.0f} MB/s, those bytes would take {(sent + received) / _WIFI_BYTES_PER_S:.0f} s."
    )
