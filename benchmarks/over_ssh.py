"""What building over SSH sends, and adds to each step. The device is this machine, behind a real OpenSSH server."""

import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

from benchmarks.bench import Bench, NothingToMeasure
from benchmarks.sshd import HOST, SSHD, Server
from pipeline.matrix.processes import Run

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
    models = {name: {"onnx": {**source, "seed": seed}} for seed, name in enumerate(("first", "relinked"))}
    cameras: dict[str, object] = {"cameras": []} if bench.quick else {}
    folder = bench.project("car", targets={bench.target: {"ssh": device}}, models=models, **cameras)
    with patch.dict(os.environ, server.env):
        contact_s = bench.kiln(folder, "doctor", f"target={bench.target}").seconds
        code_bytes = sum(path.stat().st_size for path in (bench.folder / "device/files").iterdir())
        print(f"The first contact sends {code_bytes / 1e6:.1f} MB of code, and `doctor` takes {contact_s:.1f} s.")
        for name in models:
            bench.say(f"the {name} model")
            whole = bench.kiln(folder, f"release:{name}")
            print()
            _report(bench, name, folder / "artifacts" / bench.target / "logs" / name, whole)


def _report(bench: Bench, name: str, logs: Path, whole: Run) -> None:
    steps: dict[str, list[list[float]]] = defaultdict(list)
    for log in sorted(logs.iterdir()):
        if account := _ACCOUNT.search(log.read_text(encoding="utf-8")):
            for row in (log.stem.replace(".", ":"), "All"):
                steps[row].append(list(map(float, account.groups())))
    sums = {row: [sum(column) for column in zip(*steps[row], strict=True)] for row in sorted(steps, key="All".__eq__)}
    bench.table(
        [f"The {name} model", "Sent", "Received", "The stage", "Overhead"],
        [
            [row, f"{sent / 1e6:.2f} MB", f"{received / 1e6:.2f} MB", f"{stage_s:.2f} s", f"{overhead_s:.2f} s"]
            for row, (sent, received, overhead_s, stage_s) in sums.items()
        ],
    )
    sent, received, overhead_s, _ = sums["All"]
    print(
        f"The overhead is {overhead_s / whole.seconds:.1%} of the build's {whole.seconds:.1f} s, "
        f"which used {whole.cpu_seconds:.1f} s of CPU time. "
        f"At {_WIFI_BYTES_PER_S / 1e6:.0f} MB/s, those bytes would take {(sent + received) / _WIFI_BYTES_PER_S:.0f} s."
    )
