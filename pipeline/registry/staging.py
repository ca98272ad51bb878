"""Staged ONNX files: their names tell which component each is."""

import os
import re
from pathlib import Path

from modelkiln_runtime.errors import KilnError

_MONITORING_STEMS = ("dmonitoring_model", "dmonitoring", "dm")
_WORDS = {  # the first that a name contains wins
    "supercombo": ("supercombo",),
    "off_policy": ("off_policy", "offpolicy"),
    "on_policy": ("on_policy", "onpolicy"),
    "policy": ("policy",),
    "vision": ("vision",),
}
_ONNX_OR_PIECE = re.compile(r"([^.].*\.onnx)(?:\.chunk\d+of\d+|\.chunkmanifest|\.p\d\d)?", re.IGNORECASE)


def onnx_files(folder: Path) -> list[Path]:
    """A file that is there only as chunks or parts is listed under its own name."""
    names = {match[1] for name in os.listdir(folder) if (match := _ONNX_OR_PIECE.fullmatch(name))}
    return [folder / name for name in sorted(names)]


def component_of(file: Path) -> str | None:
    stem = file.stem.lower()
    if stem in _MONITORING_STEMS:
        return "dmonitoring"
    return next((component for component, words in _WORDS.items() if any(word in stem for word in words)), None)


def components(files: list[Path], prefer: str | None = None) -> dict[str, Path]:
    """The one model among these files: a supercombo, else split files, else driver monitoring."""
    found: dict[str, list[Path]] = {}
    for file in files:
        if component := component_of(file):
            found.setdefault(component, []).append(file)
    kinds = {
        "supercombo": [name for name in found if name == "supercombo"],
        "split": [name for name in found if name not in ("supercombo", "dmonitoring")],
        "dmonitoring": [name for name in found if name == "dmonitoring"],
    }
    chosen = kinds[prefer] if prefer else next(filter(None, kinds.values()), [])
    if not chosen:
        held = ", ".join(file.name for file in files) or "no .onnx file"
        wanted = f"a {prefer} model" if prefer else "a component (vision, policy, supercombo, dmonitoring)"
        raise KilnError(f"it holds {held}, and no name tells {wanted}")
    for component in chosen:
        if len(found[component]) > 1:
            raise KilnError(
                f"{' and '.join(file.name for file in found[component])} are both its {component}: keep one"
            )
    return {component: found[component][0] for component in chosen}
