"""Wraps a function so that it takes its arguments, and gives its results, as a fork's loader expects."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import or_
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln_runtime.format.signature import BUFFERS, OUTPUT_BUFFERS, TENSOR, Block, Convention, Signature
from modelkiln_runtime.run import buffers

# Such a function returns each output, and each state's next value under the state's name. It writes to no state.
Function = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def as_called(signature: Signature, function: Function, device: str) -> Callable[..., Any]:
    convention = signature.convention or Convention()
    ours = {theirs: name for name, theirs in convention.names.items()}

    def call(*by_position: Tensor, **by_keyword: Any) -> Any:
        targets = by_keyword.pop(OUTPUT_BUFFERS, by_keyword)
        arguments = dict(zip(convention.order, by_position, strict=True))
        arguments |= {ours.get(keyword, keyword): tensor for keyword, tensor in by_keyword.items()}
        for keyword, block in convention.blocks.items():
            arguments |= dict(_parts(signature, block, arguments.pop(keyword), device))
        results = finished(function(arguments), arguments)
        for state in [name for name in results if name not in signature.outputs]:
            value = results.pop(state)
            if state in convention.returns:  # it comes back as the next call's argument, so it is written last
                results[state] = buffers.copy(value)
            else:
                successor = convention.successors.get(state)
                (targets[successor] if successor else arguments[state]).assign(value).realize()
        if convention.results == BUFFERS:
            Tensor.realize(*(targets[name].assign(value) for name, value in convention.renamed(results).items()))
            return None
        returned = tuple(results[name] for name in convention.returns or signature.outputs)
        return returned[0] if convention.results == TENSOR else returned

    return call


def finished(results: Mapping[str, Tensor], arguments: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Computes the results into memory that no argument shares, so that all is read before any state is written."""
    Tensor.realize(*results.values())
    shared = {name for name in results for each in arguments.values() if buffers.shares_buffer(results[name], each)}
    return {name: buffers.copy(value) if name in shared else value for name, value in results.items()}


def _parts(signature: Signature, block: Block, tensor: Tensor, device: str) -> Iterator[tuple[str, Tensor]]:
    """Uploads a block of packed arguments once, and yields each argument in it by name."""
    flat, start = tensor.to(device).realize().flatten(), 0
    for name in block.parts:
        spec = signature.arguments[name]
        part = flat[start : (start := start + spec.nbytes // flat.dtype.itemsize)]
        yield name, (part if spec.dtype == block.dtype else _from_bytes(part, spec.dtype)).reshape(spec.shape)


def _from_bytes(data: Tensor, dtype: str) -> Tensor:
    """Reinterprets bytes as `dtype`, by arithmetic.

    A plain bitcast may become a view, and the JITs of summer 2026 prune a kernel that reads an argument through a view.
    """
    width = getattr(dtypes, dtype).itemsize
    columns = data.reshape(-1, width).cast(getattr(dtypes, f"uint{8 * width}"))
    words: Tensor = reduce(or_, (columns[:, place] * 256**place for place in range(width)))
    return words.bitcast(getattr(dtypes, dtype)).contiguous().realize()
