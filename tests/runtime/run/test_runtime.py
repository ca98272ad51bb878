"""A loaded model, as a program that runs it frame by frame meets it."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tinygrad import GlobalCounters, Tensor

from modelkiln_runtime import InputError, load
from modelkiln_runtime.format.signature import HOST, Argument
from modelkiln_runtime.run import host
from modelkiln_runtime.run.arguments import array_of
from stages.reference.network import Reference
from tests.support.echo_releases import EYE, LAYOUT, drive, numbered
from tests.support.kiln import ROOT, copy_code

NOISE = np.random.default_rng(0).integers(0, 256, LAYOUT.size, dtype=np.uint8)


@pytest.fixture(scope="module")
def loaded(echoes):
    return {name: load(echoes.release(name)) for name in ("split", "split_fused", "dmonitoring")}


@pytest.fixture(params=["split", "split_fused"])
def model(request, loaded):
    loaded[request.param].reset()
    return loaded[request.param]


def mapped(frame):
    memory = mmap.mmap(-1, frame.size)
    memory[:] = frame.tobytes()
    return memory


FORMS = {
    "array": np.copy,
    "rows": lambda frame: frame.reshape(-1, 128),
    "strided": lambda frame: frame.repeat(2)[::2],
    "bytes": bytes,
    "bytearray": bytearray,
    "unaligned": lambda frame: memoryview(b"\0" + frame.tobytes())[1:],
    "mmap": mapped,
    "tensor": lambda frame: Tensor(frame).realize(),
    "lazy tensor": lambda frame: Tensor(frame[::-1].copy()).flip(0),
    "tensor of rows": lambda frame: Tensor(frame.reshape(-1, 128)).realize(),
    "part of a tensor": lambda frame: Tensor(np.r_[np.zeros(64, np.uint8), frame]).realize()[64:],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_frame_may_come_in_any_form(loaded, form):
    frame = FORMS[form](NOISE)
    luma = NOISE[: 8 * LAYOUT.stride].reshape(8, -1)
    for other in (NOISE, frame):
        warped = loaded["split"].warp(frame, other, EYE, EYE)
        assert (warped[:, 0] == luma[::2, :16:2]).all()
        assert (warped[:, 1] == luma[1::2, :16:2]).all()
    assert (loaded["dmonitoring"].warp(frame, EYE).reshape(8, 12) == luma[:, :12]).all()


def test_a_cameras_own_memory_is_read_in_place_each_time(model):
    memory = numbered(0)
    tensor = Tensor.from_blob(memory.ctypes.data, (memory.size // 128, 128), dtype="uint8", device="CPU")
    kernels = []
    for number, frame in enumerate((memory, memory, tensor, tensor), 1):
        memory[:] = number
        GlobalCounters.reset()
        assert model.step(frame, NOISE, EYE, EYE, traffic_convention=[1, 0])["echo_img"][0, 1] == number
        kernels.append(GlobalCounters.kernel_count)
    assert len(set(kernels)) == 1


def test_a_frame_is_let_go_when_the_step_returns(model):
    with mapped(numbered(9)) as memory:  # closing fails while anything still views it
        assert model.step(memory, memory, EYE, EYE, traffic_convention=[1, 0])["echo_big_img"][0, 1] == 9


def test_outputs_outlive_the_next_step_and_may_be_written_to(model):
    first = drive(model, 1, traffic_convention=[1, 0])
    kept = {name: value.copy() for name, value in first.items()}
    second = drive(model, 2, traffic_convention=[0, 1])
    assert all((first[name] == kept[name]).all() for name in kept)
    second["hidden_state"][:] = 99
    for number in range(3, 7):
        last = drive(model, number, traffic_convention=[0, 1])
    assert last["echo_features_buffer"][0, -2:].tolist() == [2, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": NOISE[:-1]}, f"frame has {LAYOUT.size - 1} bytes, but this camera's frames have {LAYOUT.size}"),
        ({"big_frame": NOISE.astype(np.float32)}, "big_frame must be uint8, not float32"),
        ({"big_frame": None}, "big_frame must be an array, a buffer or a tensor, not NoneType"),
        ({"frame": "road.png"}, "frame must be an array, a buffer or a tensor, not str"),
        ({"frame": Tensor(NOISE, device="NPY")}, "frame is on NPY, but the warp runs on CPU"),
        ({"tfm": np.eye(4)}, r"tfm must have the shape \(3, 3\), not \(4, 4\)"),
        ({"big_tfm": np.zeros((3, 3))}, "big_tfm is singular"),
        ({"tfm": EYE * np.nan}, "tfm holds NaN"),
        ({"desire": 3}, r"desire must have the shape \(8,\)"),
        ({"traffic_convention": [1, 0, 0]}, r"traffic_convention must have the shape \(1, 2\), not \(3,\)"),
        ({"traffic_convention": ["1", "0"]}, "traffic_convention must be float"),
        ({"traffic_convention": [1, [0]]}, "traffic_convention is not an array"),
        ({"traffic_convention": [1e300, 0]}, "too large for float32"),
        ({"trafic_convention": [1, 0]}, "no input named trafic_convention: did you mean traffic_convention"),
        ({"desire_pulse": np.zeros((1, 25, 8))}, "`step` makes desire_pulse itself"),
    ],
)
def test_a_refused_step_names_its_fault_and_leaves_no_trace(model, change, message):
    good = {"frame": numbered(1), "big_frame": NOISE, "tfm": EYE, "big_tfm": EYE, "traffic_convention": [1, 0]}
    good["desire"] = np.eye(8)[2]
    with pytest.raises(InputError, match=message):
        model.step(**good | change)
    assert model.step(**good)["echo_desire_pulse"][0, -6] == 1
    for _ in range(3):
        assert model.step(**good)["echo_img"].tolist() == [[0, 1]]


def test_an_input_is_zero_only_where_the_caller_chose_that(echoes, loaded):
    with pytest.raises(InputError, match=r"needs traffic_convention. Zeros are no safe guess"):
        drive(loaded["split"], 1)
    model = load(echoes.release("split_fused"), zeros="traffic_convention")
    assert drive(model, 1, traffic_convention=[0, 1])["echo_traffic_convention"].tolist() == [[0, 1]]
    assert drive(model, 2)["echo_traffic_convention"].tolist() == [[0, 0]]
    with pytest.raises(InputError, match="no input named y"):
        load(echoes.release("network"), zeros=["y"])


@pytest.mark.parametrize("value", [70000, -70000.0, np.float16("inf")])
def test_a_number_that_a_float16_input_cannot_hold_is_refused(value):
    action_t = Argument((1, 2), "float16", HOST)
    assert array_of("action_t", [0, 65504], action_t).tolist() == [[0, 65504]]
    with pytest.raises(InputError, match=r"action_t holds .* too large for float16"):
        array_of("action_t", [0, value], action_t)


def test_a_forked_child_is_refused_and_leaves_its_parents_results_right(echoes, kiln):
    script = """
        import os, pathlib, signal, sys, threading, numpy as np
        from modelkiln_runtime import ReleaseError, load, nv12_layout
        from modelkiln_runtime.verify import verify

        def step(number):
            frame = np.full(nv12_layout(384, 256).size, number, np.uint8)
            return model.step(frame, frame, np.eye(3), np.eye(3), traffic_convention=[1, 0])["echo_img"].tolist()

        def in_a_child(*calls):
            if pid := os.fork():
                return print(os.waitpid(pid, 0)[1], flush=True)
            signal.alarm(100)
            for call in calls:
                try:
                    print("forked" if "was forked" in str(call()) else "ran")
                except ReleaseError as error:
                    print("forked" if "was forked" in str(error) else error)
            sys.exit()  # with tinygrad's exit handlers

        def drive():
            seen.extend(step(number) for number in range(1, 200))

        seen, loading = [], lambda: load(sys.argv[1])
        in_a_child(loading)
        model = loading()
        (driver := threading.Thread(target=drive)).start()
        in_a_child(lambda: step(0), model.reset, loading, lambda: verify(pathlib.Path(sys.argv[1])))
        driver.join()
        assert [*seen, step(200)] == [[[max(number - 4, 0), number]] for number in range(1, 201)]
    """
    printed = kiln.python(script, echoes.release("split_fused"), DEV="CPU")
    assert printed.split() == ["ran", "0", *["forked"] * 4, "0"]


def test_an_index_past_its_table_is_refused():
    tokens = Argument((1, 2), "int64", HOST, bound=30)
    assert array_of("ids", [0, 29], tokens).tolist() == [[0, 29]]
    with pytest.raises(InputError, match="ids indexes a table of 30 rows, but runs from 0 to 30"):
        array_of("ids", [0, 30], tokens)
    with pytest.raises(InputError, match="ids must be int64, not float64"):
        array_of("ids", [0, 1.5], tokens)


@pytest.mark.parametrize("form", [np.asarray, lambda image: Tensor(image).realize()], ids=["arrays", "tensors"])
def test_a_caller_with_its_own_history_runs_each_component_alone(echoes, form):
    model = load(echoes.release("multi_policy"), zeros=["action_t", "desire_pulse", "traffic_convention"])
    vision = model.components["vision"]
    assert list(model.components) == ["vision", "on_policy", "off_policy"]
    assert vision.image_inputs == model.image_inputs == ("img", "big_img")
    assert vision.input_shapes == {"img": (1, 12, 4, 8), "big_img": (1, 12, 4, 8)}
    assert model.input_shapes == vision.input_shapes | model.components["on_policy"].input_shapes
    assert model.output_slices["hidden_state"] == vision.output_slices["hidden_state"] == slice(4, 8)
    assert model.output_slices["off_echo_action_t"] == slice(202, 204)

    image = form(np.full((1, 12, 4, 8), 7, np.uint8))
    raw = {"vision": vision.run(img=image, big_img=image)}
    features = model.parse(raw)["hidden_state"]
    assert features.tolist() == [[7, 14, 21, 28]]
    for name in ("on_policy", "off_policy"):
        raw[name] = model.components[name].run(features_buffer=np.tile(features, (1, 25, 1)))
    assert model.parse(raw)["off_echo_features_buffer"].tolist() == [[7] * 25]
    with pytest.raises(InputError, match="img must be uint8, not float32"):
        vision.run(img=form(np.zeros((1, 12, 4, 8), np.float32)), big_img=image)
    with pytest.raises(InputError, match="outputs is not a component"):
        model.parse(raw["vision"])


def test_running_a_component_alone_leaves_the_steps_state_as_it_was(echoes):
    model = load(echoes.release("stateful"), zeros=["traffic_convention", "action_t"])
    drive(model, 1)
    nines = {name: np.full(shape, 9, np.uint8) for name, shape in model.input_shapes.items()}
    assert (model.components["supercombo"].run(**nines)["next_state_img_q"] == 9).all()
    assert drive(model, 2)["echo_state_feat_q"][0, -3:].tolist() == [0, 0, 1]


def test_driver_monitoring_gives_what_onnxruntime_does(echoes, loaded):
    outputs = loaded["dmonitoring"].step(NOISE, EYE, calib=[0, 0.1, 0])
    image = NOISE[: 8 * LAYOUT.stride].reshape(8, -1)[:, :12].reshape(1, -1)
    reference = Reference(echoes.build("dmonitoring") / "onnx/dmonitoring")
    raw = reference({"input_img": image, "calib": [[0, 0.1, 0]]})["outputs"]
    assert outputs["face_descs_lhd"] == pytest.approx(raw[:, :6], abs=0.01)
    assert outputs["face_prob_lhd"] == pytest.approx(1 / (1 + np.exp(-raw[:, 12:13])), abs=0.01)
    assert outputs["features"].shape == (1, 512)


def test_two_models_of_one_architecture_each_keep_their_own_weights(echoes):
    models = {name: load(echoes.release(name)) for name in ("network", "sibling")}
    x = np.linspace(-1, 1, 16, dtype=np.float32)[None]
    results = {name: model.run(x=x)["outputs"] for name, model in models.items()}
    for name, result in results.items():
        assert result == pytest.approx(Reference(echoes.build(name) / "onnx/network")({"x": x})["outputs"], abs=1e-5)
    assert np.abs(results["network"] - results["sibling"]).max() > 0.1


@pytest.mark.parametrize("pair", [("split", "other_policy"), ("split", "split"), ("split_fused", "split_fused")])
def test_models_that_share_files_keep_their_own_histories_even_in_threads(echoes, pair):
    models = [load(echoes.release(name)) for name in pair]

    def run(model, start):
        own = {name: [start, 1] for name in ("traffic_convention", "action_t") if name in model.input_shapes}
        return [drive(model, start + number, **own) for number in range(1, 31)]

    with ThreadPoolExecutor(2) as threads:
        drives = list(threads.map(run, models, (0, 60)))
    for outputs, start in zip(drives, (0, 60), strict=True):
        assert [frame["echo_img"][0, 1] - start for frame in outputs] == list(range(1, 31))
        assert (outputs[-1]["echo_features_buffer"][0, -8:] - start).tolist() == [2, 6, 10, 14, 18, 22, 26, 30]
        assert {frame["echo_traffic_convention"][0, 0] for frame in outputs} == {start}
    assert models[1].behavior_version == ("v15" if pair[1] == "other_policy" else None)


def test_a_vendored_copy_needs_only_numpy_tinygrad_and_a_clang(echoes, kiln):
    copy_code(ROOT / "modelkiln_runtime", kiln.folder / "fork/runner")
    host.write_clang_shim(kiln.folder)
    script = """
        import os, sys, sysconfig

        class OnlyThese:
            def find_spec(self, name, path=None, target=None):
                if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "tinygrad", "fork"}:
                    return None
                return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)

        sysconfig.get_config_vars()  # this imports a module whose name differs between Pythons
        finders, sys.meta_path[:] = sys.meta_path[:], [OnlyThese()]
        os.environ["PATH"] = os.getcwd() + os.pathsep + os.environ["PATH"]
        import numpy, tinygrad
        tinygrad.Device.get_available_devices = lambda: sys.exit("tinygrad went looking for a device")
        from fork import runner

        model = runner.load(sys.argv[1], camera=(384, 256))
        frame, matrix = bytes([5]) * runner.nv12_layout(384, 256).size, numpy.eye(3)
        print(model.step(frame, frame, matrix, matrix, traffic_convention=[1, 0])["hidden_state"], os.environ["CC"])
    """
    assert kiln.python(script, echoes.release("split_fused"), CC="gcc") == "[[ 5. 10. 15. 20.]] gcc\n"
