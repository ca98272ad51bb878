"""In a Python that finds this file, no model gets its long drive, and frames are timed only briefly.

The tests build too many architectures for that.
"""

import contextlib
import dataclasses
import sys
import uuid
from importlib.machinery import PathFinder


def _no_frames(whole):
    return lambda *_, **__: 0


def _briefly(measure):
    """Each time gets a processor's name of its own. So `diff` and `publish` go by counts, and never by the clock."""

    def brief(frame, seconds, least, *_):
        times = measure(frame, min(seconds, 0.02), least)
        return dataclasses.replace(times, host=f"{times.host} {uuid.uuid4().hex[:8]}")

    return brief


# A module's name lacks its package, since a fork may give the runtime any name.
_CHANGES = {
    "check.drive": ("drive_long", _no_frames),
    "validate.drive": ("long", _no_frames),
    "check.neighbour": ("running", lambda whole: lambda *_: contextlib.nullcontext()),
    "check.device_check": ("_OUTLAST_S", lambda _: 0),
    "check.timing": ("measure", _briefly),
}


class _Shortening:
    """Changes those modules as they are imported, which `verify` does only late."""

    @staticmethod
    def find_spec(name, path, target=None):
        function, change = _CHANGES.get(name.partition(".")[2], (None, None))
        if not function or not (spec := PathFinder.find_spec(name, path)):
            return None

        def load(module, whole=spec.loader.exec_module):
            whole(module)
            if hasattr(module, function):  # an earlier release, which a benchmark runs, has none
                setattr(module, function, change(getattr(module, function)))

        spec.loader.exec_module = load
        return spec


sys.meta_path.insert(0, _Shortening)
