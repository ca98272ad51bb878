"""Keeps the tuning entries of other models' kernels out of a step's key.

A step is given all of its target's entries, and says afterwards which kernels it has. That list does not depend on the
entries, so once it is known, from a receipt or from the cache, the key holds only the entries of those kernels.
"""

import json
from pathlib import Path

from msgspec.structs import replace

from pipeline.state.receipts import Fields


def is_tuned(fields: Fields) -> bool:
    return "tuning" in fields.params


def untuned(fields: Fields) -> Fields:
    return replace(fields, params={name: value for name, value in fields.params.items() if name != "tuning"})


def listing(fields: Fields) -> Fields:
    """Under their key, the cache keeps the step's list of kernels."""
    return replace(untuned(fields), stage=f"kernels of {fields.stage}")


def narrowed(fields: Fields, listing: str) -> Fields:
    entries, plain = fields.params["tuning"], untuned(fields)
    used = {key: entries[key] for key in json.loads(Path(listing).read_bytes()) if key in entries}
    return replace(plain, params=plain.params | {"tuning": used}) if used else plain
