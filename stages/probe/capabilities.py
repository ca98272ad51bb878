"""Decides what a build may use under the target's tinygrad, by trying it. The answer is kept for each toolchain."""

import contextlib
import dataclasses
import importlib
import json
from collections.abc import Callable
from functools import partial

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.files import locked
from modelkiln_runtime.format import records
from stages.accelerate import patches, quick_start
from stages.accelerate.store import Store
from stages.probe import probe
from stages.process.channel import channel
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.messages import Context
from stages.toolchain.device import open_toolchain

# In the order in which they are tried, each with a quick look at whether the tree has what it would patch.
_SWITCHED: dict[Capability, Callable[[], object]] = {
    Capability.CANONICAL_PICKLES: lambda: None,
    Capability.RELINKING: lambda: patches.READ_CONSTANT.current,
    Capability.KERNEL_CACHE: lambda: patches.LOWER_ALL.exists() or patches.LOWER_ONE.current,
    Capability.KERNEL_OPTIONS: lambda: (
        patches.LOWER_ALL.current and importlib.import_module("stages.accelerate.kernels.hook")
    ),
    Capability.QUICK_START: lambda: patches.PATTERN_CODE.current,
}
_NEEDS = {Capability.RELINKING: Capability.CANONICAL_PICKLES}  # a template is such a pickle
_WITHOUT = "MODELKILN_WITHOUT"  # in a target's `env`
_found: dict[str, Capabilities] = {}  # by this process


def open_probed(context: Context) -> Capabilities:
    """As `open_toolchain`, for a stage that compiles or pickles. It says nothing about tuning."""
    found = _remembered(context, "building", partial(_probe_building, context), retry=False)
    open_toolchain(context)
    return found


def with_tuning(context: Context, retry: bool = False) -> Capabilities:
    """Opens no device. With `retry`, what failed surprisingly before is tried again."""
    found = _remembered(context, "building", partial(_probe_building, context), retry)
    if context.tools.cross:
        return Capabilities(found.aside | {Capability.TUNING: "it needs the device itself"})
    if Capability.KERNEL_OPTIONS not in found:
        return Capabilities(found.aside | {Capability.TUNING: f"it needs {Capability.KERNEL_OPTIONS}"})
    return Capabilities(found.aside | _remembered(context, "tuning", partial(_probe_tuning, context), retry).aside)


def _remembered(context: Context, subject: str, find: Callable[[], Capabilities], retry: bool) -> Capabilities:
    store = Store(context, "probes", __name__)
    if (key := store.key(subject)) in _found:
        return _found[key]
    with contextlib.ExitStack() as stack:
        if not store.has(key):
            with contextlib.suppress(OSError):  # of steps that start together, one probes
                stack.enter_context(locked(context.cache / "probes" / f"{key}.lock"))
        found = records.decode(Capabilities, json.loads(body)) if (body := store.get(key)) else None
        if found is None or (retry and found.surprising):
            found = find()
            if subject == "building":
                quick_start.allow(context, Capability.QUICK_START in found)
            store.put(key, json.dumps(dataclasses.asdict(found)).encode())
            for line in found.explained():
                channel.note(line)
    return _found.setdefault(key, found)


def is_probed(context: Context) -> bool:
    store = Store(context, "probes", __name__)
    return store.has(store.key("building"))


def expected(context: Context) -> Capabilities:
    """What a look at the tree promises. The probe agrees, unless its answer is `surprising`."""
    aside = _switched_off(context)
    for capability, look in _SWITCHED.items():
        try:
            if _NEEDS.get(capability) in aside:
                raise patches.Missing(f"it needs {_NEEDS[capability]}")
            look()
        except (patches.Missing, ImportError, AttributeError) as error:
            aside.setdefault(capability, first_line(error).partition(" (/")[0])  # an ImportError ends in a path
    return Capabilities(aside)


def _probe_building(context: Context) -> Capabilities:
    """Tries all at once, which nearly always passes. Otherwise it starts from a plain build, and adds one at a time."""
    aside = dict(expected(context).aside)
    with contextlib.suppress(probe.Failed):
        return Capabilities(aside | probe.trial(context, Capabilities(aside)))

    untried: dict[str, str] = dict.fromkeys((capability for capability in _SWITCHED if capability not in aside), "")
    try:
        lacking = probe.trial(context, Capabilities(aside | untried))
    except probe.Failed as failure:
        unknown = (*untried, Capability.NO_SCRATCH, Capability.REPEATABLE)
        return Capabilities(aside | dict.fromkeys(unknown, f"even a plain build fails: {failure}"), surprising=True)
    for capability in map(Capability, list(untried)):
        del untried[capability]
        try:
            if (needed := _NEEDS.get(capability)) in aside:
                raise probe.Failed(f"it needs {needed}")
            lacking = probe.trial(context, Capabilities(aside | untried))
        except probe.Failed as failure:
            aside[capability] = str(failure)
    return Capabilities(aside | lacking, surprising=True)


def _switched_off(context: Context) -> dict[str, str]:
    names = [" ".join(name.replace("-", " ").split()) for name in context.tools.env.get(_WITHOUT, "").split(",")]
    if unknown := set(names) - {"", *_SWITCHED}:
        raise KilnError(f"{_WITHOUT} names {min(unknown)!r}: choose among {', '.join(_SWITCHED)}")
    return dict.fromkeys(filter(None, names), f"the target's {_WITHOUT} says so")


def _probe_tuning(context: Context) -> Capabilities:
    try:
        probe.try_tuning(context)
    except probe.Failed as failure:
        return Capabilities({Capability.TUNING: str(failure)}, surprising=True)
    return Capabilities({})
