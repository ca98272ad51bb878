"""The runtime on an NVIDIA GPU, where a queue that is shifted in place would race."""

import pytest

from stages.protocol.synthetic import FAMILIES
from tests.support.devices import needs_gpu
from tests.support.echo_releases import echo_entries

pytestmark = [pytest.mark.slow, needs_gpu]
TARGET, DEVICE = "cuda", "CUDA"


def test_histories_on_the_gpu_with_all_models_in_one_process(kiln):
    models = echo_entries(kiln, {name: FAMILIES[name] for name in ("split", "supercombo", "stateful")})
    kiln.registry(models, target=TARGET).run()
    script = """
        import sys
        from modelkiln_runtime import load
        from tests.runtime.run.test_history import FAMILY_ECHOES, check_drive

        for model in [load(folder) for folder in sys.argv[1:]]:
            check_drive(model, FAMILY_ECHOES[model.family])
            model.reset()
            check_drive(model, FAMILY_ECHOES[model.family], count=12)
            print(model.name)
    """
    assert kiln.python(script, *(kiln.release(name, TARGET) for name in models), DEV=DEVICE).split() == list(models)


def test_real_size_frames_give_equal_results_from_host_and_device_memory_fused_or_not(kiln):
    entry = {"onnx": {"synthetic": "split"}}
    kiln.registry({"apart": entry, "fused": entry | {"fused": True}}, target=TARGET, cameras=["1344x760"]).run()
    script = """
        import sys
        import numpy as np
        from tinygrad import Tensor
        from modelkiln_runtime import load, nv12_layout, warp_matrix

        camera, random = (1344, 760), np.random.default_rng(0)
        matrices = [warp_matrix(camera, view, (0.01, 0.02, -0.01)) for view in ("road", "wide")]
        frames = random.integers(0, 256, (7, nv12_layout(*camera).size), dtype=np.uint8)
        tensors = [Tensor(frame).realize() for frame in frames]
        plans = []
        for folder, source in ((sys.argv[1], frames), (sys.argv[2], frames), (sys.argv[2], tensors)):
            model = load(folder, zeros=["traffic_convention"])
            plans.append(np.array([model.step(source[n % 7], source[n % 5], *matrices)["plan"] for n in range(120)]))
        apart, fused, from_tensors = plans
        print(np.abs(apart - fused).max(), np.abs(fused - from_tensors).max(), np.abs(np.diff(fused, axis=0)).max())
    """
    printed = kiln.python(script, kiln.release("apart", TARGET), kiln.release("fused", TARGET), DEV=DEVICE)
    between_units, between_memories, between_frames = map(float, printed.split())
    assert between_memories == 0
    assert between_units < 0.02 < between_frames / 5
