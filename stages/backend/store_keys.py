"""The keys of what compiles keep in the store."""

import hashlib
import json
from pathlib import Path

import modelkiln_runtime
import stages
from stages.protocol.request import Request

# All of our code that a stage can run, since stages share what they keep. It is read as that code is imported.
_FOLDERS = [Path(package.__file__ or "").parent for package in (stages, modelkiln_runtime)]
_CODE = hashlib.sha256(
    b"\0".join(file.read_bytes() for folder in _FOLDERS for file in sorted(folder.rglob("[!.]*.py")))
).hexdigest()


def store_key(request: Request, *parts: object) -> str:
    """Covers our code, the request's toolchain, and `parts`, whose `repr` must say all there is to say of them."""
    return hashlib.sha256(repr((_CODE, json.dumps(request.toolchain, sort_keys=True), parts)).encode()).hexdigest()
