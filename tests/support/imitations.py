"""Trees that are made by altering a copy of the installed tinygrad 0.14.0.

The tinygrads that forks run today are newer than any release, and CI cannot have them. `bytes_only` imitates what
their sources show of their interfaces. It does not imitate their schedulers, their kernels or their drivers.
"""

import importlib.util
import re
import shutil
from pathlib import Path

from tests.support.kiln import copy_code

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
    "TRACEMETA": "NAME_ORIGINS",
    "PythonAllocator": "HostAllocator",
    "to_elf": "_as_elf",
    "graph_split_rewrite": "split_into_batches",
}
_AXIS_TYPES_GONE = "GROUP_REDUCE|REDUCE|UNROLL|THREAD"
_COPIES_REFUSE = """
def _refuse(*arguments): raise NotImplementedError("copies are calls of a schedule")
Allocator._copyin = Allocator._copyout = _refuse
"""
_COMPILE_MODULE = """
from tinygrad.engine import realize
compile_linear, _lower = realize.compile_calls, realize.lower_calls
def lower_and_compile(linear, verbose=True): return _lower(linear)
realize.lower_calls = lambda linear: lower_and_compile(linear, verbose=False)
"""


def copy_renaming(folder, renamed):
    installed = Path(importlib.util.find_spec("tinygrad").origin).parent
    package = copy_code(installed, folder / "tinygrad", "assets")
    for file in package.rglob("*.py") if renamed else ():
        if "autogen" not in file.parts:
            source, count = re.subn(rf"\b({'|'.join(renamed)})\b", lambda name: renamed[name[0]], file.read_text())
            if count:  # the others keep their bytecode
                file.write_text(source)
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


def bytes_only(folder):
    """As openpilot's newest. Besides the above, much has moved, and bytes_only.py changes Buffers and the JIT."""
    package = copy_renaming(folder, _GONE_SOON_AFTER | _GONE_LATER)
    append(package / "device.py", _COPIES_REFUSE)
    _move_host_allocator(package)
    _move_binary_cache(package)
    _move_scheduler(package)
    _rename_axis_types(package)
    _edit(package / "helpers.py", r'("NAME_ORIGINS", )1', r"\g<1>0")
    _edit(package / "uop/__init__.py", r"(  PYLITERAL = auto\(\))", r"\1; EXTERN = auto(); ALLOC = auto()")
    _edit(package / "uop/ops.py", r"(case Ops.BUFFER)(:| \| Ops.PARAM:)", r"\1 | Ops.EXTERN | Ops.ALLOC\2")
    _edit(package / "uop/ops.py", r"is (Ops.BUFFER)(: return self.arg.device)", r"in (\1, Ops.EXTERN, Ops.ALLOC)\2")
    _edit(package / "uop/ops.py", r"(  volatile: bool = False\n)", r"\1  buffer: Any = None\n")
    _edit(package / "uop/ops.py", r"if _buffer is not None:", 'if (_buffer := getattr(arg, "buffer", None)):')
    _edit(package / "engine/realize.py", r"ast\._as_elf\(\)", "TinyELF.from_program(ast)")
    _edit(package / "engine/realize.py", r"(from tinygrad.renderer import Estimates)", r"\1, TinyELF")
    _edit(package / "engine/realize.py", r"ast, Device\[(.*)\]\.renderer", r"ast, Device.renderer_for(\1)")
    _edit(package / "engine/jit.py", r"held_bufs = set\(buffers\)", "held_bufs = allocated_in(big_linear)")
    _edit(package / "engine/jit.py", r"CapturedJit\(ret, linear, (.*)\)", r"CapturedJit(ret, *linear, \1, {})")
    (package / "codegen/compile.py").write_text(_COMPILE_MODULE)
    shutil.copy(Path(__file__).with_name("bytes_only.py"), package)
    append(package / "__init__.py", "import tinygrad.codegen.compile, tinygrad.bytes_only")
    return folder


def _edit(file, pattern, replacement):
    source, count = re.subn(pattern, replacement, file.read_text())
    assert count, f"{file} has no {pattern}"
    file.write_text(source)


def _edit_all(package, pattern, replacement):
    for file in package.rglob("*.py"):
        if "autogen" not in file.parts and re.search(pattern, file.read_text()):
            _edit(file, pattern, replacement)


def _move_host_allocator(package):
    home, definition = package / "runtime/ops_python.py", r"class HostAllocator.*\n(?:  .*\n)+"
    allocator = re.search(definition, home.read_text())[0]
    append(package / "device.py", f"from tinygrad.helpers import cpu_profile\n{allocator}")
    _edit(home, definition, "from tinygrad.device import HostAllocator\n")


def _move_binary_cache(package):
    """A compiler looks its binaries up through the renderer's module, where TinyELF is too."""
    _edit(package / "device.py", r"diskcache_get, diskcache_put, ", "")
    _edit(package / "device.py", r"diskcache_(get|put)\(", r'importlib.import_module("tinygrad.renderer").\g<0>')
    imports = "from tinygrad.helpers import diskcache_get, diskcache_put\nfrom tinygrad.device import TinyELF"
    append(package / "renderer/__init__.py", imports)


def _move_scheduler(package):
    shutil.rmtree(package / "schedule/__pycache__", ignore_errors=True)
    for file in (package / "schedule").iterdir():
        file.rename(package / "codegen" / file.name.replace("__init__", "scheduling"))
    (package / "schedule").rmdir()
    _edit_all(package, r"tinygrad\.schedule\.", "tinygrad.codegen.")
    _edit_all(package, r"tinygrad\.schedule\b", "tinygrad.codegen.scheduling")


def _rename_axis_types(package):
    _edit_all(package, rf"\bAxisType\.({_AXIS_TYPES_GONE})\b", r"AxisType.FORMER_\1")
    _edit(package / "uop/ops.py", rf"\b({_AXIS_TYPES_GONE}) = auto", r"FORMER_\1 = auto")


ALTERED = {"patched": patched, "bytes-only": bytes_only}
