"""What the pipeline cannot learn of a toolchain without running a target's Python, or opening its device."""

from dataclasses import dataclass

from stages.protocol.params import Query


@dataclass(frozen=True)
class Probed:
    tinygrad: str  # the package's folder
    libraries: dict[str, str]  # versions, Python's too
    files: tuple[str, ...] = ()  # those that an upgrade of these libraries, or of the compiler, would replace
    arch: str = ""  # this and the rest are of the device, if one was asked about
    compiler: str = ""
    needs: str = ""  # what the device of a cross-build must have


@dataclass(frozen=True)
class Probe(Query[Probed]):
    stage = "tools.probe"

    libraries: tuple[str, ...] = ()
    device: str | None = None
    cross: bool = False
