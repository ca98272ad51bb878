"""Runs the real command in a folder of its own."""

import atexit
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
SHORT_PROBE, NO_LONG_DRIVE = ROOT / "tests/support/short_probe", ROOT / "tests/support/no_long_drive"
LONG_DRIVE = ROOT / "tests/support/long_drive"
TINY = {"onnx": {"synthetic": "network"}}  # the cheapest model to build

# Under `&` or nohup these are ignored, and every build would inherit that. A handler is not inherited.
for _number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(_number) is signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)


def copy_code(source, destination, *ignored):
    """Copies a package that other tests may be importing. Python writes bytecode under a name that soon vanishes."""
    return shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.pyc.*", *ignored))


def edit_manifest(release, change):
    manifest = json.loads((release / "manifest.json").read_text())
    change(manifest)
    (release / "manifest.json").write_text(json.dumps(manifest))


@dataclass
class Result:
    status: int
    output: str

    def _with(self, *states):
        return set(re.findall(rf"^(?:{'|'.join(states)}) +(\S+:\S+)", self.output, re.MULTILINE))

    @property
    def built(self):
        return self._with("built")

    @property
    def restored(self):
        return self._with("restored")

    @property
    def ran(self):
        """The steps that were stale. With a shared cache, which of them are restored depends on other tests."""
        return self._with("built", "restored")

    @property
    def failed(self):
        return self._with("failed")


class Kiln:
    def __init__(self, folder, cache):
        self.folder, self.cache = Path(folder), Path(cache)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.command = [sys.executable, "-P", "-m", "pipeline"]
        self.code = ROOT
        self.env = {}
        # Each core costs a server's imports, and other tests keep the cores busy. Several models still get all cores.
        self.uses_all_cores = False
        self.probes_in_full = False
        self.drives_long = False  # and probes in full

    def registry(self, models, **settings):
        """Writes models.yaml. There are no cameras unless the test asks for some."""
        self.uses_all_cores |= len(models or ()) > 1
        document = {"version": 1, "cameras": [], **settings, "models": models}
        return self.write("models.yaml", yaml.safe_dump(document, sort_keys=False, allow_unicode=True))

    def probed(self):
        """Gives its cache what a probe of the target `cpu` leaves there, which is most of the cost of a first build."""
        shutil.copytree(Path(_probed_project().name, "cache"), self.cache, dirs_exist_ok=True)
        return self

    def own_code(self, folder, *ignored):
        """Makes it run a copy of modelkiln, which a test may then change."""
        for package in ("modelkiln", "modelkiln_runtime", "pipeline", "stages"):
            copy_code(ROOT / package, folder / package, *ignored)
        self.code = folder
        return self

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return self

    def environment(self, **extra):
        site = str(LONG_DRIVE if self.drives_long else NO_LONG_DRIVE if self.probes_in_full else SHORT_PROBE)
        given = self.env | extra
        paths = [given["PYTHONPATH"]] if "PYTHONPATH" in given else [str(self.code), os.environ.get("PYTHONPATH")]
        own = {name: value for name, value in os.environ.items() if name != "DEV"}
        return (
            own
            | {"MODELKILN_CACHE": str(self.cache), "MODELKILN_DIAGNOSE": "0"}
            | {"MODELKILN_CORES": "" if self.uses_all_cores else "1"}
            | given
            | {"PYTHONPATH": os.pathsep.join(filter(None, [*paths, site]))}
        )

    def start(self, *arguments, **env):
        return subprocess.Popen(
            [*self.command, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment(**env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def attempt(self, *arguments, **env):
        with self.start(*arguments, **env) as process:
            output = process.communicate()[0]
        assert "Traceback" not in output, output
        return Result(process.returncode, output)

    def run(self, *arguments, **env):
        result = self.attempt(*arguments, **env)
        assert result.status == 0, result.output
        return result

    def fail(self, *arguments, **env):
        result = self.attempt(*arguments, **env)
        assert result.status != 0, result.output
        return result

    def python(self, script, *arguments, **env):
        """Runs a script in a new process, as a user of a release would, and returns what it printed."""
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.environment(**env), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def build(self, model, target="cpu"):
        return self.folder / "artifacts" / target / "build" / model

    def release(self, model, target="cpu"):
        return self.folder / "artifacts" / target / "release" / model

    def manifest(self, model, target="cpu"):
        return json.loads((self.release(model, target) / "manifest.json").read_text())

    def released(self, model, target="cpu"):
        """All of a release that equal builds must agree on."""
        folder = self.release(model, target)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        del files["measurements.json"]
        return files

    def log(self, task, target="cpu"):
        return self._of_task("logs", task, target, "log")

    def receipt(self, task, target="cpu"):
        return json.loads(self._of_task("receipts", task, target, "json").read_text())

    def _of_task(self, kind, task, target, suffix):
        stage, model, *subject = task.split(":")
        return self.folder / "artifacts" / target / kind / model / ".".join([stage, *subject, suffix])


@functools.cache
def _probed_project():
    folder = tempfile.TemporaryDirectory(prefix="probed-")
    atexit.register(folder.cleanup)
    Kiln(folder.name, Path(folder.name, "cache")).registry({"m": TINY}).run("probe")
    return folder
