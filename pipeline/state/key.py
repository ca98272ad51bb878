"""A step's key: all that its outputs depend on."""

import hashlib
import json
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace


class Key(msgspec.Struct, frozen=True):
    """There is no absolute path in it, nor a model's name unless the outputs hold it.

    A step is given all of its target's tuning entries, and says afterwards which kernels it has. That list does not
    depend on the entries. Once it is known, from a receipt or from the cache, the key is narrowed to those kernels.
    """

    stage: str
    code: str
    inputs: dict[str, str]
    params: dict[str, Any]
    toolchain: dict[str, Any]
    tuning: dict[str, str] = {}
    example: str = ""  # as in `Params`

    @property
    def digest(self) -> str:
        inputs = {name: each for name, each in self.inputs.items() if name.partition(".")[0] != self.example}
        return hashlib.sha256(msgspec.json.encode(replace(self, inputs=inputs), order="sorted")).hexdigest()

    def untuned(self) -> Self:
        return replace(self, tuning={})

    def of_kernel_list(self) -> Self:
        """The key under which the cache keeps the step's list of kernels."""
        return replace(self.untuned(), stage=f"kernels of {self.stage}")

    def narrowed(self, kernel_list: str) -> Self:
        kernels = json.loads(Path(kernel_list).read_bytes())
        return replace(self, tuning={kernel: self.tuning[kernel] for kernel in kernels if kernel in self.tuning})
