"""The query for those facts of a toolchain that only the target's own Python, or its device, can tell."""

from dataclasses import dataclass

from stages.protocol.params import Query


@dataclass(frozen=True)
class ToolchainFacts:
    tinygrad: str  # the folder of the package
    libraries: dict[str, str]  # the version of each library, and of Python
    files: tuple[str, ...] = ()  # the files that an upgrade of a library or of the compiler would replace
    arch: str = ""  # this field and the later ones are empty unless the query named a device
    compiler: str = ""
    needs: str = ""  # what the device of a cross-build must have


@dataclass(frozen=True)
class DescribeToolchain(Query[ToolchainFacts]):
    stage = "tools.describe"

    libraries: tuple[str, ...] = ()
    device: str | None = None
    cross: bool = False
