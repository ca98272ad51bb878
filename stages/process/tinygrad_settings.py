"""Bridges how tinygrad's versions read their settings. It runs before tinygrad is imported."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path

from modelkiln_runtime.format.devices import Dev


def adapt_environment() -> None:
    """Targets spell `DEV` as 0.14 does. A version is told by its source, since forks vendor commits between them."""
    package = importlib.util.find_spec("tinygrad")
    if "DEV" not in os.environ or not package or not package.origin:
        return
    folder = Path(package.origin).parent
    if b"class Target" not in _source(folder / "helpers.py"):
        os.environ.update(separate_settings(os.environ["DEV"]))
    elif b"class ClangJITRenderer" in _source(folder / "renderer/cstyle.py"):
        dev = Dev.parse(os.environ["DEV"])
        if dev.lists("CPU", "CLANG"):
            os.environ["DEV"] = str(dev.with_specs([replace(dev.of("CPU"), renderer="CLANGJIT")]))


def separate_settings(dev: str) -> dict[str, str]:
    """Before 0.13, `DEV` is a device's name alone, and its interface and renderer have variables of their own.

    A processor's architecture then reaches clang through its shim.
    """
    settings: dict[str, str] = {}
    for spec in Dev.parse(dev).specs:
        settings.setdefault("DEV", spec.name)
        if spec.interface:
            settings[f"{spec.name}_IFACE"] = spec.interface.upper()
        if spec.renderer not in ("", "CLANG", spec.name):
            settings[f"{spec.name}_{spec.renderer}"] = "1"
    return settings


def _source(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""
