"""Bridges how tinygrad's versions read their settings. It runs before tinygrad is imported."""

import importlib.util
import os
from pathlib import Path

from modelkiln_runtime.toolchain import device_of


def adapt_environment() -> None:
    """Before 0.13, `DEV` is a device's name alone. The architecture then reaches clang through its shim."""
    package = importlib.util.find_spec("tinygrad")
    if "DEV" not in os.environ or not package or not package.origin:
        return
    helpers = Path(package.origin).with_name("helpers.py")
    if helpers.exists() and b"class Target" not in helpers.read_bytes():
        os.environ["DEV"] = device_of(os.environ["DEV"])
