"""Remembering tinygrad's index arithmetic saves work, and changes no kernel."""

import json

import pytest

from tests.support import trees

SCRIPT = """
    import contextlib, json, sys
    from tinygrad import Tensor, codegen
    from tinygrad.uop.ops import PatternMatcher
    from stages.accelerate import rewrites

    sources, matches, lower, match = [], [], codegen.do_to_program, PatternMatcher.rewrite

    def lowering(*arguments):
        with rewrites.remembered() if sys.argv[1] == "remembered" else contextlib.nullcontext():
            program = lower(*arguments)
        sources.extend(part.arg for part in program.src if part.op.name == "SOURCE")
        return program

    codegen.do_to_program = lowering
    PatternMatcher.rewrite = lambda self, node, ctx=None: matches.append(None) or match(self, node, ctx)
    Tensor.empty(1, 16, 16, 32).conv2d(Tensor.empty(16, 1, 3, 3), groups=16, stride=2, padding=1).realize()
    print(json.dumps([sources, len(matches)]))
"""


@pytest.mark.parametrize("version", ["0.13.0", "0.14.0"])
def test_a_padded_convolution_on_textures_gets_the_same_source_from_fewer_matches(kiln, version):
    env = {"DEV": "NULL:OPENCL:a630,IMAGE_PITCH_ALIGNMENT=64", "IMAGE": "1", "PARALLEL": "0"}
    script = f"\n    import sys; sys.path.insert(0, {str(trees.released(version))!r}){SCRIPT}"
    (sources, fewer), (right, usual) = (json.loads(kiln.python(script, way, **env)) for way in ("remembered", "usual"))
    assert sources == right and "read_imagef" in "".join(sources)
    assert fewer < usual
