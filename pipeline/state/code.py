"""Fingerprints of our own code, remembered between runs so that nothing is parsed until a file changes."""

import contextlib
import os
import sys
from collections.abc import Iterable
from dataclasses import astuple
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.toolchain import fingerprint
from pipeline.digests import Digests
from pipeline.plan.step import Step
from stages.protocol.code import PACKAGES, ROOT, STARTUP, Code, module_name, reachable_code, source_files


def modules_of(step: Step) -> list[str]:
    """The modules that its process imports by name. All else that it runs follows from their imports."""
    return [*STARTUP, f"stages.{step.params.stage}", *step.params.plugins]


def refuse_old_bytecode(root: str, files: Iterable[str]) -> None:
    """The pipeline itself runs from Python's bytecode, which outlasts an edit of equal size and time."""
    outdated = []
    for path in (f"{root}/{file}" for file in files):
        with contextlib.suppress(OSError, SyntaxError, EOFError, ValueError):  # Python would not use it either
            if os.stat(bytecode := cache_from_source(path)).st_ctime_ns <= os.stat(path).st_ctime_ns:
                loader = SourceFileLoader("", path)
                if loader.get_code("") != loader.source_to_code(loader.get_data(path), path):
                    outdated.append(bytecode)
                    os.unlink(bytecode)
    if outdated:
        raise KilnError(f"{outdated[0]} was older than its source: run this again, and delete it if it is still there")


class OwnCode:
    """It sees our files as they are at the moment when it is made."""

    def __init__(self, digests: Digests, packages: Iterable[str] = PACKAGES) -> None:
        self._digests, self._files = digests, source_files(packages, digests.file)
        self._version = fingerprint(self._files)
        loaded = (file for file in self._files if module_name(file) in sys.modules)
        digests.fact(f"bytecode {packages}", self._version, lambda: refuse_old_bytecode(ROOT, loaded))

    def of(self, modules: Iterable[str], cross: bool) -> Code:
        """What can run, starting from these modules."""
        names = sorted(modules)
        found = self._digests.fact(
            f"code {names} {cross}", self._version, lambda: astuple(reachable_code(self._files, names, cross))
        )
        return Code(*found)

    def whole(self) -> str:
        return self.of(map(module_name, self._files), cross=True).fingerprint
