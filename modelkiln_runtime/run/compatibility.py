"""Whether this machine can run what a toolchain built. Nothing here lets tinygrad go looking for devices."""

import atexit
import functools
import os
import shutil
import tempfile
import time
from pathlib import Path

import tinygrad
from tinygrad import Device, helpers

from .. import optional
from ..errors import KilnError, first_line
from ..format.devices import Dev, asks_for_mesa, device_name, facts_of
from ..format.tinygrad_tree import Tree
from ..format.toolchain import Toolchain, fingerprint, tinygrad_files
from . import host, older_trees

TREE = Tree(Path(tinygrad.__file__).parent)


@functools.cache
def _own_fingerprint() -> str:
    return fingerprint(tinygrad_files(os.path.dirname(tinygrad.__file__)))


def tinygrad_problem(toolchain: Toolchain) -> str | None:
    if _own_fingerprint() == toolchain.tinygrad:
        return None
    return TREE.age_problem or (
        f"it was built with another tinygrad ({toolchain.tinygrad[:12]}) than the one in "
        f"{os.path.dirname(tinygrad.__file__)} ({_own_fingerprint()[:12]}): rebuild it with this one"
    )


def choice_problem(toolchain: Toolchain) -> str | None:
    """Whether `DEV` asks for what the artifacts were built for."""
    dev = Dev.parse(os.environ.get("DEV", ""))
    if (chosen := dev.default.name) not in ("", toolchain.device, TREE.old_names.get(toolchain.device)):
        return (
            f"it was built for another device, {toolchain.hardware}, and DEV chooses {chosen}: "
            f"set DEV={toolchain.device}, or build it for this machine's target"
        )
    if asks_for_mesa(toolchain.env) and not asks_for_mesa(os.environ):
        settings = " ".join(f"{name}='{value}'" for name, value in TREE.settings({"DEV": str(toolchain.dev)}).items())
        return f"its kernels are Mesa's, which tinygrad would take for Qualcomm's: set {settings}"
    if toolchain.dev.names_qualcomm and asks_for_mesa(os.environ):
        return "its kernels are Qualcomm's, which tinygrad would take for Mesa's: leave IR3 out of DEV"
    return None


def device_problem(toolchain: Toolchain) -> str | None:
    try:
        return choice_problem(toolchain) or why_absent(toolchain)
    except KilnError as error:
        return str(error)


def why_absent(toolchain: Toolchain) -> str | None:
    """Why this is a machine of another kind. Opens the devices: one that is here and will not open is an error."""
    built = f"it was built for another device, {toolchain.hardware}"
    advice = "build it for this machine's target"
    if toolchain.processor and toolchain.device != "CPU":
        built += f" with code for the processor {toolchain.processor}"
    if toolchain.processor.split(",")[0] not in ("", host.machine()):
        return f"{built}, and this processor is {host.machine()}: {advice}"
    if (features := host.cpu_features()) and (lacking := sorted(set(toolchain.cpu_features) - set(features))):
        return f"{built}, and this processor lacks {', '.join(lacking)}: {advice}"
    for device in toolchain.devices:
        try:
            open_device(device)
        except Exception as error:  # drivers raise anything
            failure = f"{device} cannot be opened here ({first_line(error)})"
            if device_name(device) == "CPU" or os.path.exists(facts_of(device).node):
                raise KilnError(str(error) if isinstance(error, KilnError) else failure) from error
            return f"{built}, and {failure}: run it there, or {advice}"
        if device == toolchain.device != "CPU" and (arch := arch_of(device)) != toolchain.arch.split(",")[0]:
            return f"{built}, and this one is {arch}: {advice}"
    return None


def arch_of(device: str) -> str:
    """Gives only the device's name if the tinygrad does not tell more. The selftests then find a wrong GPU."""
    opened = Device[device]
    # An OpenCL device's `arch` is the list of its extensions.
    return str(getattr(opened, "device_name", None) or getattr(opened, "arch", None) or device).split(",")[0]


@functools.cache
def accept_present_names() -> None:
    """Lets a tinygrad that has another name for a device take the one that targets and manifests use."""
    if names := TREE.old_names:
        older_trees.rename_devices(names)


@optional.way("local firmware")
def prefer_local_firmware() -> None:
    from ..fast import firmware

    firmware.prefer_local()


@functools.cache
def open_device(device: str) -> float:
    """Returns the time of its first opening, by `time.monotonic`."""
    accept_present_names()
    if device_name(device) == "CPU":
        _choose_clang()
    if facts_of(device).needs_firmware:
        prefer_local_firmware()
    Device[device]
    return time.monotonic()


@functools.cache
def _choose_clang() -> None:
    """tinygrad reads `CC` once and remembers it, so the caller's own value can be put back."""
    (clang, *words), own = host.find_clang(), os.environ.get("CC")
    if words:  # only ziglang's needs a script, which a process that is killed leaves behind
        folder = tempfile.mkdtemp(prefix="modelkiln-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        clang = host.write_clang_shim(Path(folder))
    os.environ["CC"] = clang
    helpers.getenv.cache_clear()  # type: ignore[attr-defined]
    helpers.getenv("CC", "clang")
    if own is None:
        del os.environ["CC"]
    else:
        os.environ["CC"] = own
