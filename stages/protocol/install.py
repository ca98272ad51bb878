"""What `modelkiln install` has a process on the target's device do. Each `folder` is a path on that machine."""

from dataclasses import dataclass

from stages.protocol.params import File, Query


@dataclass(frozen=True)
class Install(Query[tuple[str, ...]]):
    """Verifies an export and swaps it in. Like `Undo`, it returns lines for the user."""

    stage = "tools.install.run"

    folder: str
    model: str
    manifest: str  # the name of the export's manifest among the files
    files: dict[str, tuple[File, ...]]  # by its name in the folder, the pieces that each file is joined from


@dataclass(frozen=True)
class FindInstall(Query[int]):
    """Returns the number of the install to undo. It is asked first, so that a repeated `Undo` undoes no second one."""

    stage = "tools.install.run"

    folder: str
    model: str | None


@dataclass(frozen=True)
class Undo(Query[tuple[str, ...]]):
    stage = "tools.install.run"

    folder: str
    number: int
