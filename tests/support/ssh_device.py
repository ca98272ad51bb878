"""A device for tests: a real OpenSSH server, and a Python that has only NumPy and a clang.

ssh starts the server itself, at the far end of a pipe, unless the test has it listen on loopback.
"""

import contextlib
import importlib.metadata
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from benchmarks.sshd import HOST, SSHD, Server
from modelkiln_runtime.comma.state import ROOT_VARIABLE
from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.run import host
from tests.support.fake_comma import FakeComma
from tests.support.kiln import SHORT_PROBE
from tests.support.processes import wait_until

needs_sshd = pytest.mark.skipif(not os.path.exists(SSHD), reason="needs OpenSSH's server")


def bare_python(folder, *kept):
    """This Python, with none of its packages but these."""
    venv.create(folder, symlinks=True)
    (packages,) = Path(folder).glob("lib/*/site-packages")
    for installed in map(importlib.metadata.distribution, kept):
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(installed.locate_file(name))
    # It must come first on the path, since Debian's Python has a sitecustomize of its own.
    (packages / "first.pth").write_text(f"import sys; sys.path.insert(0, {str(SHORT_PROBE)!r})")
    return str(Path(folder, "bin/python"))


def shortening_on_its_device(kiln):
    """For a command that takes its own Python as a device's. No PYTHONPATH gets there to shorten the long runs."""
    kiln.command[0] = bare_python(folder := kiln.folder.with_name("whole-python"))
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "whole.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return kiln


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Device(Server):
    """`ssh` is what the registry says of it."""

    def __init__(self, root, python, folder=None, has_sshd=True):
        self.folder, self.home = folder or root / "data/modelkiln", root / "home"
        for name in ("home", "bin", "tmp"):
            (root / name).mkdir(parents=True)
        self.ssh = {"host": HOST, "python": python, "folder": str(self.folder)}
        self.variables = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "CUDA_PATH") if name in os.environ}
        self.variables |= {"HOME": self.home, "TMPDIR": root / "tmp", ROOT_VARIABLE: root}
        self.variables["PATH"] = f"{root}/bin:/usr/bin:/bin"
        self.root = root
        if has_sshd:
            super().__init__(root, self.variables)
        else:
            self.without_sshd()
        self.install_clang()
        self.drive(False)

    def install_clang(self, version=None):
        """It waits for as long as the file `hold` is there, which lets a test catch a compile in the middle."""
        hold, clang = self.root / "hold", self.root / "bin/clang"
        self.write(
            "bin/clang",
            "#!/bin/sh",
            f'[ "$1" = --version ] && echo {version} && exit' if version else "",
            f'while [ "$1" != --version ] && [ -e {hold} ]; do echo $$ >{hold}.by; sleep 0.1; done',
            f'exec {shlex.join(host.find_clang())} "$@"',
        )
        clang.chmod(0o755)

    @contextlib.contextmanager
    def holding(self):
        """Gives a function that returns once a compile is being held."""
        (self.root / "hold.by").unlink(missing_ok=True)
        (self.root / "hold").touch()
        try:
            yield lambda: wait_until((self.root / "hold.by").exists, 90)
        finally:
            (self.root / "hold").unlink()

    def registry(self, kiln, models, target={}, **settings):  # noqa: B006
        """Makes the target `car`, on this device, that project's default."""
        kiln.env |= self.env
        car = {"extends": "cpu", "ssh": self.ssh, **target}
        return kiln.registry(models, target="car", targets={"car": car, **settings.pop("targets", {})}, **settings)

    def unplug(self):
        self.route("HostName 127.0.0.1", f"Port {free_port()}")

    def drop_link_after(self, sent_bytes=0, received_bytes=0):
        """Cuts the link, once, when so much has gone to the device or come from it."""
        relay = [sys.executable, Path(__file__).with_name("failing_link.py"), self.root / "link"]
        self.route(f"ProxyCommand {shlex.join(map(str, [*relay, sent_bytes, received_bytes, *self.command]))} -i")

    def traffic(self):
        """For each connection since `drop_link_after`, the bytes that went to the device and came from it."""
        return [tuple(map(int, path.read_text().split())) for path in sorted(self.root.glob("link.*"))]

    @contextlib.contextmanager
    def listening(self):
        port, log = free_port(), self.root / "sshd.log"
        with subprocess.Popen([*self.command, "-D", "-p", str(port)]) as server:
            try:
                wait_until(lambda: f"port {port}" in log.read_text())
                self.route("HostName 127.0.0.1", f"Port {port}")
                yield
            finally:
                server.terminate()

    def without_sshd(self):
        """A plain pipe to a shell, which gets the command as sshd would give it."""
        script = 'for last; do :; done; exec sh -c "$last"'
        command = ["env", *(f"{name}={value}" for name, value in self.variables.items()), "sh", "-c", script, "ssh"]
        self.env = {"MODELKILN_SSH": shlex.join(command)}
        return self

    def drive(self, is_on):
        FakeComma(self.root).drive(is_on)

    @property
    def connections(self):
        return (self.root / "sshd.log").read_text().count("Accepted publickey")

    def processes(self):
        """The ids of all that a connection has started: each has this device's HOME, or one in its folder."""
        found, homes = [], [os.fsencode(f"\0HOME={home}\0") for home in (self.home, self.folder / "home")]
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if any(home in b"\0" + (process / "environ").read_bytes() for home in homes):
                    found.append(int(process.name))
        return found

    def files(self):
        """Tells each file that it holds from a later copy of the same."""
        return {(path.name, path.stat().st_mtime_ns) for path in (self.folder / "files").iterdir()}

    def package_files(self):
        """The hashes of our code's files, and of tinygrad's."""
        return {file_sha256(path) for path in self.folder.glob("packages/**/*.py")}

    def size(self):
        return sum(
            {path.stat().st_ino: path.stat().st_size for path in self.folder.rglob("*") if path.is_file()}.values()
        )


def assert_same_release(kiln, model, here="cpu", there="car"):
    """Equal in every byte, but for the manifest's account of the two machines."""
    files, manifests = [], []
    for target in (here, there):
        folder, manifest = kiln.release(model, target), kiln.manifest(model, target)
        paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json")
        files.append({path.relative_to(folder): path.read_bytes() for path in paths})
        tools = {key: value for key, value in manifest["toolchain"].items() if key not in ("compiler", "libraries")}
        manifests.append(manifest | {"toolchain": tools, "target": None, "wiring_sha256": None})
    assert manifests[0] == manifests[1]
    assert files[0] and files[0] == files[1]
