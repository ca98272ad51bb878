"""Keeps the tuning entries of other models' kernels out of a step's key.

A step is given all of its target's entries, and says afterwards which kernels it has. That list does not depend on the
entries, so once it is known, from a receipt or from the cache, the key holds only the entries of those kernels.
"""

import json
from pathlib import Path

from msgspec.structs import replace

from pipeline.state.receipts import Key


def is_tuned(fields: Key) -> bool:
    return "tuning" in fields.params


def untuned(fields: Key) -> Key:
    return replace(fields, params={name: value for name, value in fields.params.items() if name != "tuning"})


def listing(fields: Key) -> Key:
    """Under their key, the cache keeps the step's list of kernels."""
    return replace(untuned(fields), stage=f"kernels of {fields.stage}")


def narrowed(fields: Key, listing: str) -> Key:
    entries, plain = fields.params["tuning"], untuned(fields)
    used = {key: entries[key] for key in json.loads(Path(listing).read_bytes()) if key in entries}
    return replace(plain, params=plain.params | {"tuning": used}) if used else plain
