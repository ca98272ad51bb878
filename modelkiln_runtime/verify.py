"""Finds everything that is wrong with a release, where loading stops at the first thing.

Only the checks against this machine import tinygrad, so the files can be checked without it.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from . import optional
from .errors import KilnError, ReleaseError
from .format import export_manifest, manifest, parts
from .format.passes import read_passes, write_passes
from .format.release import Release
from .lock import LOCK

FOLDER_HELP = "a release, an export's manifest, or a folder of either"
REQUIRE_HELP = "fail unless the selftests really ran"
ALLOW_HELP = "pass a release whose device is not here, or whose controls could not be checked"
TUNE_HELP = "copy a cross-built release there, with work-group sizes timed on this device, and verify the copy"


@dataclass(frozen=True)
class Verdict:
    problems: tuple[str, ...] = ()
    selftests: int = 0  # how many passed
    not_run: str | None = None  # why no selftest could run, on a machine that lacks the device
    step_ms: dict[str, float] = field(default_factory=dict)  # each unit's time, after a cross-build has passed
    unchecked_controls: tuple[str, ...] = ()
    basics_untried: str | None = None  # why this machine could not repeat the checks of the builder's toolchain
    can_compile: bool = True  # one that only runs releases is not expected to repeat them

    def requiring_device(self) -> "Verdict":
        if self.problems or self.selftests:
            return self
        return replace(self, problems=(f"no selftest ran, since {self.not_run or 'it holds no JIT'}",))

    def judged(self, require_device: bool, allow_unchecked: bool) -> "Verdict":
        """Applies the command line's options. By default, what is unchecked does not pass."""
        verdict = self.requiring_device() if require_device else self
        if verdict.problems or allow_unchecked:
            return verdict
        return replace(self, problems=tuple(f"{each}, or give --allow unchecked" for each in self._gaps()))

    def _gaps(self) -> Iterator[str]:
        if self.not_run:
            yield f"no selftest ran, since {self.not_run}"
        if self.basics_untried and self.can_compile:
            yield f"tinygrad's basics could not be tried ({self.basics_untried}): find out why"
        if controls := ", ".join(self.unchecked_controls):
            yield f"validation could not check {controls}, which steer or brake: mend that"

    def report(self, name: str) -> str:
        note = f"\n  tinygrad's basics could not be tried: {self.basics_untried}" if self.basics_untried else ""
        return self._outcome(name) + note * (not self.can_compile)

    def _outcome(self, name: str) -> str:
        if self.problems:
            return "\n".join([f"failed  {name}", *(f"  {problem}" for problem in self.problems)])
        if gaps := "; and ".join(self._gaps()):
            return f"unchecked {name}: its files and tinygrad are right, but {gaps}"
        if not self.selftests:
            return f"ok      {name}: files only; it holds no JIT"
        if self.step_ms:
            times = (f"  {unit}: {step_ms:.3g} ms" for unit, step_ms in self.step_ms.items())
            return "\n".join([f"ok      {name}: files, tinygrad, device, parity and selftests; it now loads", *times])
        return f"ok      {name}: files, tinygrad, device and {self.selftests} selftest{'s' * (self.selftests != 1)}"


def releases_in(folder: Path) -> list[Path]:
    """The folder itself, unless it is a folder of releases."""
    if folder.is_dir() and not (folder / manifest.NAME).is_file():
        inner = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        if any((path / manifest.NAME).exists() for path in inner):
            return inner
    return [folder]


def verifiable_in(path: Path) -> list[Path]:
    """Finds the releases in a folder, or else the manifests of exports in it and in its subfolders."""
    releases = releases_in(path)
    if releases != [path] or (path / manifest.NAME).exists():
        return releases
    return sorted(filter(export_manifest.is_one, (*path.glob("*"), *path.glob("[!.]*/*")))) or releases


def verify(folder: Path, outlasts: bool = True) -> Verdict:
    """Checks a release, or an export if `folder` is the export's manifest.

    With `outlasts`, it goes on until a car's device has been open for five minutes.
    """
    try:
        with export_manifest.opened(folder) as release:
            damaged = file_problems(release, release.manifest.files)
            if not release.manifest.every_unit():  # an export that is no pickle runs without tinygrad
                verdict = Verdict(tuple(problem for each in damaged.values() for problem in each))
            else:
                with LOCK:
                    verdict = _on_this_machine(release, damaged, outlasts)
            return replace(verdict, unchecked_controls=tuple(manifest.unchecked_controls(release.manifest)))
    except KilnError as error:
        return Verdict((str(error),))
    except OSError as error:
        return Verdict((f"cannot read {error.filename or folder}: {error.strerror}",))


