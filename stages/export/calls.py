"""The check `consumer`: a JIT must take its arguments, and give its results, where its fork has them."""

from collections.abc import Mapping
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import CLAMPED_WARP, PACKED, PREVIOUS, Convention, Signature
from stages.export.contents import components_at
from stages.export.policy import STOCK_INPUTS


def check_order(signature: Signature) -> None:
    """The drive calls a JIT by the convention that compiled it, so it cannot see what has changed places."""
    convention = signature.convention or Convention()
    if "vision" in list(convention.returns or signature.outputs)[1:] and signature.kind == "step":
        raise KilnError("consumer: the fork takes the first result for the vision model's, and the JIT gives another")
    rings = ("img_q", "frame", "tfm", "big_img_q", "big_frame", "big_tfm"), ("img_q", "img", "big_img_q", "big_img")
    for ours, theirs in zip((convention.order, convention.returns), rings, strict=True):
        if "img_q" in ours and ours != theirs:
            raise KilnError(f"consumer: the fork's warp has {theirs} by position, but the JIT has {ours}")
    blocks = {keyword: list(block.parts) for keyword, block in convention.blocks.items()}
    if signature.camera and blocks[PACKED] != (right := ["tfm", "big_tfm", PACKED, "frame", "big_frame"]):
        raise KilnError(f"consumer: the fork packs {right}, but the JIT has {blocks[PACKED]}")
    for names in (list(convention.order), list(convention.returns or signature.outputs), *blocks.values()):
        if late := [name for at, name in enumerate(names) if f"big_{name}" in names[:at]]:
            raise KilnError(f"consumer: the fork has the road camera first, but the JIT has {late[0]} later in {names}")


def check_options(signature: Signature, options: Mapping[str, Any]) -> None:
    """A JIT is checked by the signature that compiled it, so an option that never reached that would pass unseen."""
    convention = signature.convention or Convention()
    if "img_q" in convention.order and ("img_q" in convention.returns) == bool(options.get("in_place")):
        raise KilnError("consumer: the warp must return its queues unless the fork has them `in_place`, and only then")
    if signature.monitors and (signature.kind == CLAMPED_WARP) != (options.get("layout") == "ring"):
        raise KilnError(f"consumer: the JIT is a {signature.kind}, and the fork's warp fills the border otherwise")


def check_names(signature: Signature, wiring: Wiring) -> None:
    """A fork takes each name at its word. The drive translates names as the compile did, even if two are crossed."""
    convention = signature.convention or Convention()
    for state, successor in convention.successors.items():
        if successor != wiring.states.get(state):
            raise KilnError(f"consumer: the JIT writes {state} to {successor}, and the fork looks elsewhere for it")
    for ours, theirs in convention.names.items():
        if theirs != ours and theirs in (*signature.arguments, *signature.outputs):
            raise KilnError(f"consumer: the JIT takes the fork's {theirs} for {ours}")


def check_packing(signature: Signature, wiring: Wiring) -> None:
    """A format's `consumer` may share code with its signature.

    Forks pack the desire, the caller's inputs in the files' order or in openpilot's, and the last features. A stateful
    model's may also be packed wholly in its file's order.
    """
    packed = list(signature.packed)
    orders = [dict.fromkeys([wiring.desire, *order, PREVIOUS]) for order in (wiring.inputs, STOCK_INPUTS)]
    orders += [dict.fromkeys(wiring.inputs)] * wiring.stateful
    if all(packed != [name for name in order if name in packed] for order in orders):
        raise KilnError(f"consumer: the JIT packs {packed}, and no fork has that order")


def check_call(compiled: Signature, consumer: Signature) -> None:
    for name in {**compiled.arguments, **consumer.arguments}:
        if (ours := compiled.arguments.get(name)) != (theirs := consumer.arguments.get(name)):
            ours_text, theirs_text = (
                f"{each.dtype} {each.shape} on the {each.place} device" if each else "nothing"
                for each in (ours, theirs)
            )
            raise KilnError(f"consumer: as {name} the fork passes {theirs_text}, but the JIT takes {ours_text}")
    for what, ours_listed, theirs_listed in (
        ("packs", list(compiled.packed.items()), list(consumer.packed.items())),
        ("expects", list(compiled.outputs.values()), list(consumer.outputs.values())),
    ):
        if ours_listed != theirs_listed:
            raise KilnError(f"consumer: the fork {what} {theirs_listed}, but the JIT has {ours_listed}")


def check_results(compiled: Signature, consumer: Signature, wiring: Wiring) -> None:
    """A fork tells the results apart by position alone, and two components may be equally wide."""
    returned = (compiled.convention and compiled.convention.returns) or compiled.outputs
    for ours, theirs in zip(returned, consumer.outputs, strict=False):
        if ours in wiring.interfaces and ours not in components_at([theirs], wiring):
            raise KilnError(f"consumer: the fork takes a result for that of {theirs}, and the JIT gives {ours} there")
