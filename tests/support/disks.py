"""Disks that fill up, or cannot be written to."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(folder, options):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
