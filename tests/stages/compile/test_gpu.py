import pytest

from tests.support.devices import needs_gpu
from tests.support.kiln import ROOT

pytestmark = [pytest.mark.slow, needs_gpu]


def test_the_real_driver_monitoring_model_is_released_for_cuda(kiln, data):
    kiln.registry({"dm": {"onnx": {"network": str(data / "dmonitoring_0.8.9.onnx")}}}).run("target=cuda")
    checks = kiln.manifest("dm", "cuda")["units"]["network"]["checks"]
    assert "parity" in checks["passed"]
    assert checks["validated_on"].startswith("CUDA (sm_")


def test_the_shipped_registry_is_released_for_cuda_once(kiln):
    kiln.write("models.yaml", (ROOT / "models.yaml").read_text(encoding="utf-8"))
    assert "release:demo_supercombo" in kiln.run("target=cuda").ran
    assert kiln.run("target=cuda").ran == set()
    kiln.run("verify", "target=cuda")
