"""openpilot's layouts, sunnypilot and IQ.Pilot's later formats, each in the hands of its consumer."""

import pytest

from tests.support.exporting import HALF_PRECISION, LAYOUTS, echo_entry, layout, layout_error
from tests.support.trees import released

QUICK = ("generic", "ring", "warp_history", "iq_3", "sptg_supercombo")
ONE_OF_EACH = ("generic", "bare", "ring", "warp_history", "supercombo", "iq_3", "iq_4", "iq_5", "sunny_supercombo")
OLDER = "0.13.0"  # the first release that has views of buffers, which `generic` needs
MONITORING = ("generic", "bare", "ring", "supercombo")


def cases(names, quick=()):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(params=["0.14.0", OLDER])
def tinygrad(request, kiln, plain_tinygrad):
    """The registry's settings, and the consumer's environment."""
    return under(request.param, kiln, plain_tinygrad)


def under(version, kiln, plain_tinygrad):
    if version == "0.14.0":
        return {}, plain_tinygrad
    folder = str(released(version))
    environment = plain_tinygrad | {"PYTHONPATH": folder, "CACHEDB": str(kiln.folder / "cache.db")}
    return {"targets": {"cpu": {"tinygrad": folder}}}, environment


@pytest.mark.parametrize("name", cases(LAYOUTS, QUICK))
def test_a_fork_gives_an_echo_model_exactly_its_history(kiln, plain_tinygrad, name):
    """The features have two sides, as the big model's do."""
    family, exports, *fork = LAYOUTS[name]
    features = (4,) if family == "stateful" else (2, 2)
    kiln.registry({"m": echo_entry(kiln, family, exports, features)}).run()
    assert layout_error(kiln, plain_tinygrad, *fork) == 0
    kiln.run("verify", kiln.release("m"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "version"), [*((name, OLDER) for name in ONE_OF_EACH), ("ring", "0.12.0")])
def test_so_it_does_under_an_older_tinygrad(kiln, plain_tinygrad, name, version):
    (family, exports, *fork), (settings, environment) = LAYOUTS[name], under(version, kiln, plain_tinygrad)
    kiln.registry({"m": echo_entry(kiln, family, exports, cameras=["128x64"])}, **settings).run()
    assert layout_error(kiln, environment, *fork) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "sptg_supercombo", "sptg_stateful"])
def test_a_realistic_model_agrees_with_onnxruntime(kiln, tinygrad, name):
    (family, exports, *fork), (settings, environment) = LAYOUTS[name], tinygrad
    kiln.registry({"m": {"onnx": {"synthetic": family}, "cameras": ["768x448"], "exports": exports}}, **settings)
    if settings and "sptg" in fork:
        assert "a tinygrad of August 2026 or later" in kiln.fail("bundle").output
    else:
        kiln.run()
        assert layout_error(kiln, environment, *fork) < HALF_PRECISION


@pytest.mark.slow
@pytest.mark.parametrize("name", MONITORING)
def test_driver_monitoring_agrees_with_onnxruntime(kiln, tinygrad, name):
    settings, environment = tinygrad
    entry = {"onnx": {"synthetic": "dmonitoring"}, "cameras": ["1344x760"], "exports": layout(name)}
    kiln.registry({"m": entry}, **settings).run()
    assert layout_error(kiln, environment, "monitoring", name) < HALF_PRECISION
