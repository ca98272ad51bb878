"""Trees that are made by altering a copy of the installed tinygrad 0.14.0.

The tinygrads that forks run today are newer than any release, and CI cannot have them. Two of these imitate what
their sources show of their interfaces. They do not imitate their schedulers, their kernels or their drivers.
"""

import importlib.util
import re
import shutil
from pathlib import Path

# A name that is changed throughout the copy still works inside it, and is gone for everybody else.
_GONE_SOON_AFTER = {
    "_copyin": "_upload",
    "_copyout": "_download",
    "_as_buffer": "_host_view",
    "NOLOCALS": "NO_WORK_GROUPS",
    "NUM_CPU_THREADS": "CPU_THREADS",
    "GraphRunner": "BatchRunner",
    "optimize_local_size": "time_local_size",
}
_GONE_LATER = {
    "uop_refcount": "node_count",
    "is_initialized": "has_storage",
    "compile_linear": "compile_calls",
    "lower_and_compile": "lower_calls",
}
_COPIES_REFUSE = """
def _refuse(*arguments): raise NotImplementedError("copies are calls of a schedule")
Allocator._copyin = Allocator._copyout = _refuse
"""
_COMPILE_MODULE = """
from tinygrad.engine import realize
compile_linear, lower_and_compile = realize.compile_calls, realize.lower_calls
realize.lower_calls = lambda linear: lower_and_compile(linear)
"""


def copy_renaming(folder, renamed):
    installed = Path(importlib.util.find_spec("tinygrad").origin).parent
    package = shutil.copytree(installed, folder / "tinygrad", ignore=shutil.ignore_patterns("__pycache__", "assets"))
    for file in package.rglob("*.py") if renamed else ():
        if "autogen" not in file.parts:
            file.write_text(re.sub(rf"\b({'|'.join(renamed)})\b", lambda name: renamed[name[0]], file.read_text()))
    return package


def append(file, text):
    with file.open("a") as opened:
        opened.write(f"\n{text}\n")


def patched(folder):
    """As forks patch it: another choice among kernel options, which also changes its compiler's files."""
    heuristic = copy_renaming(folder, {}) / "codegen/opt/heuristic.py"
    source, count = re.subn(r'(getenv\("MV", *)1', r"\g<1>0", heuristic.read_text())
    assert count
    heuristic.write_text(source)
    append(folder / "tinygrad/helpers.py", "FORK = 'ours'")
    return folder


def without_copies(folder):
    """As StarPilot's: an allocator cannot copy, and some settings are gone."""
    append(copy_renaming(folder, _GONE_SOON_AFTER) / "device.py", _COPIES_REFUSE)
    return folder


def bytes_only(folder):
    """As openpilot's newest: besides, a Buffer has no dtype, and the compiler's entry points have moved."""
    package = copy_renaming(folder, _GONE_SOON_AFTER | _GONE_LATER)
    append(package / "device.py", _COPIES_REFUSE)
    (package / "codegen/compile.py").write_text(_COMPILE_MODULE)
    shutil.copy(Path(__file__).with_name("bytes_only.py"), package)
    append(package / "__init__.py", "import tinygrad.bytes_only, tinygrad.codegen.compile")
    return folder


ALTERED = {"patched": patched, "without-copies": without_copies, "bytes-only": bytes_only}
