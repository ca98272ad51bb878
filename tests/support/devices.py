"""The devices, compilers and emulators that some tests need, and skip without. .ci/install-system provides most."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from modelkiln_runtime.run import host
from pipeline.target.environment import BASELINES
from tests.support.kiln import SHORT_PROBE

# A cross-build for this machine's own processor, which can meet its device at once.
HERE = {"extends": "cpu", "cross": True, "arch": f"{host.machine()},{BASELINES[host.machine()]}"}
_SCRIPT = f'#!/bin/sh\nexport PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(str(SHORT_PROBE))}\n'

ARM64 = Path("/opt/modelkiln/arm64")
PYTHON_3_13 = Path("/opt/modelkiln/python3.13")
RUSTICL = Path("/opt/modelkiln/rusticl/usr/lib/x86_64-linux-gnu")

_HAS_PYOPENCL = importlib.util.find_spec("pyopencl") is not None
needs_opencl = pytest.mark.skipif(
    not (_HAS_PYOPENCL and Path("/etc/OpenCL/vendors/pocl.icd").exists()), reason="needs pyopencl and PoCL"
)
needs_rusticl = pytest.mark.skipif(not (_HAS_PYOPENCL and RUSTICL.exists()), reason="needs pyopencl and Rusticl")
needs_qemu = pytest.mark.skipif(not (shutil.which("qemu-aarch64") and ARM64.exists()), reason="needs qemu and a Python")
needs_python_3_13 = pytest.mark.skipif(not PYTHON_3_13.exists(), reason="needs a second Python")
needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("nvidia"), reason="needs the cuda extra")
needs_cxx = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
needs_mesa = pytest.mark.skipif(not importlib.util.find_spec("tinymesa"), reason="needs the qcom extra")


def _has_gpu():
    return (
        shutil.which("nvidia-smi")
        and "GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    )


needs_gpu = pytest.mark.skipif(not _has_gpu(), reason="needs an NVIDIA GPU")


def arm64_python():
    return ["qemu-aarch64", "-cpu", "cortex-a76", "-L", str(ARM64), str(ARM64 / "usr/bin/python3.11")]


def foreign_python(root, path):
    """Makes `path` an executable that runs the Python unpacked in `root`, and that is also its `sys.executable`."""
    if root == ARM64:
        qemu, *arguments = arm64_python()
        command = [qemu, "-0", path, *arguments]
    else:  # under its own, newer C library
        libraries = root / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
        loader = [next(libraries.glob("ld-linux*")), "--library-path", libraries, "--argv0", path]
        command = [
            f"LIBC_PATH={libraries}/libc.so.6",
            f"M_PATH={libraries}/libm.so.6",
            *loader,
            root / "usr/bin/python3",
        ]
    path.write_text(f'{_SCRIPT}exec env PYTHONHOME={root}/usr {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return str(path)


def rusticl_python(folder):
    """This Python under the newer C library that Rusticl needs, as an executable that stages are also started with."""
    settings = {
        "RUSTICL_ENABLE": "llvmpipe",
        "OCL_ICD_VENDORS": RUSTICL / "libRusticlOpenCL.so.1",
        "LIBC_PATH": RUSTICL / "libc.so.6",
        "M_PATH": RUSTICL / "libm.so.6",
    }
    python = folder / "bin/python"
    python.parent.mkdir(parents=True)
    (folder / "lib").symlink_to(Path(sysconfig.get_path("purelib")).parents[1])
    (folder / "pyvenv.cfg").write_text(f"home = {sys.base_prefix}/bin\n")
    command = [
        *("env", *(f"{name}={value}" for name, value in settings.items())),
        *(RUSTICL / "ld-linux-x86-64.so.2", "--library-path", RUSTICL, "--argv0", python),
        os.path.realpath(sys.executable),
    ]
    python.write_text(f'{_SCRIPT}exec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    return str(python)
