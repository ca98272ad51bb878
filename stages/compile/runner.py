"""An ONNX graph as a function of tensors."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tinygrad import Tensor, dtypes
from tinygrad.device import Buffer

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import memory, records
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.run import buffers
from stages.protocol.compile import ARCHITECTURE, SMALL_WEIGHTS, WEIGHTLESS, WHOLE, Architecture, Network
from stages.toolchain import shims
from stages.toolchain.onnx_reader import onnx


@dataclass(frozen=True)
class Model:
    """A network, as `prepare` has taken it apart."""

    folder: Path
    parts: Path
    architecture: Architecture
    signature: Signature
    sha256: dict[str, str]  # of the files in `folder`

    @classmethod
    def read(cls, network: Network) -> Self:
        architecture = records.read(Architecture, network.parts.path / ARCHITECTURE)
        return cls(
            network.onnx.path, network.parts.path, architecture, network.signature.read(), dict(network.onnx.files)
        )

    def contents(self) -> Iterator[bytearray]:
        """One weight at a time."""
        for weight in self.architecture.weights:
            with (self.folder / weight.file if weight.file else self.parts / SMALL_WEIGHTS).open("rb") as file:
                file.seek(weight.offset)
                if file.readinto(content := bytearray(weight.length)) != weight.length:
                    raise KilnError(f"the ONNX file ends within the weight {weight.name}: fetch or export it again")
            yield content


class Runner:
    """If `weightless`, its weights are the buffers in `weights`, which hold nothing until they are loaded or linked."""

    def __init__(self, model: Model, device: str, weightless: bool) -> None:
        self._model, self._device = model, device
        self.weights: list[Buffer] = []
        shims.onnx_operators()
        if not weightless or not model.architecture.digest:
            self._runner = onnx.OnnxRunner(_beside_its_weights(model))
            return
        # Of a copy, since tinygrad opens a file for writing.
        self._runner = onnx.OnnxRunner(shutil.copyfile(model.parts / WEIGHTLESS, Path(tempfile.mkdtemp(), WEIGHTLESS)))
        for weight in model.architecture.weights:
            tensor = self._runner.graph_values[weight.name] = buffers.empty(weight.shape, weight.dtype, device)
            self.weights.append(memory.buffer_of(tensor))
        # It would otherwise read each shape back from the device, which takes milliseconds.
        getattr(self._runner, "_python_const_cache", {}).update(model.architecture.integers)

    def load_weights(self) -> None:
        for weight, content in zip(self.weights, self._model.contents(), strict=True):
            buffers.fill(weight, content)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Takes the inputs that it needs, from any device and in any shape of the right size."""
        feed = {
            name: inputs[name].to(self._device).reshape(spec.shape).cast(getattr(dtypes, spec.dtype))
            for name, spec in self._model.architecture.inputs.items()
        }
        outputs = self._runner(feed)
        if self._device.startswith("CPU"):  # reused memory stays in its caches
            shims.forget_intermediates(self._runner)
        return {
            name: self._in_memory(outputs[name].cast(getattr(dtypes, spec.dtype)).contiguous())
            for name, spec in self._model.signature.outputs.items()
        }

    def _in_memory(self, output: Tensor) -> Tensor:
        """A constant of one value is on no device, and a JIT can return only buffers."""
        return output.clone(self._device) if output.device is None else output


def _beside_its_weights(model: Model) -> Path:
    """In the stage's scratch folder, with links to the files that it refers to."""
    folder = Path(tempfile.mkdtemp())
    for name in os.listdir(model.folder):
        (folder / name).symlink_to((model.folder / name).absolute())
    return shutil.copyfile(model.parts / WHOLE, folder / f"{folder.name}.onnx")
