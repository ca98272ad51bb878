"""An ONNX graph as a function of tensors."""

import os
import tempfile
from collections import ChainMap, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tinygrad import Tensor, dtypes

from modelkiln_runtime.format import records
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.run.onnx_reader import onnx
from stages.protocol.compile import ARCHITECTURE, WHOLE, Architecture, NetworkFiles
from stages.toolchain import operators


@dataclass(frozen=True)
class PreparedNetwork:
    """A network, as `prepare` has taken it apart."""

    folder: Path
    parts: Path
    architecture: Architecture
    signature: Signature
    sha256: dict[str, str]  # by name, for each file in `folder`

    @classmethod
    def read(cls, network: NetworkFiles) -> Self:
        architecture = records.read(Architecture, network.parts.path / ARCHITECTURE)
        return cls(
            network.onnx.path, network.parts.path, architecture, network.signature.read(), dict(network.onnx.files)
        )

    def onnx_runner(self, graph: str) -> Any:
        """tinygrad opens a file for writing, so it gets a copy of the graph, beside links to the weights' files."""
        folder = Path(tempfile.mkdtemp())
        for name in os.listdir(self.folder):
            (folder / name).symlink_to((self.folder / name).absolute())
        (copy := folder / f"{folder.name}.onnx").write_bytes(operators.readable((self.parts / graph).read_bytes()))
        return onnx.OnnxRunner(copy)


@contextmanager
def _noting_stores(stores: list[Tensor]) -> Iterator[None]:
    """Meanwhile, `stores` gains each result of `Tensor.contiguous`, by which a product also makes its textures."""
    plain = Tensor.contiguous

    def contiguous(*arguments: Any, **options: Any) -> Any:
        stores.append(stored := plain(*arguments, **options))
        return stored

    Tensor.contiguous = contiguous  # type: ignore[method-assign]
    try:
        yield
    finally:
        Tensor.contiguous = plain  # type: ignore[method-assign]


class Runner:
    def __init__(self, network: PreparedNetwork, device: str, graph: str = WHOLE) -> None:
        self.network, self.device, self.onnx_runner = network, device, network.onnx_runner(graph)
        self.graph = self.onnx_runner  # what is called, which a capability may replace
        self._stores: list[Tensor] = []

    def load_weights(self) -> None:
        """Puts them on the device, so that no schedule holds their file's path and the next model can reuse it."""
        tensors = (value for table in self._tables() for value in table.values() if isinstance(value, Tensor))
        if weights := [tensor for tensor in tensors if tensor.numel() > 1]:
            Tensor.realize(*weights)

    def _tables(self) -> list[dict[str, Any]]:
        """An OnnxRunner keeps its weights and its nodes' results in one of these, which has no public name."""
        return [table for table in vars(self.onnx_runner).values() if isinstance(table, dict)]

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Runs the graph. Its inputs may be on any device, and in any shape of the right size."""
        feed = {
            name: inputs[name].to(self.device).reshape(spec.shape).cast(getattr(dtypes, spec.dtype))
            for name, spec in self.network.architecture.inputs.items()
        }
        if self.graph is self.onnx_runner and self.network.architecture.section_ends:
            outputs = self._in_sections(feed)
        else:
            outputs = self._forgetting(feed) if self.device.startswith("CPU") else self.graph(feed)
        return {
            name: self._in_memory(outputs[name].cast(getattr(dtypes, spec.dtype)).contiguous())
            for name, spec in self.network.signature.outputs.items()
        }

    def _in_sections(self, feed: dict[str, Tensor]) -> Any:
        """Calls the graph, and has tinygrad schedule each section as it ends. A JIT joins those schedules."""
        ends, values = deque(self.network.architecture.section_ends), ChainMap(*self._tables())
        newest, self._stores = list[Tensor](), []

        def between_nodes() -> None:
            if ends and ends[0].after in values:
                end = ends.popleft()
                self._forget(end.spent)
                if due := [*newest, *(values[name] for name in end.stored)]:
                    Tensor.realize(*due)
            if not self.device.startswith("CPU"):  # a whole graph's results hold these, and its memory plan is to stay
                self._stores += newest
            newest.clear()

        with operators.preceded_by(between_nodes), _noting_stores(newest):
            outputs = self._forgetting(feed)
        between_nodes()
        return outputs

    def _forgetting(self, feed: dict[str, Tensor]) -> Any:
        """Calls the graph, and then drops the nodes' results, which an OnnxRunner keeps in one of its tables.

        A JIT reuses the memory only of tensors that nobody holds, and reused memory stays in a processor's caches.
        """
        earlier = set(feed).union(*self._tables())
        outputs = self.graph(feed)
        self._forget(set().union(*self._tables()) - earlier)
        return outputs

    def _forget(self, names: Collection[str]) -> None:
        for table in self._tables():
            for name in names:
                if isinstance(table.get(name), Tensor):
                    del table[name]

    def _in_memory(self, output: Tensor) -> Tensor:
        """Gives a constant output a buffer.

        tinygrad keeps such a constant on no device, and a JIT returns only buffers.
        """
        return output.clone(self.device) if output.device is None else output
