"""The tuning file: one line for each kernel of a target that the tuner has searched."""

import re
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked

NAME = "tuning.txt"
DEFAULT = "default"  # the search found nothing faster

_VERSION_LINE = "version 1"
_HEADER = "# Kernel options that `modelkiln tune` measured. Commit this file; delete a line to search again.\n"
_ENTRY = re.compile(r"(\S+) ([0-9a-f]{16}) (.+)")


def read_entries(path: Path, target: str) -> dict[str, str]:
    """The text of each kernel's options, by its key."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeError) as error:
        raise KilnError(f"cannot read {path} as UTF-8 text ({error}): restore or delete it") from None
    lines = [(number, " ".join(line.partition("#")[0].split())) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    if lines and lines[0][1] != _VERSION_LINE:
        number, line = lines[0]
        raise KilnError(
            f"{path}:{number}: expected {_VERSION_LINE!r} and found {line[:40]!r}: "
            "correct the line, or upgrade modelkiln if a newer one wrote the file"
        )
    entries: dict[str, str] = {}
    for number, line in lines[1:]:
        if not (match := _ENTRY.fullmatch(line)):
            raise KilnError(
                f"{path}:{number}: {line[:40]!r} is not a target, a kernel and options: correct or delete it"
            )
        if match[1] == target and entries.setdefault(match[2], match[3]) != match[3]:
            raise KilnError(f"{path}:{number}: the kernel {match[2]} has other options on an earlier line: delete one")
    return entries


def add_entry(path: Path, target: str, key: str, options: str, remark: str) -> None:
    """Appends one result, so that an interrupted search keeps it. If two searches overlap, the first to write wins."""
    with locked(path), path.open("a+", encoding="utf-8") as file:
        if key in read_entries(path, target):
            return
        file.seek(0)
        text = file.read()
        lead = "\n" if text and not text.endswith("\n") else ""
        if not re.search(r"^\ufeff?\s*version\s", text, re.MULTILINE):
            lead += f"{_HEADER}{_VERSION_LINE}\n"
        file.write(f"{lead}{target} {key} {options}  # {remark}\n")
