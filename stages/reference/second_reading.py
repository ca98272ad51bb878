"""Works out again what the build and the reference both take from a file's interface.

They would agree on a wrong slice or a wrong frame skip, and no comparison of their outputs would show it.
"""

import base64
import io
import pickle
from collections.abc import Iterable
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Bounds, Interface

_ADVICE = "The fault is modelkiln's: please report it, with the file"


class _OnlySlices(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return slice


def decoded(carried: str) -> dict[str, slice]:
    """`carried` is a file's property `output_slices`, which is already known to be well formed."""
    table = _OnlySlices(io.BytesIO(base64.b64decode(carried))).load()
    return {name: slice(part.start, part.stop) for name, part in table.items()}


def check_slices(carried: str | None, declared: Iterable[tuple[str, Bounds]], interface: Interface) -> None:
    right = (decoded(carried) if carried else {}) or {name: slice(*bounds) for name, bounds in declared}
    if right and right != interface.metadata["output_slices"]:
        raise KilnError(f"the release would name other `output_slices` than the file or the registry. {_ADVICE}")


def check_order(listed: Iterable[str], interface: Interface) -> None:
    """`listed` names the graph's inputs. Some forks bind them by position, and others pack them in that order."""
    if [name for name in listed if name in interface.inputs] != list(interface.inputs):
        raise KilnError(f"the release would list the inputs in another order than the file. {_ADVICE}")


def check_wiring(wiring: Wiring, declared_skip: int | None) -> None:
    """Models that see every frame have a state of their own, or nearly five seconds of history at 20 Hz."""
    if not wiring.driving:
        return
    first, inputs = next(iter(wiring.interfaces.values())), wiring.inputs
    is_recurrent = wiring.family == "recurrent"
    history = inputs.get("features_buffer") or inputs.get("desire_pulse") or inputs.get("desire")
    sees_all = wiring.stateful or is_recurrent or (history is not None and history.shape[1] >= 99)
    if wiring.frame_skip != (skip := declared_skip or (1 if sees_all else 4)):
        raise KilnError(f"history: the frame skip would be {wiring.frame_skip}, and the model's is {skip}. {_ADVICE}")
    states = {name[5:]: name for name in first.outputs if name.startswith("next_") and name[5:] in inputs}
    if "new_img" in inputs and wiring.states != states:
        raise KilnError(f"history: the states would be {wiring.states}, and the model's are {states}. {_ADVICE}")
    if not wiring.desire and {"desire", "desire_pulse"} & inputs.keys():
        raise KilnError(f"history: the model would get no pulse when a desire rises. {_ADVICE}")
    if wiring.features:
        bounds = (-inputs["initial_state"].size, None) if is_recurrent else first.slices["hidden_state"]
        if range(*wiring.features) != range(first.width)[slice(*bounds)]:
            raise KilnError(f"history: other values than the model's hidden state would be fed back. {_ADVICE}")
