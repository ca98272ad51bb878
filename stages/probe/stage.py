"""probe:<model>: decides which capabilities a build may use under its toolchain, by trying them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from modelkiln_runtime.errors import KilnError
from stages import capabilities
from stages.probe.trial import TRIED_IN_A_BUILD, TRIED_IN_A_REPLAY, check_basics, long_replay, trial
from stages.process.channel import channel
from stages.process.errors import is_passing_fault, reason_of
from stages.protocol.capabilities import (
    LARGE_VALUES,
    NO_DEVICE,
    OTHER_DEVICE,
    PROVIDERS,
    WITHOUT,
    Capabilities,
    Capability,
    ProbeToolchain,
)
from stages.protocol.failures import StageFailed
from stages.protocol.messages import Context


@dataclass(frozen=True)
class Probed:
    capabilities: Capabilities
    can_build: bool = True  # if even a plain build fails, the model's own compile tells the user why


def run(params: ProbeToolchain, context: Context) -> None:
    found = probe(context)
    try:
        kept = _those_that_pass(partial(long_replay, context), found.capabilities, TRIED_IN_A_REPLAY)
    except StageFailed as error:
        if error.failure.has_wrong_values:
            raise KilnError(f"{error}: build with another commit of tinygrad") from None
        if found.can_build:
            advice = "run it again" if error.failure.is_passing else "build with another commit of tinygrad"
            raise KilnError(f"replay: a chain of small kernels could not be run for long ({error}): {advice}") from None
    else:
        if kept != found.capabilities:  # the artifacts may have other properties now
            found = probe(replace(context, without=kept.disabled))
    if why := found.capabilities.disabled.get(Capability.SIDE_BY_SIDE):
        raise KilnError(f"this tinygrad lets separate pickles share buffers ({why}): build with another commit of it")
    tries_large_values = LARGE_VALUES not in _switched_off(context)
    basics = check_basics(context, found.capabilities, tries_large_values) if found.can_build else {}
    params.capabilities.write(replace(found.capabilities, basics=basics))


def probe(context: Context) -> Probed:
    hoped = _after_a_look(context)
    try:
        return Probed(_those_that_pass(partial(trial, context), hoped, TRIED_IN_A_BUILD))
    except StageFailed as error:
        if error.failure.has_wrong_values:
            raise KilnError(f"{error}: build with another commit of tinygrad") from None
        if error.failure.is_passing:
            raise KilnError(f"a small network could not be built ({error}): run it again") from None
        channel.provisional(why := f"even a plain build fails: {error}")
        lost = dict.fromkeys((*PROVIDERS, Capability.NO_SCRATCH, Capability.REPEATABLE), why)
        return Probed(hoped.without(lost), can_build=False)


def _those_that_pass(
    attempt: Callable[[Capabilities], dict[str, str]], hoped: Capabilities, suspects: Sequence[Capability]
) -> Capabilities:
    """Tries all at once, which nearly always passes. Otherwise it leaves the suspects out, and adds them by halves.

    `attempt` gives the properties that its artifacts lack. If it fails even without the suspects, that is raised.
    """
    untried = dict.fromkeys((each for each in suspects if each in hoped), "it is untried")
    try:
        return hoped.without(attempt(hoped))
    except StageFailed as error:
        if not untried:
            raise
        first_failure = error.failure
    lacking, faulty = attempt(hoped.without(untried)), dict[str, str]()

    def add(group: list[Capability], holds_a_fault: bool) -> bool:
        """Returns whether the whole group works. A single capability is always tried before it is blamed."""
        nonlocal lacking, untried
        if len(group) == 1 or not holds_a_fault:
            others = {name: why for name, why in untried.items() if name not in group}
            try:
                lacking, untried = attempt(hoped.without(faulty).without(others)), others
                return True
            except StageFailed as error:
                if len(group) == 1:
                    faulty[group[0]], untried = str(error), others
                    if error.failure.is_passing:
                        channel.provisional(f"the trial of {group[0]} did not finish: {error}")
                    return False
        half = len(group) // 2
        add(group[half:], holds_a_fault=add(group[:half], holds_a_fault=False))
        return False

    add(list(untried), holds_a_fault=True)
    if not faulty and not first_failure.is_passing:
        raise KilnError(f"a trial failed ({first_failure.cause}), and then passed: this device is not reliable")
    return hoped.without(faulty).without(lacking)


def _after_a_look(context: Context) -> Capabilities:
    """Leaves out what the target switches off, and what cannot work since a wing or a name in tinygrad is missing."""
    foreign = (each for each, provider in PROVIDERS.items() if provider.device not in (None, context.tools.device))
    hoped = Capabilities({}).without(dict.fromkeys(foreign, OTHER_DEVICE))
    hoped = hoped.without(_switched_off(context) | context.without)
    if context.tools.cross:
        native = Capability.CUDA_KERNELS, Capability.TUNING, Capability.KERNEL_TIMES
        hoped = hoped.without(dict.fromkeys(native, NO_DEVICE))
    for capability in PROVIDERS:
        try:
            if capability in hoped:
                capabilities.look(capability)
        except Exception as error:  # an import can raise anything
            hoped = hoped.without({capability: reason_of(error)})
            if is_passing_fault(error):
                channel.provisional(f"{capability} could not be loaded")
    return hoped


def _switched_off(context: Context) -> dict[str, str]:
    names = [" ".join(name.replace("-", " ").split()) for name in context.tools.env.get(WITHOUT, "").split(",")]
    known = (*PROVIDERS, "emulator", LARGE_VALUES)
    if unknown := set(names) - {"", *known}:
        raise KilnError(f"{WITHOUT} names {min(unknown)!r}: choose among {', '.join(known)}")
    return dict.fromkeys(filter(None, names), f"the target's {WITHOUT} says so")
