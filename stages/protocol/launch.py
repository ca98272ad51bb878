"""How a fork server is started, here or on a device. The caller's own tinygrad settings never reach it."""

import importlib.util
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# What a stage needs from the machine, and which shapes no artifact.
PASSED_THROUGH = (
    *("PATH", "HOME", "LANG", "LC_ALL", "NETRC", "MODELKILN_HTTP_TIMEOUT", "MODELKILN_TOKENS", "MODELKILN_DEVICE_ROOT"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "CUDA_PATH", "OCL_ICD_VENDORS", "RUSTICL_ENABLE"),
    *("MODELKILN_CORES", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES"),
)
# A target's own Python takes these from ours, so it need not install them. None is built for one version of Python.
_LENT = ("ziglang", "onnx_ir", "typing_extensions")
_FIXED = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "OPENBLAS_NUM_THREADS": "1", "PARALLEL": "0"}


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    env: tuple[tuple[str, str], ...]


def server_launch(python: str, packages: Mapping[str, str], bytecode: str, settings: Mapping[str, str]) -> Launch:
    """`packages` names the folder that holds each of ours, and tinygrad's unless it is that Python's own.

    `bytecode` is the only folder in which the process keeps any.
    """
    env = {name: os.environ[name] for name in PASSED_THROUGH if name in os.environ}
    return Launch(server_command(python, packages, bytecode), tuple({**env, **_FIXED, **settings}.items()))


def server_command(python: str, packages: Mapping[str, str], bytecode: str) -> tuple[str, ...]:
    for name in _LENT:
        if (found := importlib.util.find_spec(name)) and found.origin:
            packages = {**packages, name: str(Path(found.origin).parents[bool(found.submodule_search_locations)])}
    # -P, or a user's own stages.py could shadow the package.
    return (python, "-B", "-P", f"{packages['stages']}/stages/process/boot.py", json.dumps(packages), bytecode)


def package_folder(name: str) -> str | None:
    package = importlib.util.find_spec(name)
    return os.path.dirname(package.origin) if package and package.origin else None
