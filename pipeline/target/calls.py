"""Runs a module of stages/tools, which is no step of a build, and returns what it found."""

import json
import tempfile
from pathlib import Path
from typing import Any

from pipeline.target.environment import Launch
from pipeline.target.fork_servers import ForkServers

_TIMEOUT_S = 3600


def call(servers: ForkServers, launch: Launch, name: str, timeout_s: float = _TIMEOUT_S, **fields: Any) -> Any:
    """`fields` are those of the request."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        found = Path(folder, "found.json")
        request = {
            "stage": f"tools.{name}",
            "inputs": {},
            "digests": {},
            "outputs": {"found": str(found)},
            "params": {},
        }
        request |= {"toolchain": {}, "scratch": folder, "cache": folder, **fields}
        servers.run(launch, request, f"{folder}/log", timeout_s, lambda event: None)
        return json.loads(found.read_bytes())
