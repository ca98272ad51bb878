"""The way in to what saves time or makes bytes repeatable, none of which can be imported under an untested tinygrad."""

import contextlib
import os
from pathlib import Path
from typing import Any

from modelkiln_runtime.format import containers
from modelkiln_runtime.format.devices import Dev
from stages.backend.tested import is_tested
from stages.protocol.messages import Context

_DEV = Dev.parse(os.environ.get("DEV", ""))

if is_tested() and _DEV.lists("CPU"):
    with contextlib.suppress(Exception):  # opening the device meets the error again, and reports it
        import tinygrad.runtime.ops_cpu  # noqa: F401  # a worker so imports it once for all of its stages


def install(context: Context) -> None:
    """Before any device opens."""
    if is_tested():
        from stages.backend import quick_start

        quick_start.keep_patterns(context)
        if _DEV.lists("CPU"):
            quick_start.keep_device_programs(context)
        if _DEV.lists("QCOM", "IR3"):
            from stages.backend import ir3

            ir3.clear_addresses()


def dump(value: Any, path: Path, container: str) -> None:
    with path.open("wb") as file:
        if is_tested():
            from stages.backend import canonical

            canonical.dump(value, file, container)
        else:
            containers.dump(value, file, container)
