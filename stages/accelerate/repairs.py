"""The changes to tinygrad that mend its kernels, and so apply whether or not a target is optimised."""

import os

from stages.accelerate import ir3, store, textures


def look() -> None:
    """Each repair leaves a tinygrad alone if that lacks the faulty code. Validation judges the kernels either way."""


def install() -> None:
    store.shaping_repairs.append(__name__)
    if "IR3" in os.environ.get("DEV", ""):
        ir3.clear_addresses()
    if os.environ.get("IMAGE", "0") != "0":
        textures.match_types()
        textures.shorten_searches()
