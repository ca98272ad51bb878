"""The way in to what saves time or makes bytes repeatable, none of which can be imported under an untested tinygrad."""

import contextlib
import os
from pathlib import Path
from typing import Any

from modelkiln_runtime.format import containers
from stages.backend.tested import is_tested
from stages.protocol.request import Request

if is_tested() and "CPU" in os.environ.get("DEV", ""):
    with contextlib.suppress(Exception):  # opening the device meets the error again, and reports it
        import tinygrad.runtime.ops_cpu  # noqa: F401  # a worker so imports it once for all of its stages


def install(request: Request) -> None:
    """Before any device opens."""
    if is_tested():
        from stages.backend import quick_start

        quick_start.keep_patterns(request)
        if "CPU" in os.environ.get("DEV", ""):
            quick_start.keep_device_programs(request)
        if "IR3" in os.environ.get("DEV", ""):
            from stages.backend import ir3

            ir3.clear_addresses()


def dump(value: Any, path: Path, container: str) -> None:
    with path.open("wb") as file:
        if is_tested():
            from stages.backend import canonical

            canonical.dump(value, file, container)
        else:
            containers.dump(value, file, container)
