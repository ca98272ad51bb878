"""Whether a driving model reports odometry that openpilot's locationd would accept."""

from collections.abc import Mapping

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import MATRICES
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit

ZEROS = "all inputs zero"
ONLY_ON_ZEROS = (
    "its odometry is sound on every picture that a camera could give, but not on zeros, which are a bright green. "
    "IQ.Pilot's own check uses zeros, so it cannot be exported as iq_egpu"
)
_MIN_STD = 1e-5
_TRANSLATION, _ROTATION = (
    ("translation", 200, 2000),
    ("rotation", 10, 100),
)  # each has its name, and the largest norms of its means and of its deviations
SLICES = {
    "pose": (_TRANSLATION, _ROTATION),
    "road_transform": (_TRANSLATION, _ROTATION),
    "wide_from_device_euler": (_ROTATION,),
}


def check_as_the_fork_does(unit: Unit, interface: Interface) -> None:
    """Checks an export's model on zeros, for a fork that makes no allowance for them."""
    zeros = {name: np.zeros(spec.shape, spec.dtype) for name, spec in unit.signature.arguments.items()}
    output = next(iter(unit.run(zeros | dict.fromkeys(MATRICES, np.eye(3, dtype=np.float32))).values())).reshape(-1)
    try:
        check({name: output[span] for name, span in interface.spans().items() if name in SLICES})
    except KilnError as refusal:
        raise KilnError(f"{refusal}. The fork makes this check too, so take the export off this model") from None


def check(slices: Mapping[str, Array], label: str = ZEROS) -> None:
    """Checks raw slices, whose names must be in SLICES."""
    for name, values in slices.items():
        if values.size != 6 * len(SLICES[name]):
            raise KilnError(f"pose: {name} has {values.size} values, not {6 * len(SLICES[name])}")
        all_means, log_stds = values.astype(np.float64).reshape(2, -1, 3)
        all_stds = np.exp(np.minimum(log_stds, 11))
        for (part, max_mean, max_std), means, stds in zip(SLICES[name], all_means, all_stds, strict=True):
            where = f"pose: with {label}, {name}'s {part}"
            if not stds.min() > _MIN_STD:
                raise KilnError(f"{where} has a deviation of {stds.min():.3g}, and it must exceed {_MIN_STD}")
            if not (norm := np.linalg.norm(means)) <= max_mean:
                raise KilnError(f"{where} has the norm {norm:.4g}, and the limit is {max_mean}")
            if not (norm := np.linalg.norm(stds)) <= max_std:
                raise KilnError(f"{where} has deviations of the norm {norm:.4g}, and the limit is {max_std}")
