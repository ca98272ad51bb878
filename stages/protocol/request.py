"""What a stage is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln_runtime.format import records
from modelkiln_runtime.format.toolchain import Toolchain


@dataclass(frozen=True)
class Request:
    """A stage's outputs depend on its inputs' content, its params and its toolchain, and on nothing else.

    Inputs and outputs are named by role, and each is a file or a folder. No output exists when the stage starts.
    """

    stage: str
    inputs: dict[str, Path]
    digests: dict[str, str]  # sha256 by role; each file of a folder is listed as "<role>/<path>"
    outputs: dict[str, Path]
    params: dict[str, Any]
    toolchain: dict[str, Any]
    scratch: Path  # emptied afterwards
    cache: Path  # the local cache, shared with other builds

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Request":
        paths = {side: {role: Path(path) for role, path in fields[side].items()} for side in ("inputs", "outputs")}
        return cls(**{**fields, **paths, "scratch": Path(fields["scratch"]), "cache": Path(fields["cache"])})

    @property
    def tools(self) -> Toolchain:
        """The whole toolchain, which only a step that uses the device is given."""
        return records.decode(Toolchain, self.toolchain)

    def inputs_named(self, kind: str) -> dict[str, Path]:
        """The inputs whose role is "<kind>:<name>", by name."""
        return {role.partition(":")[2]: path for role, path in self.inputs.items() if role.startswith(f"{kind}:")}
