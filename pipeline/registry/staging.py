"""Staged ONNX files: their names tell which model and which component each is."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts

KINDS = {  # each kind of model with its components; the first kind that is present wins
    "supercombo": ("supercombo",),
    "split": ("vision", "policy", "on_policy", "off_policy"),
    "dmonitoring": ("dmonitoring",),
}
BIG, BIG_PREFIX = "big", "big_"  # the choice of the eGPU's model, and how its files begin
MONITORING_NAMES = ("dmonitoring_model", "dmonitoring", "dm")
BARE = ""  # the id of a model whose file names hold no id

_WORDS = {  # the first that a name contains wins
    "supercombo": ("supercombo",),
    "off_policy": ("off_policy", "offpolicy"),
    "on_policy": ("on_policy", "onpolicy"),
    "policy": ("policy",),
    "vision": ("vision",),
}
_DRIVING = "|".join(word for words in _WORDS.values() for word in words)
_MODEL = "(?:(?P<model>.+?)[_-])??(?:driving_)?"
# An exact ending is tried first, since a model's own name may contain such a word.
_FLAT_NAMES = (f"{_MODEL}(?P<rest>{_DRIVING}|{'|'.join(MONITORING_NAMES)})", f"{_MODEL}(?P<rest>(?:{_DRIVING}).*)")

Files = dict[str, list[Path]]  # by component


def component_of(file: Path) -> str | None:
    return _component(file.stem)


def _component(stem: str) -> str | None:
    if (stem := stem.lower()) in MONITORING_NAMES:
        return "dmonitoring"
    return next((component for component, words in _WORDS.items() if any(word in stem for word in words)), None)


def in_folder(folder: Path, label: str, prefer: str | None = None, for_egpu: bool = False) -> dict[str, Path]:
    """The one model in a folder."""
    try:
        if not (files := _by_component(folder)):
            held = ", ".join(file.name for file in _onnx_files(folder)) or "no .onnx file"
            raise KilnError(f"it holds {held}, and no name tells a component (vision, policy, supercombo, dmonitoring)")
        return choose(files, prefer, for_egpu)
    except (KilnError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise KilnError(f"cannot take a model from the folder {label}: {reason}") from None


def in_root(root: Path) -> dict[str, Files]:
    """Returns every model of a staging root, by name.

    A model has a folder of its own, or files directly in the root. There, `big_NAME` is also the eGPU's model of NAME.
    """
    models: dict[str, Files] = {}
    flat = [(file, *_read_name(file.stem)) for file in _onnx_files(root)]
    driving = {name for _, name, component in flat if component not in (None, "dmonitoring")}
    for file, name, component in flat:
        if component:
            models.setdefault(name, {}).setdefault(component, []).append(file)
        if component and component != "dmonitoring" and has_a_big_name(file.name):
            small = _id_without_big(file)
            if small in driving - {name}:
                models.setdefault(small, {}).setdefault(component, []).append(file)
    for folder in sorted(root.iterdir()):
        if folder.is_dir() and not folder.name.startswith((".", "__")) and (files := _by_component(folder)):
            if loose := models.get(folder.name):  # mixing the two would make a model that nobody trained
                file = next(iter(loose.values()))[0]
                raise KilnError(f"the model {folder.name} is staged twice, in {folder} and as {file}: keep one")
            models[folder.name] = files
    return dict(sorted(models.items()))


def _read_name(stem: str) -> tuple[str, str | None]:
    """Returns the model and the component of a file that lies directly in a staging root."""
    match = next(filter(None, (re.fullmatch(name, stem, re.IGNORECASE) for name in _FLAT_NAMES)), None)
    return (match and match["model"]) or BARE, _component(match["rest"] if match else stem)


def _id_without_big(file: Path) -> str:
    return _read_name(file.stem[len(BIG_PREFIX) :] if has_a_big_name(file.name) else file.stem)[0]


def holds_no_id(file: Path, root: Path) -> bool:
    """Whether the file's place and name tell only its component, and perhaps that it is the big model's."""
    return file.parent == root and _id_without_big(file) == BARE


def choose(files: Files, prefer: str | None = None, for_egpu: bool = False, insists: bool = True) -> dict[str, Path]:
    """Picks one model from these files. Unless it `insists`, another kind than the preferred one will do.

    If there is a small and a big one, it picks the small unless `prefer` is big or it is for the eGPU.
    """
    held = ", ".join(file.name for each in files.values() for file in each)
    small, big = of_size(files, is_big=False), of_size(files, is_big=True)
    wanted = KINDS[prefer] if insists and prefer in KINDS else (*KINDS["supercombo"], *KINDS["split"])
    if prefer == BIG or (for_egpu and big.keys() & wanted):
        files = big
    elif small.keys() & big.keys() or (small.keys() & wanted and not lacking(small)):
        files = small
    kinds = {kind: [name for name in components if name in files] for kind, components in KINDS.items()}
    prefer = prefer if insists or kinds.get(prefer or "") else None
    if not (chosen := kinds[prefer] if prefer in kinds else next(filter(None, kinds.values()), [])):
        raise KilnError(f"it holds {held}, and no name tells a {prefer} model")
    for component in chosen:
        if len(files[component]) > 1:
            raise KilnError(
                f"{' and '.join(file.name for file in files[component])} are both its {component}: keep one"
            )
    return {component: files[component][0] for component in chosen}


def has_a_big_name(name: str) -> bool:
    return name.lower().startswith(BIG_PREFIX)


def of_size(files: Files, is_big: bool) -> Files:
    sized = {
        component: [file for file in each if has_a_big_name(file.name) == is_big] for component, each in files.items()
    }
    return {component: each for component, each in sized.items() if each}


def lacking(components: Collection[str]) -> str | None:
    """Returns the component that a split model lacks, if any."""
    has_policy = any(name.endswith("policy") for name in components)
    return None if has_policy == ("vision" in components) else "vision" if has_policy else "policy"


def _by_component(folder: Path) -> Files:
    files: Files = {}
    for file in _onnx_files(folder):
        if component := component_of(file):
            files.setdefault(component, []).append(file)
    return files


def _onnx_files(folder: Path) -> list[Path]:
    """A file that is there only as chunks or parts is listed under its own name."""
    names = {parts.whole_of(name) or name for name in os.listdir(folder) if not name.endswith(".sha256")}
    return [folder / name for name in sorted(names) if name.lower().endswith(".onnx") and not name.startswith(".")]
