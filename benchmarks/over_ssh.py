"""What building over SSH sends, and adds to each step. The device is this machine, behind a real OpenSSH server."""

import itertools
import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import cast
from unittest.mock import patch

from benchmarks.bench import Bench, NothingToMeasure
from benchmarks.sshd import HOST, SSHD, Server
from pipeline.display.timeline import Span, Timeline, read_timeline
from pipeline.execute.outcome import State
from pipeline.matrix.processes import Run
from pipeline.plan.paths import Paths

_ACCOUNT = re.compile(
    r"^ssh: sent (\d+) bytes, received (\d+), and took ([\d.]+) s beside the stage's ([\d.]+) s", re.M
)
_WIFI_BYTES_PER_S = 10e6


def ssh(bench: Bench) -> None:
    if not os.path.exists(SSHD):
        raise NothingToMeasure("install OpenSSH's server")
    server = Server(bench.folder / "server", {"HOME": bench.folder, "PATH": os.environ["PATH"]})
    device = {"host": HOST, "python": sys.executable, "folder": str(bench.folder / "device")}
    source = {"synthetic": "split", "size": "small" if bench.quick else "full"}
    builds = {"The first model": ["first"], "The relinked model": ["relinked"]}
    builds |= {} if bench.quick else {"Four more in one build": ["a", "b", "c", "d"]}  # they share one connection
    models = {name: {"onnx": {**source, "seed": seed}} for seed, name in enumerate(itertools.chain(*builds.values()))}
    cameras: dict[str, object] = {"cameras": []} if bench.quick else {}
    folder = bench.project("car", targets={bench.target: {"ssh": device}}, models=models, **cameras)
    with patch.dict(os.environ, server.env):
        contact_s = bench.kiln(folder, "doctor", f"target={bench.target}").seconds
        code_bytes = sum(path.stat().st_size for path in (bench.folder / "device/files").iterdir())
        print(f"The first contact sends {code_bytes / 1e6:.1f} MB of code, and `doctor` takes {contact_s:.1f} s.")
        for title, names in builds.items():
            bench.say(title.lower())
            whole = bench.kiln(folder, *(f"release:{name}" for name in names))
            print()
            _report(bench, title, Paths(folder, bench.target), whole)


def _time_outside(spans: list[Span], start: float, end: float) -> float:
    """How much of that interval none of the spans covers. They are in the order of their starts."""
    outside = 0.0
    for span in spans:
        outside += max(0, min(span.start, end) - start)
        start = max(start, span.end)
    return outside + max(0, end - start)


def _report(bench: Bench, title: str, paths: Paths, whole: Run) -> None:
    steps: dict[str, list[list[float]]] = defaultdict(list)
    on_the_device, here = [], []
    for span in sorted(cast(Timeline, read_timeline(paths)).spans, key=lambda span: span.start):
        log = Path(paths.log(span.task))
        if account := _ACCOUNT.search(log.read_text(encoding="utf-8") if span.state is State.BUILT else ""):
            *_, overhead_s, stage_s = figures = list(map(float, account.groups()))
            on_the_device.append((span.start, span.start + overhead_s + stage_s, overhead_s))
            for row in (log.stem.replace(".", ":"), "All"):
                steps[row].append(figures)
        else:
            here.append(span)
    exposed_s = sum(min(overhead_s, _time_outside(here, start, end)) for start, end, overhead_s in on_the_device)
    sums = {row: [sum(column) for column in zip(*steps[row], strict=True)] for row in sorted(steps, key="All".__eq__)}
    bench.table(
        [title, "Sent", "Received", "The stage", "Overhead"],
        [
            [row, f"{sent / 1e6:.2f} MB", f"{received / 1e6:.2f} MB", f"{stage_s:.2f} s", f"{overhead_s:.2f} s"]
            for row, (sent, received, overhead_s, stage_s) in sums.items()
        ],
    )
    sent, received, overhead_s, _ = sums["All"]
    print(
        f"The overhead is {overhead_s / whole.seconds:.1%} of the build's {whole.seconds:.1f} s, "
        f"which used {whole.cpu_seconds:.1f} s of CPU time here. "
        f"At most {exposed_s / whole.seconds:.1%} passed while no step ran here. "
        f"At {_WIFI_BYTES_PER_S / 1e6:.0f} MB/s, those bytes would take {(sent + received) / _WIFI_BYTES_PER_S:.0f} s."
    )
