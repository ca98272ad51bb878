"""A registry, a target and what is on disk: everything that decides whether a step is stale."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.toolchain import fingerprint
from modelkiln_runtime.run import host
from pipeline.cache.local import StepCache, default_folder
from pipeline.digests import Digests
from pipeline.plan.paths import Paths
from pipeline.plan.plan import make_plan
from pipeline.plan.source_files import source_files
from pipeline.plan.step import FETCH_STAGE, Step, Uses
from pipeline.registry.load import Registry, load
from pipeline.state import receipts, tuned_keys
from pipeline.state.code import OwnCode, modules_of
from pipeline.state.receipts import Difference, Key
from pipeline.target import environment
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from pipeline.target.toolchain import Toolchains
from pipeline.variables import Variables
from stages.protocol.code import Code

_PROBE_TIMEOUT_S = 300


class Project:
    def __init__(self, registry: Registry, variables: Variables) -> None:
        self.registry, self.variables = registry, variables
        self.target = Target.of(registry, variables.target).with_cross(variables.cross)
        self.paths = Paths(registry.root, self.target.name)
        self.plan = make_plan(registry, self.target, variables.minutes, variables.shard)
        self.digests = Digests(self.paths.digests, lambda: self.cache.digests_path())
        self.servers = ForkServers()
        self.toolchains = Toolchains(self.target, self.digests, self._probe)

    @classmethod
    def here(cls, variables: Variables) -> Self:
        return cls(load(Path.cwd()), variables)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.servers.close()
        self.digests.save()

    @cached_property
    def cache(self) -> StepCache:
        return StepCache(default_folder())

    @cached_property
    def _own_code(self) -> OwnCode:
        return OwnCode(self.digests)

    def _code(self, step: Step) -> Code:
        return self._own_code.of(modules_of(step), self.target.cross)

    def used_by(self, step: Step, toolchain: dict[str, Any]) -> dict[str, Any]:
        """The toolchain with just the libraries that can change the step's outputs."""
        if step.uses in (Uses.NOTHING, Uses.DESCRIPTION):
            return toolchain
        return toolchain | {"libraries": self._code(step).libraries(toolchain["libraries"], step.uses is Uses.DEVICE)}

    def inputs(self, step: Step) -> dict[str, str]:
        if step.stage == FETCH_STAGE and step.inputs:
            return source_files(step.inputs["file"], self.digests)
        return step.inputs

    def fields(self, step: Step) -> Key:
        if step.refusal:
            raise KilnError(step.refusal)
        params = step.params
        if "urls" in params:  # the hash says what is fetched, and a URL may hold credentials
            params = {key: value for key, value in params.items() if key != "urls"}
        if "step_ms" in params.get("limits", ()):  # a time that passed on one processor says nothing of another
            params = params | {"timed_on": "a cluster" if self.variables.cluster else host.cpu_name()}
        inputs, toolchain = self.digests.of(self.inputs(step)), self.used_by(step, self.toolchains[step.uses])
        fields = Key(step.stage, self._code(step).fingerprint, inputs, params, toolchain)
        return self._with_own_tuning(step, fields) if tuned_keys.is_tuned(fields) else fields

    def _with_own_tuning(self, step: Step, fields: Key) -> Key:
        receipt, listing = receipts.read(self.paths.receipt(step.name)), step.outputs["kernels"]
        if not receipt or not receipt.fields or tuned_keys.untuned(receipt.fields) != tuned_keys.untuned(fields):
            return fields
        is_intact = self.digests.of({"kernels": listing})["kernels"] == receipt.outputs.get("kernels")
        return tuned_keys.narrowed(fields, listing) if is_intact else fields

    def differences(self, step: Step) -> Iterator[Difference]:
        """Why a step is stale, given its inputs as they are now."""
        if step.on_request:
            return iter([Difference("receipt", "it runs whenever it is asked for")])
        try:
            fields, outputs = self.fields(step), self.digests.of(step.outputs)
        except (KilnError, OSError) as error:
            return iter([Difference("receipt", str(error))])
        return receipts.differences(receipts.read(self.paths.receipt(step.name)), fields, outputs)

    def is_fresh(self, step: Step) -> bool:
        """Where there is no receipt, the inputs are left for the step's own thread to hash."""
        return os.path.exists(self.paths.receipt(step.name)) and next(self.differences(step), None) is None

    def edited_since(self, step: Step, fields: Key) -> str | None:
        """What changed while a step ran. Its outputs could then be of either version, or of both."""
        if self.digests.of(self.inputs(step)) != fields.inputs:
            return "an input"
        if OwnCode(self.digests).of(modules_of(step), self.target.cross).fingerprint != fields.code:
            return "the stage's code"
        if (tinygrad := fields.toolchain.get("tinygrad")) and tinygrad != fingerprint(self.toolchains.tinygrad_files()):
            return "tinygrad"
        return None

    def launch(self, uses: Uses) -> environment.Launch:
        return environment.launch(self.target, own_python=uses not in (Uses.TINYGRAD, Uses.DEVICE))

    def _probe(self, params: dict[str, Any]) -> dict[str, str]:
        return dict(call(self.servers, self.launch(Uses.DEVICE), "probe", _PROBE_TIMEOUT_S, params=params))
