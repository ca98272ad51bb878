"""In a Python that finds this file, the long drive fills a segment however slow a busy machine makes its frames."""

import os

with open(os.path.join(os.path.dirname(os.path.realpath(__file__)), "../no_long_drive/sitecustomize.py")) as _file:
    exec(_file.read(), _shortening := {})
_changes = _shortening["_CHANGES"]
_changes["check.drive"] = "_QUICK_S", lambda _: float("inf")
del _changes["validate.drive"], _changes["check.neighbour"]
