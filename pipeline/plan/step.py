"""A step: a stage, its input files, its parameters and how much of the toolchain it uses."""

import enum
from dataclasses import dataclass, field
from typing import Any

FETCH_STAGE = "fetch.stage"  # the one stage whose inputs are the user's own files


class Uses(enum.Enum):
    NOTHING = enum.auto()
    LIBRARIES = enum.auto()  # numpy, onnx and onnxruntime
    TINYGRAD = enum.auto()  # the target's Python and tinygrad, but no device
    DEVICE = enum.auto()  # all of the toolchain
    DESCRIPTION = enum.auto()  # it writes the toolchain down, and runs none of it


@dataclass(frozen=True, slots=True)
class Step:
    name: str  # the task: "<stage>:<model>" or "<stage>:<model>:<subject>"
    stage: str  # the module of `stages` that runs it
    inputs: dict[str, str]  # role -> path; a step waits for those that make its inputs
    outputs: dict[str, str]
    params: dict[str, Any] = field(default_factory=dict)  # as JSON gives them back: no tuples
    uses: Uses = Uses.NOTHING
    after: tuple[str, ...] = ()  # steps that must pass first, though it reads nothing of theirs
    cached: bool = True  # False where making the outputs is no dearer than restoring them
    memory: float = 0  # its peak, as a multiple of its inputs' size
    plugin: str | None = None  # a module that the stage imports by name, and that its key must cover too
    refusal: str | None = None  # why it cannot run, where that is known already
    on_request: bool = False  # it runs only when its kind is spelt out, and then always

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def model(self) -> str:
        return self.name.split(":")[1]
