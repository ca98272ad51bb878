"""Fingerprints of our own code, remembered between runs so that nothing is parsed until a file changes."""

from collections.abc import Iterable
from dataclasses import astuple

from modelkiln_runtime.format.toolchain import fingerprint
from pipeline.digests import Digests
from pipeline.plan.step import Step
from stages.protocol.code import PACKAGES, STARTUP, Code, module_name, reachable_code, source_files


def modules_of(step: Step) -> list[str]:
    """The modules that its process imports by name. All else that it runs follows from their imports."""
    return [*STARTUP, f"stages.{step.params.stage}", *step.params.plugins]


class OwnCode:
    """It sees our files as they are at the moment when it is made."""

    def __init__(self, digests: Digests, packages: Iterable[str] = PACKAGES) -> None:
        self._digests, self._files = digests, source_files(packages, digests.file)
        self._version = fingerprint(self._files)

    def of(self, modules: Iterable[str], cross: bool) -> Code:
        """What can run, starting from these modules."""
        names = sorted(modules)
        found = self._digests.fact(
            f"code {names} {cross}", self._version, lambda: astuple(reachable_code(self._files, names, cross))
        )
        return Code(*found)

    def whole(self) -> str:
        return self.of(map(module_name, self._files), cross=True).fingerprint
