"""A retargetable file holds source, which only the compiler that it was written for can take."""

import pytest

from modelkiln_runtime.errors import KilnError
from stages.accelerate import retargeting


def test_c_is_not_left_for_a_car_that_expects_llvm(monkeypatch):
    monkeypatch.setenv("HCQ_RUNTIME_DEV", "CPU:LLVM:arm64,generic")
    retargeting.look()
    monkeypatch.setenv("HCQ_RUNTIME_DEV", "CPU:CLANG:arm64,generic")
    with pytest.raises(KilnError, match="set HCQ_RUNTIME_DEV"):
        retargeting.look()
