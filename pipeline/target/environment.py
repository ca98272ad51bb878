"""The process in which a target's stages run. The caller's own tinygrad settings never reach it."""

import importlib.util
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import DeviceSpec
from pipeline.target import cross
from pipeline.target.target import Target
from stages.protocol.code import PACKAGES, ROOT

# What a stage needs from the machine, and which shapes no artifact.
PASSED_THROUGH = (
    *("PATH", "HOME", "LANG", "LC_ALL", "NETRC", "MODELKILN_HTTP_TIMEOUT"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "CUDA_PATH", "OCL_ICD_VENDORS", "RUSTICL_ENABLE"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES"),
)
_FIXED = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "OPENBLAS_NUM_THREADS": "1", "PARALLEL": "0"}
BASELINES = {"x86_64": "x86-64-v3", "arm64": "generic"}


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    env: tuple[tuple[str, str], ...]


def cpu_arch(target: Target) -> str:
    """As tinygrad spells it. Its own default is the builder's processor, whose code can crash another."""
    arch = (target.entry.arch if target.device == "CPU" else "") or target.dev.of("CPU").arch
    arch = arch or BASELINES.get(target.machine, "native")
    return arch if arch.split(",")[0] in (*BASELINES, "riscv64") and "," in arch else f"{target.machine},{arch}"


def cpu_spec(target: Target) -> DeviceSpec:
    return DeviceSpec("CPU", target.dev.of("CPU").renderer or "CLANG", cpu_arch(target))


def settings(target: Target) -> dict[str, str]:
    """tinygrad's settings for a target. They are part of every key."""
    if target.cross:
        return {"NUM_CPU_THREADS": "1"} | cross.settings(target)
    if "CPU" not in target.devices:
        return dict(target.env)
    cpu = cpu_spec(target)
    # The core count shapes kernels. It is CPU_COUNT before tinygrad 0.14.
    defaults = {"NUM_CPU_THREADS": "1", "CPU_COUNT": "1", "MODELKILN_CPU_ARCH": cpu.arch}
    return defaults | target.env | {"DEV": str(target.dev.with_specs([cpu]))}


def launch(target: Target, own_python: bool) -> Launch:
    python = sys.executable if own_python else target.python or sys.executable
    env = {name: os.environ[name] for name in PASSED_THROUGH if name in os.environ}
    if python == sys.executable and "PYTHONPATH" in os.environ:
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
    elif python != sys.executable and not os.access(python, os.X_OK):
        raise KilnError(f"the target {target.name} names the Python {python}, which is not there: correct its `python`")
    return Launch(_command(python, target.tinygrad), tuple((env | _FIXED | settings(target)).items()))


def launch_as_caller(defaults: dict[str, str]) -> Launch:
    """For want of a target: this Python's tinygrad, and the caller's own settings."""
    return Launch(_command(sys.executable, None), tuple((defaults | dict(os.environ)).items()))


def _command(python: str, tinygrad: Path | None) -> tuple[str, ...]:
    packages = dict.fromkeys(PACKAGES, ROOT)
    if ziglang := package_folder("ziglang"):
        packages["ziglang"] = os.path.dirname(ziglang)
    if tinygrad:
        packages["tinygrad"] = str(tinygrad)
    # -P, or a user's own stages.py could shadow the package.
    return (python, "-P", f"{ROOT}/stages/process/boot.py", json.dumps(packages))


def package_folder(name: str) -> str | None:
    package = importlib.util.find_spec(name)
    return os.path.dirname(package.origin) if package and package.origin else None