def write_tuned_copy(folder: Path, destination: Path) -> int:
    """Does the work of `--tune`, and returns the number of kernels that were tuned."""
    with optional.required_for("--tune"):
        from .fast import tuned_copy

        return tuned_copy.write(folder, destination)


def file_problems(release: Release, names: Iterable[str]) -> dict[str, list[str]]:
    """The problems of these files, and of any stray file, by name. A sound file is not listed."""
    found = {name: release.problems(name, joins=True) for name in names}
    strays = {} if isinstance(release, export_manifest.ExportFiles) else _strays(release)
    return {name: problems for name, problems in (found | strays).items() if problems}


def _strays(release: Release) -> dict[str, list[str]]:
    """A fork's loader would take a left-over part, or a whole file beside its parts, for the real thing."""
    known = {*release.manifest.on_disk(), manifest.NAME, manifest.MEASUREMENTS}
    strays = {}
    for folder, folders, names in os.walk(release.folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            name = path.relative_to(release.folder).as_posix()
            if name not in known and (whole := parts.shadowed_by(name, known)):
                strays[name] = [f"{path} is left over from another version of {whole}: move it or delete it"]
    return strays


def _on_this_machine(release: Release, damaged: dict[str, list[str]], outlasts: bool) -> Verdict:
    from .run import compatibility

    problems, toolchain = [problem for each in damaged.values() for problem in each], release.manifest.toolchain
    if unfit := list(
        filter(None, (compatibility.tinygrad_problem(toolchain), compatibility.choice_problem(toolchain)))
    ):
        return Verdict((*problems, *unfit))
    try:
        absent = compatibility.why_absent(toolchain)
    except KilnError as error:
        return Verdict((*problems, f"no selftest could run on the kind of machine that it was built for: {error}"))
    if absent:
        waiting = "; a cross-build loads only once `verify` has passed on its device" if toolchain.cross else ""
        return Verdict(tuple(problems), not_run=absent + waiting)
    entries = release.manifest.every_unit()
    references = {manifest.reference_file(name) for name, entry in entries.items() if not entry.signature.is_warp}
    if toolchain.cross and isinstance(release, export_manifest.ExportFiles) and references - {*release.manifest.files}:
        return Verdict(tuple(problems), not_run="it was cross-built, and its expected outputs are not beside it")
    sound = [name for name in entries if damaged.keys().isdisjoint(_files_for(name, entries[name].file))]
    verdict = _run_units(release, sound, outlasts)
    return replace(verdict, problems=(*problems, *verdict.problems))


def _files_for(unit: str, file: str) -> tuple[str, ...]:
    """The files without which a unit cannot pass: its own, its reference outputs and its drive."""
    export, dot, _ = unit.rpartition(".")
    return file, manifest.reference_file(unit), manifest.reference_file(export + dot + manifest.DRIVE)


def _run_units(release: Release, names: list[str], outlasts: bool = True) -> Verdict:
    """All are loaded first, so that one which disturbs another is found."""
    from .check import basics, device_check
    from .loading import load, selftest_problem
    from .run.unit import Unit
    from .run.unpacking import units_in

    entries, problems = release.manifest.every_unit(), []
    units: dict[str, Unit] = {}
    for file in dict.fromkeys(entries[name].file for name in names):
        try:
            units |= {name: unit for name, unit in units_in(release, file, reads_back=True).items() if name in names}
        except ReleaseError as error:
            problems.append(str(error))
    opened = partial(load, release.folder, allow_unverified=True)
    named = {each for name in units for each in entries[name].checks.basics}
    wrong, untried = basics.repeat(named, release.manifest.toolchain)
    verdict = Verdict(basics_untried=untried, can_compile=not untried or basics.can_compile(release.manifest.toolchain))
    if release.manifest.toolchain.cross:
        passes, failures = device_check.attempt(release, units)
        earlier = read_passes(release.folder, release.manifest)
        if passes and any(each.selftest != passes[name].selftest for name, each in earlier.items()):
            write_passes(release.folder, {})  # the device now rounds otherwise, so `load` would refuse that pass
        if passes and (failures := wrong or device_check.drive_problems(release, units, opened, outlasts)):
            passes = {}
        if not isinstance(release, export_manifest.ExportFiles):  # only our own loader asks for a pass
            write_passes(release.folder, passes)
        step_ms = {name: each.step_ms for name, each in passes.items()}
        return replace(verdict, problems=(*problems, *failures), selftests=len(passes), step_ms=step_ms)
    failures = list(
        filter(None, (selftest_problem(name, unit, entries[name].selftest) for name, unit in units.items()))
    )
    passed = len(units) - len(failures)
    problems += failures or wrong or device_check.drive_problems(release, units, opened, outlasts)
    return replace(verdict, problems=tuple(problems), selftests=passed)
