"""The inputs that modeld fills from a model's own earlier outputs. This runs beside the model, with only NumPy."""

from collections import deque
from collections.abc import Container, Mapping

import numpy as np

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.quantities import PLAN_SECONDS
from modelkiln_runtime.run.samples import Array
from stages.protocol.footage import FED_BACK, curvature_ages

_PLANNER_STATE = "lat_planner_state"  # in 0.9.5, the model's own heading and its rate, a frame into its last solution
_FRAME_S = 0.05


class Feedback:
    def __init__(self, wiring: Wiring, overridden: Container[str] = ()) -> None:
        """`overridden` names the inputs whose values the user has chosen."""
        given = {name: spec for name, spec in wiring.given.items() if name not in overridden}
        slices = {name for interface in wiring.interfaces.values() for name in interface.output_slices}
        self._specs = {name: given[name] for name in FED_BACK if name in given and "desired_curvature" in slices}
        self._ages = {name: curvature_ages(spec.size, wiring.frame_skip) for name, spec in self._specs.items()}
        length = max((ages[0] + 1 for ages in self._ages.values()), default=0)
        self._curvatures = deque([0.0] * length, length)  # the newest first
        self._planner_state = [0.0] * 4
        if "lat_planner_solution" in slices and _PLANNER_STATE in given and given[_PLANNER_STATE].size == 4:
            self._specs[_PLANNER_STATE] = given[_PLANNER_STATE]
        self.names = frozenset(self._specs)

    def inputs(self) -> dict[str, Array]:
        known = {name: [self._curvatures[age] for age in ages] for name, ages in self._ages.items()}
        known[_PLANNER_STATE] = self._planner_state
        return {name: np.asarray(known[name], spec.dtype).reshape(spec.shape) for name, spec in self._specs.items()}

    def take(self, outputs: Mapping[str, Array]) -> None:
        """Takes the parsed outputs of each step."""
        if self._ages:
            self._curvatures.appendleft(float(outputs["desired_curvature"].flat[0]))
        if _PLANNER_STATE in self._specs:
            solution = outputs["lat_planner_solution"].reshape(-1, 4)[: len(PLAN_SECONDS)]
            self._planner_state[2:] = [float(np.interp(_FRAME_S, PLAN_SECONDS, each)) for each in solution.T[2:]]
