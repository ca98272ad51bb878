"""The entries of targets: the built-in ones, and the registry's own on top of them."""

import msgspec

from modelkiln_runtime.format.devices import ADRENO, Dev
from pipeline.registry.document import Document
from pipeline.registry.schema import TargetEntry
from pipeline.text import suggest


def _built_in(settings: str, warp_device: str | None = None) -> TargetEntry:
    return TargetEntry(env=dict(setting.partition("=")[::2] for setting in settings.split()), warp_device=warp_device)


BUILT_IN = {
    "cpu": _built_in("DEV=CPU"),
    "cuda": _built_in("DEV=CUDA"),
    "opencl": _built_in("DEV=CL"),
    "metal": _built_in("DEV=METAL"),
    "qcom": _built_in("DEV=QCOM IMAGE=1 FLOAT16=1 NOLOCALS=1 JIT_BATCH_SIZE=0 OPENPILOT_HACKS=1"),
    # openpilot no longer sets FLOAT16 for the eGPU. Together with OPENPILOT_HACKS it would round float32 values.
    "amd-egpu": _built_in(
        "DEV=USB+AMD:LLVM JIT_BATCH_SIZE=0 GMMU=0 OPENPILOT_HACKS=1 TC_OPT=2 TC_MIN_GLOBALS=32", warp_device=ADRENO
    ),
}


def resolve(document: Document, entries: dict[str, TargetEntry]) -> dict[str, TargetEntry]:
    """Returns every target's entry, with all that it inherits filled in."""
    return {name: _checked(document, name, _inherited(document, entries, name, ())) for name in BUILT_IN | entries}


def _inherited(document: Document, entries: dict[str, TargetEntry], name: str, heirs: tuple[str, ...]) -> TargetEntry:
    if name not in entries:
        return BUILT_IN[name]
    entry, where = entries[name], ("targets", name, "extends")
    parent = entry.extends
    if parent is None or (parent == name and name in BUILT_IN):
        base = BUILT_IN.get(name, TargetEntry())
    elif parent in (*heirs, name):
        raise document.error(where, f"the targets extend each other in a circle: {' > '.join((*heirs, name, parent))}")
    elif parent not in entries and parent not in BUILT_IN:
        raise document.error(where, f"there is no target {parent}: {suggest(parent, BUILT_IN | entries)}")
    else:
        base = _inherited(document, entries, parent, (*heirs, name))
    own = {key: value for key, value in msgspec.structs.asdict(entry).items() if value is not None}
    return msgspec.structs.replace(base, **own | {"env": base.env | entry.env})


def is_for_egpu(entry: TargetEntry) -> bool:
    """Whether it builds openpilot's big model. Any AMD GPU stands for the eGPU."""
    dev = Dev.parse(env_of(entry)["DEV"])
    return dev.is_external or dev.default.name == "AMD"


def env_of(entry: TargetEntry) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else str(int(value))
        for key, value in entry.env.items()
        if value is not None
    }


def _checked(document: Document, name: str, entry: TargetEntry) -> TargetEntry:
    if not Dev.parse(env_of(entry).get("DEV", "")).default.name:
        raise document.error(("targets", name), f"it has no device: add `extends`, with one of {', '.join(BUILT_IN)}")
    if entry.compiler and not entry.arch:
        raise document.error(("targets", name, "compiler"), "a pinned toolchain needs `arch` too")
    return entry
