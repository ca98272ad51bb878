"""Everything that a native build replaces in tinygrad. A cross-build's fake devices add theirs in emulate/.

The runtime, which ships without this package, replaces two more things: `fetch_fw`, so that an eGPU takes the device's
own firmware (fast/firmware.py), and `Device._canonicalize`, where a device had another name (run/compatibility.py).
The core works without this package too, and only watches the public `Tensor.contiguous` (compile/runner.py).

A patch names what it replaces as "module:attribute". Where generations of tinygrad keep that in different places,
it names each place, and the first that exists is used. No file of the tree is ever changed.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from modelkiln_runtime.errors import KilnError

_READER = "modelkiln_runtime.run.onnx_reader:onnx"


class Missing(KilnError):
    """This tinygrad has nothing that the patch could replace."""


class Patch:
    def __init__(self, *places: str) -> None:
        self._places = places

    def _find(self) -> tuple[Any, str]:
        for place in self._places:
            module, _, path = place.partition(":")
            *parents, name = path.split(".")
            with suppress(ImportError, AttributeError):
                owner = importlib.import_module(module)
                for parent in parents:
                    owner = getattr(owner, parent)
                getattr(owner, name)
                return owner, name
        raise Missing(f"this tinygrad has no {self._places[-1].partition(':')[2]}")

    def exists(self) -> bool:
        with suppress(Missing):
            return bool(self._find())
        return False

    @property
    def current(self) -> Any:
        return getattr(*self._find())

    def set(self, value: Any) -> None:
        """Replaces it for the rest of the process."""
        setattr(*self._find(), value)

    @contextmanager
    def replaced(self, value: Any) -> Iterator[None]:
        original = self.current
        self.set(value)
        try:
            yield
        finally:
            self.set(original)

    def wrapped(self, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        """Replaces a function for a while. The wrapper gets the original as its first argument."""
        original = self.current
        return self.replaced(lambda *arguments, **options: wrapper(original, *arguments, **options))


# The cache of binaries. The lookup moved to the renderer's module after 0.14.
CACHE_FILE = Patch("tinygrad.helpers:CACHEDB")
GET_BINARY = Patch("tinygrad.device:diskcache_get", "tinygrad.renderer:diskcache_get")
PUT_BINARY = Patch("tinygrad.device:diskcache_put", "tinygrad.renderer:diskcache_put")

# Builds with textures.
LATE_RULES = Patch("tinygrad.codegen:pm_cast_float_alu")  # the first to run once textures are chosen, and types fixed
CONDITIONS = Patch("tinygrad.uop.ops:UOp.bool_slice")  # the truth values behind a node, since 0.14
HAS_OPERATION = Patch("tinygrad.uop.ops:UOp.op_in_backward_slice_with_self")

# Relinking: the calls that a JIT runs only once are held back, and constants are read during its capture.
PRUNE = Patch("tinygrad.engine.jit:prune_linear")  # this and the next are used since April 2026
RUN_CAPTURED = Patch("tinygrad.engine.jit:CapturedJit.__call__")
RUN_ITEM = Patch("tinygrad.engine.realize:ExecItem.run")  # this is used for older trees
READ_CONSTANT = Patch(f"{_READER}._to_python_const", f"{_READER}.to_python_const")

# The kernel cache and kernel options.
LOWER_ALL = Patch("tinygrad.codegen.compile:lower_and_compile", "tinygrad.engine.realize:lower_and_compile")
LOWER_ONE = Patch("tinygrad.codegen:do_to_program", "tinygrad.engine.realize:get_program")  # for older trees
LOWER_EACH = Patch("tinygrad.engine.jit:compile_linear")  # from April 2026, it calls that for each kernel of a JIT
NAME_COUNTER = Patch(
    "tinygrad.codegen.opt.postrange:Scheduler.kernel_cnt", "tinygrad.codegen.opt.kernel:Kernel.kernel_cnt"
)
REWRITE = Patch("tinygrad.uop.ops:RewriteContext.unified_rewrite")
OPERATORS = Patch(f"{_READER}.onnx_ops")  # cuda/tape.py records their calls

# tinygrad's own search.
NEXT_OPTIONS = Patch("tinygrad.codegen.opt.search:get_kernel_actions")
TIME_CANDIDATE = Patch("tinygrad.codegen.opt.search:_time_program")
OPTION = Patch("tinygrad.codegen.opt.search:Opt")
OPTION_KINDS = Patch("tinygrad.codegen.opt.search:OptOps")

# sptg: a JIT's calls are kept as they were before HCQ2 packed them into a device's commands.
LOWER_JIT = Patch("tinygrad.engine.jit:jit_lower")
PACK_CALLS = Patch("tinygrad.codegen.compile:hcq_compile", "tinygrad.engine.realize:hcq_compile")

# Validation fills new memory with NaN.
ALLOCATE = Patch("tinygrad.device:Buffer.allocate")

# A quick start.
PATTERN_CODE = Patch("tinygrad.uop.upat:_get_code")
CPU_PROGRAMS = Patch("tinygrad.runtime.ops_cpu:do_to_program")

# Repeatable binaries from Mesa.
COMPILE_IR3 = Patch("tinygrad.runtime.support.compiler_mesa:IR3Compiler.compile")
