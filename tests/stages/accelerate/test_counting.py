"""Kernels are counted in each form that a JIT has had, and a form that is not known gives no count."""

from types import SimpleNamespace

import pytest

from modelkiln_runtime.errors import KilnError
from stages.accelerate.counting import count_kernels, launches_of
from stages.protocol.validate import Launch


def node(op, *sources, arg=None):
    return SimpleNamespace(op=SimpleNamespace(name=op), src=sources, arg=arg)


def program(name, **info):
    return node("CALL", node("PROGRAM", node("SINK", arg=SimpleNamespace(name=name))), arg=SimpleNamespace(**info))


def jit(*calls):
    return SimpleNamespace(captured=SimpleNamespace(_linear=node("LINEAR", *calls)))


@pytest.mark.parametrize("field", ["aux", "hcq"])  # in sunnypilot's tinygrad, and in openpilot's newest
def test_the_kernels_that_a_host_program_submits_count_and_its_copies_do_not(field):
    names = ("\x1b[33mcopy       4 KB,     AMD <- NPY\x1b[0m", "E_4", "r_8_8", "r_8_8")
    submit = program("hcq_submit", **{field: SimpleNamespace(kernels=[("AMD", name) for name in names])})
    assert count_kernels(jit(node("CALL", node("STORE")), node("AFTER", submit), program("E_2"))) == 4


@pytest.mark.parametrize(
    "unknown",
    [
        jit(program("E_2"), node("CALL", node("NATIVE"))),
        jit(program("E_2"), program("hcq_submit", renamed=object())),
        jit(program("E_2"), program("submit", hcq=SimpleNamespace(launches=["E_4"]))),
        SimpleNamespace(captured=SimpleNamespace(jit_cache=[SimpleNamespace(prg=object())])),
    ],
)
def test_a_call_that_is_not_understood_gives_no_count(unknown):
    with pytest.raises(KilnError, match="cannot be counted"):
        count_kernels(unknown)


def test_gated_texture_reads_are_counted_in_a_kernel_that_has_only_its_source():
    source = """kernel void by_hand(read_only image2d_t a) {
      float4 val0 = read_imagef(a, smp, at); float4 val1 = read_imagef(a, smp, next);
      float4 val2 = (inside?read_imagef(a, smp, far):zero);
      out[0] = (inside?val1.x:0.0f) + (inside?val1.y:0.0f) + val0.x; }"""
    (call := program("by_hand")).src[0].src += (node("SOURCE", arg=source),)
    assert launches_of(jit(call)) == [Launch("by_hand", None, None, gated_reads=2)]
