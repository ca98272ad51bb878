"""Keeps the buffers of separate pickles apart.

tinygrad knows a buffer by a number that counts from 0 in every process. Two pickles that hold equal numbers silently
share those buffers once they are loaded into one process. So each file gets numbers of its own, from a hash.
A canonical pickle replaces them with numbers that differ each time that it is loaded.
"""

from itertools import count

from tinygrad.uop.ops import UOp


def number_buffers_from(digest: str) -> None:
    """Applies to the buffers that this process makes from now on.

    The counter has no public name, so it is recognised by its type. The probe refuses a tinygrad where this fails.
    """
    for name, value in list(vars(UOp).items()):
        if isinstance(value, count):
            setattr(UOp, name, count(1 << 60 | int(digest[:15], 16)))
