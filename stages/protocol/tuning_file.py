"""The tuning file. Each line has a target, and then a kernel with its options, or a subject with a result.

A *subject* is an architecture under one tinygrad. Its lines are a log: each variant was tried against those above it.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked
from stages.protocol.variant import OUR_SWITCHES, Variant

NAME = "tuning.txt"
DEFAULT = "default"  # the search found nothing faster
KEPT, SLOWER, FAILED, LATE = "kept", "slower", "failed", "late"  # what became of a variant
SEARCH = "search"  # the variant that has the options which were found above its line
FOUND, FINISHED = "found", f"finished {SEARCH}"

_VERSIONS = ("version 1", "version 2")  # the second has subjects
_HEADER = "# What `modelkiln tune` measured. Commit this file; delete a line to search again.\n"
_KERNEL = re.compile(r"(\S+) ([0-9a-f]{16}) (.+)")
_RESULT = re.compile(r"(\S+) ([0-9a-f]{12}@[0-9a-f]{8}) (.+)")
_FOUND = re.compile(rf"{FOUND} ([0-9a-f]{{16}}) (.+)")


@dataclass
class History:
    """What the lines of one subject add up to."""

    variant: Variant = field(default_factory=Variant)
    tried: dict[str, str] = field(default_factory=dict)  # what became of each variant, by its switches
    searched: set[str] = field(default_factory=set)  # kernels
    unproven: dict[str, str] = field(default_factory=dict)  # options that were found, and are not in the variant yet
    is_search_finished: bool = False

    def add(self, text: str, takes_ours: bool) -> None:
        """Raises ValueError for text that is no result."""
        verdict, _, switches = text.partition(" ")
        if found := _FOUND.fullmatch(text):
            self.searched.add(found[1])
            if found[2] != DEFAULT:
                self.unproven[found[1]] = found[2]
                self.tried.pop(SEARCH, None)
        elif text == FINISHED:
            self.is_search_finished = True
        elif verdict not in (KEPT, SLOWER, FAILED, LATE) or not switches:
            raise ValueError(f"{text[:40]!r} is not a result")
        elif switches == SEARCH:
            self.tried[SEARCH] = verdict
            self.variant = self.variant.with_options(self.unproven if verdict == KEPT else {})
            self.unproven = {} if verdict in (KEPT, FAILED) else self.unproven
        else:
            self.tried[switches], variant = verdict, self.with_switches(switches)
            if verdict == KEPT and (takes_ours or set(OUR_SWITCHES).isdisjoint(switches.split())):
                self.variant, self.is_search_finished = variant, False  # it may have other kernels

    def with_switches(self, switches: str) -> Variant:
        variant = self.variant
        for switch in switches.split():
            variant = variant.with_options(self.unproven) if switch == SEARCH else variant.switched(switch)
        return variant


@dataclass
class Tunings:
    """One target's share of the file."""

    kernels: dict[str, str] = field(default_factory=dict)  # the text of each kernel's options, by its key
    subjects: dict[str, History] = field(default_factory=dict)


def read(path: Path, target: str, takes_ours: bool = True) -> Tunings:
    """Without `takes_ours`, the variants leave out what was kept of our own rewrites and kernels."""
    tunings = Tunings()
    for number, line in _lines(path):
        if result := _RESULT.fullmatch(line):
            try:
                history = tunings.subjects.setdefault(result[2], History()) if result[1] == target else History()
                history.add(result[3], takes_ours)
            except ValueError as error:
                raise KilnError(f"{path}:{number}: {error}: correct or delete the line") from None
        elif not (match := _KERNEL.fullmatch(line)):
            raise KilnError(
                f"{path}:{number}: {line[:40]!r} is not a target with a kernel or a subject: correct or delete it"
            )
        elif match[1] == target and tunings.kernels.setdefault(match[2], match[3]) != match[3]:
            raise KilnError(f"{path}:{number}: the kernel {match[2]} has other options on an earlier line: delete one")
    return tunings


def read_entries(path: Path, target: str) -> dict[str, str]:
    return read(path, target).kernels


def _lines(path: Path) -> list[tuple[int, str]]:
    """The lines after the version, with their numbers and without comments."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        if path.is_symlink():
            raise KilnError(f"{path} is a link to a file that is not there: mend or delete it") from None
        return []
    except (OSError, UnicodeError) as error:
        raise KilnError(f"cannot read {path} as UTF-8 text ({error}): restore or delete it") from None
    lines = [(number, " ".join(line.partition("#")[0].split())) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    if lines and lines[0][1] not in _VERSIONS:
        number, line = lines[0]
        raise KilnError(
            f"{path}:{number}: expected {_VERSIONS[-1]!r} and found {line[:40]!r}: "
            "correct the line, or upgrade modelkiln if a newer one wrote the file"
        )
    return lines[1:]


def add_entry(path: Path, target: str, key: str, options: str, remark: str) -> None:
    """Appends one result, so that an interrupted search keeps it. If two searches overlap, the first to write wins."""
    with locked(path):
        if key not in read_entries(path, target):
            _append(path, f"{target} {key} {options}", remark)


def add_result(path: Path, target: str, subject: str, text: str, remark: str) -> None:
    allow_subjects(path)
    with locked(path):
        _append(path, f"{target} {subject} {text}", remark)


def allow_subjects(path: Path) -> None:
    """Raises the file's version, by changing that one digit in place. A device over SSH can only append."""
    with locked(path), path.open("r+b") as file:
        if old := re.search(rb"^(?:\xef\xbb\xbf)?\s*version\s+1\b", file.read(), re.MULTILINE):
            file.seek(old.end() - 1)
            file.write(b"2")
        file.seek(0, 2)
        file.write(_lead(path, _VERSIONS[1]).encode())


def _lead(path: Path, version: str) -> str:
    """What must be appended before a further line can be."""
    text = path.read_text(encoding="utf-8-sig")
    lead = "\n" if text and not text.endswith("\n") else ""
    return lead if re.search(r"^\s*version\s", text, re.MULTILINE) else f"{lead}{_HEADER}{version}\n"


def _append(path: Path, line: str, remark: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{_lead(path, _VERSIONS[0])}{line}  # {' '.join(remark.split())}\n")
