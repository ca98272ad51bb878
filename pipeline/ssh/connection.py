"""Starts the agent on a device through the system's ssh, so that the user's own config, keys and known hosts apply."""

import base64
import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import tempfile
import zlib
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.registry.schema import Ssh
from pipeline.ssh import bootstrap, wire
from pipeline.ssh.wire import LinkDropped, Wire
from stages.protocol.code import PACKAGES, ROOT, module_name, reachable_statements, source_files

VARIABLE = "MODELKILN_SSH"
# None of these weakens a check. The last two override what a config may set for interactive logins.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "RemoteCommand=none", "ClearAllForwardings=yes")
# The device's shell reads only this. Which Python to start is the first line of its input.
_COMMAND = """exec sh -c 'read -r python && exec "$python" -B -c "import sys; exec(sys.stdin.buffer.readline())"'"""
_NOT_RUNNABLE = (126, 127)  # a shell exits with these if it cannot start a program
_STOP_TIMEOUT_S = 5  # how long the agent gets to end its job


class DeviceError(KilnError):
    """The device can take no job, whichever step asks."""


class DeviceUnreachable(DeviceError):
    """The device does not answer, so it is worth trying again."""


class Connection:
    def __init__(self, ssh: Ssh) -> None:
        self._ssh, self._is_logging_in = ssh, True
        self._socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  # ssh's ControlMaster would hold a pipe open
        # As git does with GIT_SSH_COMMAND, a shell reads the user's own variable, and none of the arguments.
        program = ["sh", "-c", f'{command} "$@"', "ssh"] if (command := os.environ.get(VARIABLE)) else ["ssh"]
        options = [word for option in _OPTIONS for word in ("-o", option)]
        try:
            with theirs:  # With no terminal, a jump host's ssh cannot prompt either, and Ctrl-C reaches only us.
                self._process = subprocess.Popen(
                    [*program, "-T", *options, "--", ssh.host, _COMMAND],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
                    start_new_session=True,
                )
        except OSError as error:
            raise DeviceError(f"cannot run ssh ({error.strerror}): install OpenSSH, or set {VARIABLE}") from None
        self.wire = Wire(self._socket, self._socket, lambda: self._shut(socket.SHUT_RDWR))

    def open(self) -> wire.Hello:
        try:
            self._start_agent()
            self.wire.start()
            self.wire.send(wire.Open(self._ssh.host, self._ssh.folder, int(self._ssh.max_gib * 2**30)))
            return self.wire.expect(wire.Hello)[0]
        except (LinkDropped, OSError):
            self.close()
            raise self._failure() from None

    def close(self) -> None:
        """Any thread may call it. The agent takes the end of its input as the order to stop."""
        self._shut(socket.SHUT_WR)
        try:
            self._process.wait(0 if self._is_logging_in else _STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._shut(socket.SHUT_RDWR)

    def last_error(self) -> str:
        """Returns the last line that ssh, or a program that it started, wrote to standard error."""
        return next(reversed(self._error_output().strip().splitlines()), "it gave no reason").strip().rstrip(".")

    def _error_output(self) -> str:
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def _shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def _start_agent(self) -> None:
        self._socket.settimeout(wire.SILENCE_S)
        try:
            self._socket.sendall(start := b"%s\n%s" % (self._ssh.python.encode(), _agent()))
            self.wire.bytes_sent += len(start)
            received = b""
            while not received.endswith(wire.GREETING):
                if not (byte := self._socket.recv(1)):
                    raise ConnectionError
                received = received[-len(wire.GREETING) :] + byte
        finally:
            self._is_logging_in = False
        self._socket.settimeout(None)

    def _failure(self) -> DeviceError:
        host, python, said, status = self._ssh.host, self._ssh.python, self._error_output(), self._process.returncode
        if status == bootstrap.TOO_OLD:
            return DeviceError(f"{python} on {host} is older than 3.11: give the target's `ssh` a newer `python`")
        if status in _NOT_RUNNABLE and python in said:
            return DeviceError(f"{host} has no Python at {python}: give the target's `ssh` its `python`")
        if "Host key verification failed" in said:
            state = "has changed" if "HAS CHANGED" in said else "is not known"
            return DeviceError(f"the host key of {host} {state}: run `ssh {host}` yourself, and check it")
        if "Permission denied (" in said or "Too many authentication failures" in said:
            return DeviceError(
                f"{host} refused your key: `ssh {host}` must work with no prompt, so add it there or to ssh-agent"
            )
        return DeviceUnreachable(f"cannot reach {host} ({self.last_error()}): check that it is on, and on this network")


@functools.cache
def _agent() -> bytes:
    """Returns two lines: the bootstrap, and the modules that the agent imports. Our other code travels as files."""
    files = source_files((*PACKAGES, "pipeline"))
    imported = reachable_statements(files, ["pipeline.ssh.agent"], cross=False)
    modules = {
        module_name(file): (file, Path(ROOT, file).read_text(encoding="utf-8"))
        for file in files
        if module_name(file) in imported
    }
    # The first entry of sys.path is the login folder, whose files could hide a module.
    first = f"del sys.path[0]; exec({Path(bootstrap.__file__).read_text(encoding='utf-8')!a})"
    return b"%s\n%s\n" % (first.encode(), base64.b64encode(zlib.compress(json.dumps(modules).encode())))
