"""Machine code for a processor must be the code that the toolchain names."""

from types import SimpleNamespace

import pytest
from tinygrad import Tensor, TinyJit

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.toolchain import Toolchain
from stages.compile import host_code


def test_a_gpus_jit_with_unstated_host_code_is_refused(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    jit = TinyJit(lambda x: (x + 1).realize())
    for _ in range(2):
        jit(Tensor([1.0, 2.0]).realize())
    (program,) = host_code.host_programs(jit)
    with pytest.raises(KilnError, match="retargetable: it still holds machine code"):
        host_code.check_retargetable(jit)

    def toolchain(dev):
        return Toolchain("", "AMD", "AMD", "gfx1200", "", {"DEV": dev}, {})

    host_code.check(jit, toolchain(f"AMD;CPU:CLANG:{program.arg.target.arch}"))
    host_code.check(SimpleNamespace(captured=SimpleNamespace(jit_cache=[])), toolchain("AMD"))
    for dev, named in (("AMD", "no processor"), ("AMD;CPU:CLANG:riscv64,generic", "riscv64,generic")):
        with pytest.raises(KilnError, match=f"host code: .* but its toolchain names {named}"):
            host_code.check(jit, toolchain(dev))
