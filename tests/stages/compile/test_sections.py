"""A deep graph reaches tinygrad in sections, so that its work grows no faster than the graph."""

import numpy as np
import pytest
from tinygrad import Context, Tensor
from tinygrad.uop.ops import UOp

from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.format.toolchain import Toolchain
from stages.accelerate import counting, jit_calls, patches, textures
from stages.metadata import component
from stages.prepare import sections, stage
from stages.protocol.compile import NetworkFiles, Prepare
from stages.protocol.metadata import ReadComponent
from stages.protocol.params import File, Record
from stages.protocol.rewriting import Rewrite, Rewriting
from tests.support.exported_graphs import case_of, integers
from tests.support.graph_process import compiled
from tests.support.graph_verdicts import write_case

CONV = "Conv<pads = [1, 1, 1, 1]>"
BLOCKS = {  # each leads from {x} to {y}
    "chain": f"c# = {CONV}({{x}}, w#) {{y}} = Tanh(c#)",
    "residual": f"c# = {CONV}({{x}}, w#) t# = Tanh(c#) {{y}} = Add({{x}}, t#)",
    "normalised": "n# = LayerNormalization({x}, w#) p# = MatMul(n#, w#) {y} = Add({x}, p#)",
    "one_weight": f"c# = {CONV}({{x}}, w0) {{y}} = Tanh(c#)",
    "input_read_again": f"c# = {CONV}({{x}}, w#) {{y}} = Mul(c#, x)",
}
REWRITINGS = {
    "plain": Rewriting(),
    "stored": Rewriting((Rewrite.STORE_IMAGES, Rewrite.STORE_OPERANDS)),
    "textures": Rewriting(textures=True),
}


@pytest.fixture(autouse=True)
def _compiler(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])


def deep(block, depth):
    """Its output is a view, which must not be left as a view of what a section stored."""
    shape = "4,4" if block == "normalised" else "4,4,3,3"
    weights = ", ".join(f"float[{shape}] w{number}" for number in range(depth))
    values = ["x", *(f"v{number}" for number in range(depth))]
    nodes = (BLOCKS[block].replace("#", str(at)).format(x=values[at], y=values[at + 1]) for at in range(depth))
    end = f"{integers(one=[1], two=[2])} y = Slice({values[-1]}, one, two, one)"
    return case_of(17, f"float[1,4,4,4] x, {weights}", " ".join((*nodes, end)))


def built(folder, case, rewriting, shortest):
    """Gives the most nodes in one schedule, and what must not depend on the sections."""
    source, normalized = File(write_case(folder, *case)), File(folder / "normalized")
    interface, signature = Record(folder / "interface", Interface), Record(folder / "signature", Signature)
    network, sizes, realize = NetworkFiles(source, File(folder / "parts"), signature), [], Tensor.realize

    def counted(*tensors, **options):
        sizes.append(len(UOp.sink(*(each.uop for each in tensors)).toposort()))
        return realize(*tensors, **options)

    with pytest.MonkeyPatch.context() as patch, Context(IMAGE=int(rewriting.textures), OPENPILOT_HACKS=1):
        patch.setattr(sections, "SHORTEST_SECTION", shortest)
        patch.setattr(Tensor, "realize", counted)
        outputs = File(folder / "metadata"), interface, signature, normalized
        component.run(ReadComponent("network", source, (), {}, *outputs), None)
        stage.run(Prepare(source, normalized, signature, rewriting, None, network.parts), None)
        unit = compiled(network, False, Toolchain("", "CPU", "CPU", "", "", {}, {}))
    buffers = (node for node in jit_calls.linear_of(unit.jit).toposort() if node.op.name == "BUFFER" and node.device)
    memory, result = sum(node.buffer.nbytes for node in buffers), unit.run(case[1])["y"]
    assert np.allclose(result, case[2]["y"], 1e-3, 1e-3)
    return max(sizes), (sorted(map(repr, counting.launches_of(unit.jit))), memory, result.tobytes())


@pytest.mark.parametrize(
    ("block", "rewriting", "is_divided"),
    [
        ("residual", "plain", True),
        ("residual", "stored", True),
        ("chain", "textures", True),
        ("normalised", "textures", True),
        ("residual", "textures", False),  # the sum reads the convolution's texture, so a section would add a kernel
        ("one_weight", "textures", False),
        ("input_read_again", "plain", False),
    ],
)
def test_sections_bound_each_schedule_and_change_nothing_else(tmp_path, block, rewriting, is_divided):
    case, rewriting = deep(block, 8), REWRITINGS[rewriting]
    whole, expected = built(tmp_path / "whole", case, rewriting, 100)
    largest, found = built(tmp_path / "sections", case, rewriting, 2)
    assert found == expected
    assert largest < whole / 2 if is_divided else largest == whole


def test_the_graph_behind_a_padded_texture_is_not_listed():
    def listed(depth):
        sizes, toposort, image = [], UOp.toposort, Tensor.empty(1, 4, 4, depth)

        def counted(node, gate=None, enter_calls=True):
            sizes.append(len(found := toposort(node, gate, enter_calls)) * (enter_calls and not gate))
            return found

        with pytest.MonkeyPatch.context() as patch, Context(IMAGE=1, OPENPILOT_HACKS=1, SCACHE=0):
            for _ in range(depth):
                image = (image + image.conv2d(Tensor.empty(4, 4, 3, 3), padding=1)).relu()
            patch.setattr(UOp, "toposort", counted)
            kernels = [call.src[0].key for call in image.schedule_linear().src]
        return sum(size for size in sizes if size > 100), kernels

    before, kernels = listed(13)
    with patches.CONDITIONS.replaced(UOp.bool_slice), patches.HAS_OPERATION.replaced(patches.HAS_OPERATION.current):
        textures.shorten_searches()
        after, same = listed(13)
    assert same == kernels
    assert after < before / 2
