"""A model's own units, in each container, from the registry to the runtime."""

import pytest

from tests.support.kiln import TINY

RUN = """
    import sys, numpy, modelkiln_runtime
    print(modelkiln_runtime.load(sys.argv[1]).run(x=numpy.ones((1, 16), numpy.float32)))
"""


@pytest.mark.slow
def test_units_compute_the_same_in_every_container(kiln):
    names = ("plain", "oob", "iq", "arena")
    kiln.registry({name: TINY | {"container": name} for name in names}).run()
    assert [kiln.manifest(name)["units"]["network"]["container"] for name in names] == list(names)
    files = [(kiln.release(name) / "network_tinygrad.pkl").read_bytes() for name in names]
    assert [data.startswith(b"\x80\x05") for data in files] == [True, False, False, False]
    assert [data.startswith(b"IQEGPUOOB1") for data in files] == [False, False, True, False]
    assert len({kiln.python(RUN, kiln.release(name), DEV="CPU") for name in names}) == 1
    kiln.run("verify")
