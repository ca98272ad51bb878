"""A registry, a target and what is on disk: everything that decides whether a step is stale."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from modelkiln_runtime.format.toolchain import fingerprint
from pipeline import own_files
from pipeline.cache.local import StepCache
from pipeline.cache_folder import default_folder
from pipeline.digests import FOLDER, Digests
from pipeline.plan.paths import Paths
from pipeline.plan.plan import Plan, make_plan
from pipeline.plan.release_step import ReleaseStep
from pipeline.plan.step import Step
from pipeline.registry.load import Registry, load
from pipeline.registry.schema import Ssh
from pipeline.state import receipts
from pipeline.state.code import OwnCode, modules_of
from pipeline.state.key import Key
from pipeline.state.receipts import Difference
from pipeline.target import environment
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from pipeline.target.toolchain import Toolchains
from pipeline.variables import Variables
from stages.protocol.code import Code
from stages.protocol.launch import Launch
from stages.protocol.params import Uses

if TYPE_CHECKING:
    from pipeline.ssh.device import SshDevice


class Project:
    def __init__(self, registry: Registry, variables: Variables) -> None:
        self.target = Target.of(registry, variables.target).with_cross(variables.cross)
        self.registry, self.variables = registry.for_target(self.target.name), variables
        self.paths = Paths(registry.root, self.target.name)
        self.digests = Digests(self.paths.digests, lambda: self.cache.digests_path())
        self.servers = ForkServers()
        self.toolchains = Toolchains(self.target, self.digests, self.servers)
        self.device = self._ssh_device(self.target.ssh) if self.target.ssh else None

    def _ssh_device(self, ssh: Ssh) -> "SshDevice":
        from pipeline.ssh.device import SshDevice  # only a target that has `ssh` pays for these imports
        from pipeline.ssh.toolchain_lock import ToolchainLock

        lock = ToolchainLock(self.target, ssh, str(self.cache.folder))
        device = SshDevice(self.target, ssh, self.digests, self.toolchains, lock)
        if not self.target.cross:
            self.toolchains.remote = device.system
            if self.target.device == "CPU":  # its plan depends on the kind of processor
                with contextlib.suppress(KilnError):  # whatever needs the device meets the error again
                    self.target = replace(self.target, machine=device.system().machine)
        return device

    @classmethod
    def here(cls, variables: Variables) -> Self:
        return cls(load(Path.cwd()), variables)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.servers.close()
        if self.device:
            self.device.close()
        self.digests.save()

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.registry, self.target, self.variables)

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
        if step.params.uses in (Uses.NOTHING, Uses.DESCRIPTION):
            return toolchain
        return toolchain | {
            "libraries": self._code(step).libraries(toolchain["libraries"], step.params.uses is Uses.DEVICE)
        }

    def inputs(self, step: Step) -> dict[str, str]:
        return step.with_found_inputs(self.digests).inputs

    def key(self, step: Step) -> Key:
        if step.refusal:
            raise KilnError(step.refusal)
        inputs, toolchain = self.digests.of(self.inputs(step)), self.used_by(step, self.toolchains[step.params.uses])
        tuning = step.params.tuning.entries if step.params.tuning else {}
        key = Key(
            step.params.stage, self._code(step).fingerprint, inputs, step.values, toolchain, tuning, step.params.example
        )
        return self._narrowed(step, key, step.kernel_list) if step.kernel_list else key

    def _narrowed(self, step: Step, key: Key, output: str) -> Key:
        """Keeps in the key only the tuning of the step's own kernels, if its last run tells which those are."""
        receipt, kernel_list = receipts.read(self.paths.receipt(step.name)), step.outputs[output]
        if not receipt or not receipt.key or receipt.key.untuned() != key.untuned():
            return key
        is_intact = self.digests.of({output: kernel_list})[output] == receipt.outputs.get(output)
        return key.narrowed(kernel_list) if is_intact else key

    def written_by(self, step: Step, path: str) -> set[str]:
        """Names the files that the step is known to have written at `path`, as `own_files` takes them."""
        written = receipts.written(self.paths.receipt(step.name))
        names = {name.partition("/")[2] for name in written if "/" in name}
        is_listed = any(each == path and written.get(role, FOLDER) != FOLDER for role, each in step.outputs.items())
        if os.path.isfile(path) and (is_listed or self.digests.file(path) in written.values()):  # roles get renamed
            names.add(own_files.ITSELF)
        return names | own_files.of_release(path) if isinstance(step, ReleaseStep) else names

    def output_digests(self, step: Step) -> dict[str, str]:
        """A user's own file in a release does not make it stale, unless a loader could take it for one of ours."""
        if not isinstance(step, ReleaseStep):
            return self.digests.of(step.outputs)
        written = receipts.written(self.paths.receipt(step.name))
        return self.digests.of(step.outputs, lambda name: name in written or parts.shadowed_by(name, written))

    def differences(self, step: Step) -> Iterator[Difference]:
        """Says why a step is stale, given its inputs as they are now."""
        if step.on_request:
            yield Difference("receipt", "it runs whenever it is asked for")
            return
        receipt = receipts.read(self.paths.receipt(step.name))
        try:
            yield from receipts.differences(receipt, self.key(step), lambda: self.output_digests(step))
        except (KilnError, OSError) as error:
            yield Difference("receipt", str(error))

    def is_fresh(self, step: Step) -> bool:
        """Where there is no receipt, the inputs are left for the step's own thread to hash."""
        return os.path.exists(self.paths.receipt(step.name)) and next(self.differences(step), None) is None

    def edited_since(self, step: Step, key: Key) -> str | None:
        """Names what changed while a step ran. Its outputs could then be of either version, or of both."""
        if self.digests.of(self.inputs(step)) != key.inputs:
            return "an input"
        if OwnCode(self.digests).of(modules_of(step), self.target.cross).fingerprint != key.code:
            return "the stage's code"
        if (tinygrad := key.toolchain.get("tinygrad")) and tinygrad != fingerprint(self.toolchains.tinygrad_files()):
            return "tinygrad"
        return self.toolchains.upgraded() if key.toolchain else None

    def launch(self, uses: Uses) -> Launch:
        if uses is Uses.DEVICE and self.toolchains.remote:
            raise KilnError(f"this cannot run over ssh: choose a target of this machine, not {self.target.name}")
        if uses is Uses.DEVICE:
            return self.toolchains.device_launch()
        return environment.launch(self.target, own_python=uses is not Uses.TINYGRAD, uses_device=False)


def projects(registry: Registry, variables: Variables) -> list[Project]:
    """Returns a project for each chosen target, with only that target's models. The caller closes each, by `with`."""
    names = registry.target_names(variables.target)
    if len(names) == 1:
        return [Project(registry, variables)]
    return [Project(registry, msgspec.structs.replace(variables, target=name)) for name in names]
