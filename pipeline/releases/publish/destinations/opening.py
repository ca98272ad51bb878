"""Chooses the kind of destination by its address."""

import os
import re

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.destinations.destination import Destination
from pipeline.releases.publish.destinations.fsspec_store import FsspecStore
from stages.protocol.extras import install_hint
from stages.protocol.urls import public


def open_destination(place: str, own_folder: str, memory_file: str | None) -> Destination:
    """`own_folder` is the folder in it for our records. `memory_file` remembers what was read from a local folder."""
    if place.lower().startswith(("http://", "https://")):
        raise KilnError(f"cannot write to {public(place)}: give the folder or bucket that it serves")
    if "://" not in place and (not place or re.match(r"[\w+.@-]+:", place)):
        raise KilnError(f"{public(place)!r} is neither a folder nor a URL such as s3://bucket/prefix")
    if not place.startswith("hf://"):
        url = place if "://" in place else os.path.abspath(os.path.expanduser(place))
        return FsspecStore(url, own_folder, memory_file)
    try:
        from pipeline.releases.publish.destinations.hugging_face import open_hub  # it takes long to import
    except ImportError:
        raise KilnError(f"publishing to Hugging Face needs huggingface_hub: {install_hint('hf')}") from None
    return open_hub(place, own_folder)
