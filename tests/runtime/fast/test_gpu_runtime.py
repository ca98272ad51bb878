"""The runtime on an NVIDIA GPU, where a queue that is shifted in place would race."""

import pytest

from stages.protocol.synthetic import FAMILIES
from tests.support.devices import needs_gpu
from tests.support.echo_releases import echo_entries
from tests.support.kiln import Kiln
from tests.support.trees import released

pytestmark = [pytest.mark.slow, needs_gpu]
TARGET, DEVICE = "cuda", "CUDA"


@pytest.mark.parametrize(("version", "kind"), [("0.12.0", "Unit"), ("0.13.0", "GraphUnit"), ("0.14.0", "GraphUnit")])
def test_histories_survive_overflows_and_a_reset_with_all_models_in_one_process(kiln, version, kind):
    families = ("split", "supercombo", "stateful") if version == "0.14.0" else ("split",)
    models, tree = echo_entries(kiln, {name: FAMILIES[name] for name in families}, overflows=True), released(version)
    kiln.registry(models, target=TARGET, targets={TARGET: {"tinygrad": str(tree)}}).run()
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from modelkiln_runtime import load
        from tests.runtime.run.test_history import FAMILY_ECHOES, check_drive, overflowing

        for model in [load(folder) for folder in sys.argv[2:]]:
            check_drive(model, FAMILY_ECHOES[model.family], before_each=overflowing(model))
            model.reset()
            check_drive(model, FAMILY_ECHOES[model.family], count=12)
            print(*{type(unit).__name__ for unit in model._stepped.values()})
    """
    printed = kiln.python(script, tree, *(kiln.release(name, TARGET) for name in models), DEV=DEVICE)
    assert printed.split() == [kind] * len(models)


@pytest.fixture(scope="module")
def built(tmp_path_factory, shared_cache):
    entry = {"onnx": {"synthetic": "split"}}
    kiln = Kiln(tmp_path_factory.mktemp("gpu"), shared_cache)
    models = {"apart": entry, "fused": entry | {"fused": True}, "driver": {"onnx": {"synthetic": "dmonitoring"}}}
    kiln.registry(models, target=TARGET, cameras=["1344x760"]).run()
    return kiln


def test_real_size_frames_give_equal_results_from_host_and_device_memory_fused_or_not(built):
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
    printed = built.python(script, built.release("apart", TARGET), built.release("fused", TARGET), DEV=DEVICE)
    between_units, between_memories, between_frames = map(float, printed.split())
    assert between_memories == 0
    assert between_units < 0.02 < between_frames / 5


_DRIVES = """
    import sys
    from unittest.mock import patch
    import numpy as np
    from tinygrad import Tensor
    from modelkiln_runtime import load, nv12_layout, warp_matrix
    from modelkiln_runtime.fast import cropping
    from modelkiln_runtime.fast import cuda

    camera, random = (1344, 760), np.random.default_rng(0)
    arrays = random.integers(0, 256, (7, nv12_layout(*camera).size), dtype=np.uint8)
    frames = [*arrays, *(Tensor(array).realize() for array in arrays[:4])]

    def drive(folders, count):
        "The models take turns. The cameras swing about, and each frame is an array or a tensor."
        models, outputs, random = [load(folder) for folder in folders], [], np.random.default_rng(1)
        for now in range(count):
            for index, model in enumerate(models):
                (road, wide), turn = random.choice(len(frames), 2), random.uniform(-0.3, 0.3, 3)
                if now == count // 2 + index:
                    model.reset()
                if model.family == "dmonitoring":
                    parsed = model.step(frames[road], warp_matrix(camera, "wide", turn), calib=turn)
                else:
                    matrices = [warp_matrix(camera, view, turn) for view in ("road", "wide")]
                    desire, traffic = np.eye(8)[now // 5 % 8], np.eye(2)[now % 2]
                    parsed = model.step(frames[road], frames[wide], *matrices, desire, traffic_convention=traffic)
                outputs.append(b"".join(each.tobytes() for each in parsed.values()))
        print(*sorted({type(unit).__name__ for model in models for unit in model._units.values()}))
        return outputs

    def plainly(*arguments):
        with patch("modelkiln_runtime.loading._cuda_graphs", lambda: None):
            return drive(*arguments)
"""


def test_a_long_drive_of_several_models_equals_that_of_their_jits_bit_for_bit(built):
    script = """
    outputs = drive(sys.argv[1:], 400)
    assert outputs == plainly(sys.argv[1:], 400) and len(set(outputs)) == len(outputs)
    """
    folders = [built.release(name, TARGET) for name in ("fused", "fused", "apart", "driver")]
    assert built.python(_DRIVES + script, *folders, DEV=DEVICE).splitlines() == ["CroppingWarp GraphUnit", "Unit"]


def test_the_graph_and_the_crop_each_stand_aside_if_they_are_wrong(built):
    script = """
    right, calls = plainly(sys.argv[1:], 12), cuda._calls
    for fault in (
        patch.object(cropping, "_MARGIN", -8),
        patch.object(cuda.Stream, "upload", lambda *_: None),
        patch.object(cuda.Stream, "download", lambda *_: None),
        patch.object(cuda, "_calls", lambda linear: list(calls(linear))[:-1]),
        patch.object(cuda, "_calls", None),
        patch.object(cuda.Stream, "copy", lambda *_: None),  # which a policy does not need
    ):
        with fault:
            assert drive(sys.argv[1:], 12) == right
    """
    printed = built.python(_DRIVES + script, built.release("fused", TARGET), DEV=DEVICE).splitlines()
    assert printed == ["Unit", "GraphUnit", "GraphUnit Unit", "Unit", "Unit", "Unit", "GraphUnit Unit"]
