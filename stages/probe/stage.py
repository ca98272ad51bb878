"""probe:<model>: decides which capabilities a build may use under its toolchain, by trying them."""

from modelkiln_runtime.errors import KilnError
from stages import capabilities
from stages.probe.trial import TRIED_IN_A_BUILD, TrialFailed, long_replay, trial
from stages.process.channel import channel
from stages.protocol.capabilities import NO_DEVICE, PROVIDERS, WITHOUT, Capabilities, Capability, ProbeToolchain
from stages.protocol.messages import Context

_NO_BUILD = "even a plain build fails"  # then the model's own compile tells the user why, and no result is kept
_FOR_NETWORKS = (Capability.RELINKING, Capability.KERNEL_CACHE, Capability.KERNEL_OPTIONS)


def run(params: ProbeToolchain, context: Context) -> None:
    found = probe(context)
    if why := found.disabled.get(Capability.SIDE_BY_SIDE):
        raise KilnError(f"this tinygrad lets separate pickles share buffers ({why}): build with another commit of it")
    try:
        long_replay(context, found.without(dict.fromkeys(_FOR_NETWORKS, "the chain is no network")))
    except TrialFailed as failure:
        if not found.disabled.get(Capability.REPEATABLE, "").startswith(_NO_BUILD):
            advice = "run it again" if failure.is_passing else "build with another commit of tinygrad"
            raise KilnError(
                f"replay: a chain of small kernels could not be run for long ({failure}): {advice}"
            ) from None
    params.capabilities.write(found)


def probe(context: Context) -> Capabilities:
    """Tries all at once, which nearly always passes. Otherwise it starts from a plain build, and adds one at a time."""
    hoped = _after_a_look(context)
    untried = dict.fromkeys((capability for capability in TRIED_IN_A_BUILD if capability in hoped), "it is untried")
    try:
        return hoped.without(trial(context, hoped))
    except TrialFailed:
        pass
    try:
        lacking = trial(context, hoped.without(untried))
    except TrialFailed as failure:
        if failure.is_passing:
            raise KilnError(f"a small network could not be built ({failure}): run it again") from None
        channel.provisional(why := f"{_NO_BUILD}: {failure}")
        return hoped.without(dict.fromkeys((*PROVIDERS, Capability.NO_SCRATCH, Capability.REPEATABLE), why))
    for capability in list(untried):
        del untried[capability]
        try:
            lacking = trial(context, hoped.without(untried)) if capability in hoped else lacking
        except TrialFailed as failure:
            hoped = hoped.without({capability: str(failure)})
            if failure.is_passing:
                channel.provisional(f"the trial of {capability} did not finish: {failure}")
    return hoped.without(lacking)


def _after_a_look(context: Context) -> Capabilities:
    """Leaves out what the target switches off, and what cannot work since a wing or a name in tinygrad is missing."""
    hoped = Capabilities({}).without(_switched_off(context))
    if context.tools.cross:
        hoped = hoped.without(dict.fromkeys((Capability.TUNING, Capability.KERNEL_TIMES), NO_DEVICE))
    for capability in PROVIDERS:
        try:
            if capability in hoped:
                capabilities.look(capability)
        except Exception as error:  # an import can raise anything
            hoped = hoped.without({capability: capabilities.reason_of(error)})
            if capabilities.is_passing_fault(error):
                channel.provisional(f"{capability} could not be loaded")
    return hoped


def _switched_off(context: Context) -> dict[str, str]:
    names = [" ".join(name.replace("-", " ").split()) for name in context.tools.env.get(WITHOUT, "").split(",")]
    if unknown := set(names) - {"", "emulator", *PROVIDERS}:
        raise KilnError(f"{WITHOUT} names {min(unknown)!r}: choose among {', '.join(PROVIDERS)}, emulator")
    return dict.fromkeys(filter(None, names), f"the target's {WITHOUT} says so")
