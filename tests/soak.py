"""Kills builds at seeded random points in every stage, and checks what is left.

python -m tests.soak --rounds 200 --jobs 16
"""

import argparse
import collections
import random
import shutil
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelkiln_runtime.format.release import Release
from tests.support.kiln import Kiln, Result
from tests.support.processes import wait_until, working_in

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


def registry(seed):
    return {"m": {"onnx": {"synthetic": "network", "seed": seed}}}


class Soak:
    """Each round starts from a released model, changes its weights, and kills the build of the change."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.old = Kiln(self.folder / "old", self.folder / "old-cache").probed().registry(registry(1))
        self.old.run()
        clean = self.changed("clean")
        lines = [line.split() for line in clean.run().output.splitlines() if line.startswith("built ")]
        self.seconds = {task: float(seconds) for _, task, seconds, _ in lines}
        self.before, self.after = self.old.released("m"), clean.released("m")
        assert self.before != self.after

    def changed(self, name):
        shutil.copytree(self.old.folder, self.folder / name, ignore=shutil.ignore_patterns("logs"))
        shutil.copytree(self.old.cache, self.folder / f"{name}-cache")
        kiln = Kiln(self.folder / name, self.folder / f"{name}-cache").registry(registry(2))
        kiln.uses_all_cores = True
        return kiln

    def round(self, number, task=None):
        """Returns the stage and the signal, or None if the build ended first."""
        chance, kiln = random.Random(number), self.changed(f"round-{number}")
        task, blow = task or chance.choice(sorted(self.seconds)), SIGNALS[number % len(SIGNALS)]
        stage, log = task.partition(":")[0], kiln.log(task)
        notes = {"NOTES.md": b"a user's own"} if number % 2 else {}
        for name, content in notes.items():
            (kiln.release("m") / name).write_bytes(content)
        with kiln.start() as build:
            wait_until(lambda: log.exists() or build.poll() is not None)
            time.sleep(chance.uniform(0, min(self.seconds[task], 1) + 0.01))
            build.send_signal(blow)
            killed = Result(0, build.communicate()[0])
        assert "Traceback" not in killed.output, killed.output
        wait_until(lambda: not working_in(kiln.folder), seconds=20)
        with Release(kiln.release("m")) as release:
            assert [problem for name in release.manifest.files for problem in release.problems(name)] == []
        assert kiln.released("m") in (self.before | notes, self.after | notes)
        assert not kiln.run().ran & killed.ran, "a finished step was repeated"
        assert kiln.released("m") == self.after | notes
        assert not list((kiln.folder / "artifacts/cpu/.scratch").glob("*"))
        shutil.rmtree(kiln.folder)
        shutil.rmtree(kiln.cache)
        return (stage, blow.name) if build.returncode else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        blows = collections.Counter(pool.map(Soak(scratch).round, range(options.rounds)))
    print(f"{options.rounds} rounds passed; in {blows.pop(None, 0)} the build ended before the signal")
    for (stage, name), count in sorted(blows.items()):
        print(f"{stage:<10}{name:<9}{count}")
