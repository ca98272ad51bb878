"""The query for those facts of a toolchain that only the target's own Python, or its device, can tell."""

from dataclasses import dataclass

from modelkiln_runtime.errors import KilnError
from stages.protocol.params import Query


class EmulatorFailed(KilnError):
    """The emulator does not fit this tinygrad. That says nothing against the tinygrad or the model."""


@dataclass(frozen=True)
class ToolchainFacts:
    tinygrad: str  # the folder of the package
    libraries: dict[str, str]  # the version of each library, and of Python
    files: tuple[str, ...] = ()  # the files that an upgrade of a library or of the compiler would replace
    arch: str = ""  # this field and the later ones are empty unless the query named a device
    compiler: str = ""
    needs: str = ""  # what the device of a cross-build must have
    problem: str = ""  # why the emulator, or the device that stands in, cannot be used


@dataclass(frozen=True)
class DescribeToolchain(Query[ToolchainFacts]):
    stage = "tools.describe"

    libraries: tuple[str, ...] = ()
    device: str | None = None
    cross: bool = False
    stands_in: bool = False  # the device is to run the kernels of an absent one, textures included
