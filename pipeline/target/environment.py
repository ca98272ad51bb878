"""A target's settings for tinygrad, and the process in which its stages run on this machine."""

import os
import sys

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import Dev, DeviceSpec
from modelkiln_runtime.format.tinygrad_tree import HOST_SETTING
from modelkiln_runtime.format.toolchain import Toolchain
from pipeline.cache_folder import default_folder
from pipeline.registry.targets import BUILT_IN
from pipeline.target import cross
from pipeline.target.target import Target
from stages.protocol.code import PACKAGES, ROOT
from stages.protocol.launch import Launch, server_command, server_launch

_OURS = dict.fromkeys(PACKAGES, ROOT)
# The number of threads shapes kernels, so it may not be the builder's own. Until July 2026 it is CPU_COUNT, and they
# run side by side, on however many cores there are. Since then they run one after another.
_THREADS = {"NUM_CPU_THREADS": "1", "CPU_COUNT": "8"}
BASELINES = {"x86_64": "x86-64-v3", "arm64": "generic"}


def _stated_cpu(target: Target) -> DeviceSpec:
    """A target may name the processor's compiler and architecture in DEV or, as openpilot does, in a second setting."""
    if target.dev.lists("CPU"):
        return target.dev.of("CPU")
    return Dev.parse(target.env.get(HOST_SETTING, "")).of("CPU")


def cpu_arch(target: Target) -> str:
    """Spelt as tinygrad does. tinygrad's default is the builder's processor, whose code can crash another."""
    arch = (target.entry.arch if target.device == "CPU" else "") or _stated_cpu(target).arch
    arch = arch or BASELINES.get(target.machine, "native")
    return arch if arch.split(",")[0] in (*BASELINES, "riscv64") and "," in arch else f"{target.machine},{arch}"


def cpu_spec(target: Target) -> DeviceSpec:
    return DeviceSpec("CPU", _stated_cpu(target).renderer or "CLANG", cpu_arch(target))


def settings(target: Target) -> dict[str, str]:
    """tinygrad's settings for a target. They are part of every key."""
    if target.cross:
        return _THREADS | cross.settings(target)
    if "CPU" not in target.devices:
        return dict(target.env)
    cpu = cpu_spec(target)
    defaults = _THREADS | {"MODELKILN_CPU_ARCH": cpu.arch}
    return defaults | target.env | {"DEV": str(target.dev.with_specs([cpu]))}


def launch(target: Target, own_python: bool, uses_device: bool = True) -> Launch:
    """A step that uses no device gets only as much of the target's `env` as its key holds."""
    python = sys.executable if own_python else target.python or sys.executable
    env = {}
    if python == sys.executable and "PYTHONPATH" in os.environ:
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
    elif python != sys.executable and not os.access(python, os.X_OK):
        raise KilnError(f"the target {target.name} names the Python {python}, which is not there: correct its `python`")
    tinygrad = {"tinygrad": str(target.tinygrad)} if target.tinygrad else {}
    given = settings(target)
    if not uses_device and python == sys.executable:
        given = {name: value for name, value in given.items() if name not in target.env or _is_harmless(name)}
    return server_launch(python, _OURS | tinygrad, _bytecode(), env | given)


def for_another_python(target: Target) -> dict[str, str]:
    """The settings that a target's own Python gets in every step, because it may need them just to start."""
    is_another = target.python not in (None, sys.executable)
    return {name: value for name, value in target.env.items() if is_another and not _is_harmless(name)}


def _is_harmless(setting: str) -> bool:
    """Whether it is known to matter only to a device. Passing those on lets one server run all kinds of step."""
    return setting.startswith("MODELKILN_") or any(setting in entry.env for entry in BUILT_IN.values())


def launch_for(tools: Toolchain) -> Launch:
    """Serves a release that has no target here."""
    return launch_as_caller(tools.env if tools.cross else {"DEV": str(tools.dev)})


def launch_as_caller(defaults: dict[str, str]) -> Launch:
    """Serves where there is no target, with this Python's tinygrad and the caller's own settings."""
    return Launch(server_command(sys.executable, _OURS, _bytecode()), tuple((defaults | dict(os.environ)).items()))


def _bytecode() -> str:
    return f"{default_folder()}/bytecode"
