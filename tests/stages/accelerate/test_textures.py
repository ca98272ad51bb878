"""Kernels that copy from a texture to a plain float16 buffer, as a supercombo's outputs and queues need."""

import json
import subprocess

import pytest

from tests.support.devices import needs_rusticl, rusticl_python

SCRIPT = """
    import json, sys
    from tinygrad import Tensor, dtypes
    from tinygrad.renderer.cstyle import OpenCLRenderer
    from stages.accelerate import textures

    if sys.argv[1] == "mended":
        textures.match_types()
    sources, render = [], OpenCLRenderer.render
    OpenCLRenderer.render = lambda self, uops: sources.append(render(self, uops)) or sources[-1]
    rows = Tensor.empty(128, 8, dtype=dtypes.half)
    for copy in (rows[:3, :4], rows[:, :4].cat(rows[:1, :4]), rows[:3, :4].pad((None, (0, 4)))):
        copy.contiguous().realize()
    print(json.dumps(sources))
"""
ADRENO = {"DEV": "NULL:OPENCL:a630,cl_khr_fp16,IMAGE_PITCH_ALIGNMENT=64", "IMAGE": "1", "FLOAT16": "1", "PARALLEL": "0"}
BUILD = """
import json, sys
import pyopencl as cl

context, errors = cl.Context(cl.get_platforms()[0].get_devices()[:1]), []
for source in json.load(sys.stdin):
    try:
        cl.Program(context, source).build(cache_dir=False)
        errors.append("")
    except cl.Error as error:
        errors.append(str(error))
print(json.dumps(errors))
"""


@pytest.mark.slow
@needs_rusticl
def test_an_opencl_driver_compiles_them_only_when_mended(kiln, tmp_path):
    faulty, mended = (json.loads(kiln.python(SCRIPT, way, **ADRENO)) for way in ("faulty", "mended"))
    command = [rusticl_python(tmp_path / "rusticl"), "-P", "-c", BUILD]
    env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "RUSTICL_FEATURES": "fp16"}
    errors = json.loads(subprocess.check_output(command, input=json.dumps(faulty + mended), text=True, env=env))
    assert all("half4" in error for error in errors[:3]), errors
    assert errors[3:] == ["", "", ""]
