"""Reads an sptg file as sunnypilot's loader does, and holds what it finds against the JITs that were written.

Our own reader is the writer's counterpart, so the two could agree on another layout. This shares nothing with the
reader, and with the writer only the way to tinygrad's calls and buffers.
"""

import json
import operator
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, BinaryIO

from tinygrad import dtypes
from tinygrad.device import Buffer

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import memory
from stages.accelerate.sptg_writer import Json, Views, binary_of, parameters_of, plain_calls, results_of, unshaped


def check(file: BinaryIO, jits: Mapping[Any, Any]) -> None:
    """The JITs go by their keys in the file, and must not have run since they were loaded."""
    try:
        wrong = next((what for what, is_right in _findings(file, jits) if not is_right), None)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        wrong = f"the index ({error!r})"
    if wrong:
        raise KilnError(f"sunnypilot would misread {wrong} in our sptg container. Please report it")


def _findings(file: BinaryIO, jits: Mapping[Any, Any]) -> Iterator[tuple[str, bool]]:
    yield "the first bytes", file.read(8) == b"SPTGPLN1"
    length = int.from_bytes(file.read(8), "little")
    yield "the index's length", length < 2**31
    parts, blob = json.loads(file.read(length))["parts"], (16 + length + 255) // 256 * 256
    by_key = {tuple(each["key"]) if isinstance(each["key"], list) else each["key"]: each for each in parts}
    for key, jit in jits.items():
        yield from _Part(file, blob + by_key[key]["blob"][0], by_key[key]["header"], jit).findings()


def _dtype(text: str) -> Any:
    """The fork evaluates the text, with only `dtypes` in scope."""
    return operator.attrgetter(text)(SimpleNamespace(dtypes=dtypes))


class _Part:
    def __init__(self, file: BinaryIO, start: int, header: Json, jit: Any) -> None:
        self._file, self._start, self._header, self._jit, self._views = file, start, header, jit, Views(jit)
        self._buffers: dict[int, Buffer] = {}  # the JIT's, by their numbers in the file

    def _bytes(self, span: list[int]) -> bytes:
        self._file.seek(self._start + span[0])
        return self._file.read(span[1] - span[0])

    def findings(self) -> Iterator[tuple[str, bool]]:
        header = self._header
        yield "the inputs' names", header["input_names"] == list(self._jit.captured.expected_names)
        for written, call in zip(header["calls"], plain_calls(self._jit), strict=True):
            is_kernel = call.src[0].op.name == "PROGRAM"
            yield "a call's kind", (written["kind"] == "program") == is_kernel
            yield from self._kernel(written, call.src[0]) if is_kernel else ()
            for argument, node in zip(written["args"], call.src[1:], strict=True):
                yield "a call's argument", self._stands_for(argument, node)
        for result, tensor in zip(header["returns"]["tensors"], results_of(self._jit), strict=True):
            yield "a result", self._stands_for(result, unshaped(tensor)) and tuple(result["shape"]) == tensor.shape
        for number, buffer in self._buffers.items():
            entry = header["buffers"][number]
            yield "a buffer", (entry["device"], entry["nbytes"]) == (buffer.device, buffer.nbytes)
            yield "a weight", not buffer.is_allocated() or self._bytes(entry["init"]) == bytes(memory.read(buffer))

    def _kernel(self, written: Json, program: Any) -> Iterator[tuple[str, bool]]:
        elf, info = binary_of(program), program.arg
        yield "a kernel", (written["name"], self._bytes(written["lib"])) == (elf.name, bytes(elf.lib))
        items = map(operator.mul, written["global_size"], written["local_size"])  # the former counts groups
        right = map(operator.mul, info.global_size, info.local_size)
        yield "a kernel's work size", list(items) == [round(each) for each in right]
        # The fork merges buffers that start out equal, unless `outs` says that a kernel writes them.
        for key in ("globals", "outs", "ins"):
            yield f"a kernel's `{key}`", written[key] == list(getattr(info, key))
        rows = zip(written["signature"], parameters_of(program), elf.signature, strict=True)
        for (_, place, dtype, shape), parameter, own in rows:
            found = written["globals"][place], _dtype(dtype), tuple(shape)
            yield "a kernel's signature", found == (parameter.arg.slot, own[2], tuple(own[3]))

    def _stands_for(self, argument: Json, node: Any) -> bool:
        """An input's size counts values, and a view's place and size count bytes."""
        if "input" in argument:
            own = {each["slot"]: each for each in self._header["inputs"]}[argument["input"]]
            found = own["slot"], _dtype(own["dtype"]), own["numel"], own["device"]
            return bool(found == (node.arg.slot, node.dtype, node.max_numel(), node.device))
        view, _ = self._views.of(node)
        place = argument["offset"], argument["nbytes"], _dtype(argument["dtype"])
        is_same_buffer = self._buffers.setdefault(argument["buffer"], view.base) is view.base
        return is_same_buffer and place == (view.offset, view.nbytes, node.dtype)
