"""An OpenSSH server of one's own, with new keys, for the benchmark and the tests. It opens no port.

ssh starts it at the far end of a pipe, and reads neither the user's config nor their known hosts.
"""

import getpass
import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

SSHD = "/usr/sbin/sshd"
HOST = "car.invalid"  # no name server answers for it, were the config ever ignored


def new_key(path: Path) -> str:
    """Returns its public half."""
    path.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


class Server:
    def __init__(self, root: Path, variables: Mapping[str, object]) -> None:
        """Each login gets `variables`."""
        self.root = root
        self.env = {"MODELKILN_SSH": shlex.join(["ssh", "-F", f"{root}/ssh_config"])}  # for modelkiln
        self.command = [SSHD, "-f", f"{root}/sshd_config", "-E", f"{root}/sshd.log"]
        root.mkdir(parents=True, exist_ok=True)
        self.write("known_hosts", f"{HOST} {new_key(root / 'host_key')}")
        self.write("authorized_keys", new_key(root / "user_key"))
        self.write("sshd.log")
        self.write(
            "sshd_config",
            f"HostKey {root}/host_key",
            f"AuthorizedKeysFile {root}/authorized_keys",
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
            *("ListenAddress 127.0.0.1", "PidFile none", "StrictModes no", "UsePAM yes", "PermitUserRC no"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no"),
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # the empty folder in which it drops root's rights
        self.route(f"ProxyCommand {shlex.join(self.command)} -i")

    def route(self, *lines: str) -> None:
        """Says how ssh gets there."""
        self.write(
            "ssh_config",
            *lines,
            f"User {getpass.getuser()}",
            f"IdentityFile {self.root}/user_key",
            f"UserKnownHostsFile {self.root}/known_hosts",
            f"HostKeyAlias {HOST}",
            *("GlobalKnownHostsFile none", "IdentitiesOnly yes", "IdentityAgent none"),
        )

    def write(self, name: str, *lines: str) -> None:
        (self.root / name).write_text("".join(f"{line}\n" for line in lines))
