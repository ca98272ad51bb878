"""A file's `output_slices`: a pickle from a stranger, so nothing but `slice` may be named in it."""

import base64
import io
import pickle
import pickletools
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Bounds

_MAX_BYTES = 1 << 16


class _SliceUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("builtins", "__builtin__") and name == "slice":
            return slice
        raise KilnError(f"output_slices names {module}.{name}, which could run code: do not trust this file")


def decode(text: str) -> dict[str, Bounds]:
    try:
        if len(text) > _MAX_BYTES:
            raise ValueError(f"it is longer than {_MAX_BYTES} bytes")
        data = base64.b64decode(text)
        for opcode, argument, _ in pickletools.genops(data):  # the unpickler allocates what a length or an index claims
            if opcode.name.endswith("PUT") and not 0 <= int(argument or 0) <= len(data):
                raise ValueError("it claims more objects than it can hold")
        table = _SliceUnpickler(io.BytesIO(data)).load()
    except KilnError:
        raise
    except Exception as error:  # a damaged pickle fails in any way
        raise KilnError(f"output_slices cannot be read ({error}): export the file again") from None
    if not isinstance(table, dict) or not all(map(_is_plain_slice, table.items())):
        raise KilnError("output_slices is not a table from names to plain slices: export the file again")
    return {name: (part.start, part.stop) for name, part in table.items()}


def _is_plain_slice(entry: tuple[Any, Any]) -> bool:
    name, part = entry
    if not isinstance(name, str) or not isinstance(part, slice) or part.step not in (None, 1):
        return False
    return all(bound is None or type(bound) is int for bound in (part.start, part.stop))
