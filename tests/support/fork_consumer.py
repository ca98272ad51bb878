"""Plays a fork: runs an export with plain tinygrad for 120 frames, beside NumPy and onnxruntime.

It imports nothing of the project, and knows only the layouts in docs/forks.md. The two sides share no state: each
feeds its own features back. Usage: fork_consumer.py FORK FOLDER ONNX_FOLDER [CONTAINER]. It prints the worst error,
as a share of the outputs' root mean square.
"""

import hashlib
import io
import math
import pickle
import re
import struct
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from tinygrad import Device, Tensor, dtypes

FRAMES = 120
RANDOM = np.random.default_rng(7)


def read(folder, pattern):
    """Yields the bytes of each file of this pattern, be it whole, in parts or in chunks."""
    for path in sorted(folder.glob(pattern)):
        yield path.read_bytes()
    for index in folder.glob(f"{pattern}.sha256"):
        pieces = []
        while (part := index.with_suffix(f".p{len(pieces):02}")).exists():
            pieces.append(part.read_bytes())
        data = b"".join(pieces)
        assert index.read_text() == f"{hashlib.sha256(data).hexdigest()}  {index.stem}\n"
        yield data
    for index in folder.glob(f"{pattern}.chunkmanifest"):
        count = int(index.read_text())
        yield b"".join(index.with_suffix(f".chunk{n + 1:02}of{count:02}").read_bytes() for n in range(count))


def unpickle(data, container="plain"):
    def take(rest):
        end = 8 + struct.unpack("<q", rest[:8])[0]
        return rest[8:end], rest[end:]

    if container == "plain":
        return pickle.loads(data)
    assert data.startswith(b"IQEGPUOOB1") == (container == "iq")
    opcodes, rest = take(memoryview(data)[10 if container == "iq" else 0 :])
    if container == "arena":
        arena = on(Device.DEFAULT, np.frombuffer(bytearray(rest), np.uint8)).uop.base.buffer

        class Loader(pickle.Unpickler):
            def persistent_load(self, pid):
                return arena.view(*pid).ensure_allocated()

        return Loader(io.BytesIO(opcodes)).load()
    buffers = []
    while rest:
        buffer, rest = take(rest)
        buffers.append(bytearray(buffer))
    return pickle.loads(opcodes, buffers=buffers)


def on(device, array):
    return Tensor(array, device=device).realize()


def zeros(shape, dtype, device):
    return Tensor.zeros(*shape, dtype=getattr(dtypes, dtype), device=device).contiguous().realize()


def up(value, step):
    return -(-value // step) * step


class Camera:
    def __init__(self, size, device):
        self.width, self.height = size
        self.stride, rows = up(self.width, 128), up(self.height, 32)
        self.chroma = self.stride * rows
        planes = self.stride * (rows + up(self.height // 2, 16))
        self.bytes = up(up(planes + 4096 + max(16384, 8 * self.stride), 4096) + 512 * up(self.width, 512), 4096)
        self.frames = [self._picture() for _ in range(7)]
        self.last = 0
        # As a fork wraps its camera's memory. Under tinygrad 0.12 a JIT tells this from a tensor made of an array.
        self.tensors = [
            Tensor.from_blob(frame.ctypes.data, frame.shape, dtype=dtypes.uint8, device=device)
            if device.startswith("CPU")
            else on(device, frame)
            for frame in self.frames
        ]

    def _picture(self):
        bands = np.repeat(RANDOM.integers(0, 192, 101, dtype=np.uint8), self.bytes // 101 + 1)[: self.bytes]
        return bands + RANDOM.integers(0, 64, self.bytes, dtype=np.uint8)

    def shoot(self):
        """A frame, its tensor, and a matrix whose coordinates are exact in float32 and never a tie."""
        index = self.last = (self.last + RANDOM.integers(1, len(self.frames))) % len(self.frames)
        x, y = RANDOM.integers(-4, 40, 2) + 0.125
        return self.frames[index], self.tensors[index], np.array([[1.25, 0, x], [0, 1.5, y], [0, 0, 1]], np.float32)

    def driving(self, frame, matrix, width, height):
        x, y = coordinates(matrix, width, height, 1)
        luma = frame[y.clip(0, self.height - 1) * self.stride + x.clip(0, self.width - 1)]
        x, y = coordinates(matrix, width // 2, height // 2, 0.5)
        u = self.chroma + y.clip(0, self.height // 2 - 1) * self.stride + 2 * x.clip(0, self.width // 2 - 1)
        return np.stack([luma[::2, ::2], luma[1::2, ::2], luma[::2, 1::2], luma[1::2, 1::2], frame[u], frame[u + 1]])

    def monitoring(self, frame, matrix):
        x, y = coordinates(matrix, 1440, 960, 1)
        inside = (x >= 0) & (x < self.width) & (y >= 0) & (y < self.height)
        return np.where(inside, frame[np.where(inside, y * self.stride + x, 0)], 16).reshape(1, -1)


def coordinates(matrix, width, height, offset):
    x, y = (matrix[i, i] * np.arange(count) + matrix[i, 2] * offset for i, count in enumerate((width, height)))
    return np.rint(x).astype(int)[None], np.rint(y).astype(int)[:, None]


class Onnx:
    def __init__(self, folder, component):
        model = onnx.load(folder / component / "model.onnx")
        for node in model.graph.node:
            if node.op_type == "Contiguous":
                node.op_type, node.domain = "Identity", ""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self.shapes = {value.name: tuple(value.shape) for value in self.session.get_inputs()}
        self.dtypes = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in model.graph.input
        }

    def __call__(self, inputs):
        feed = {name: np.reshape(inputs[name], shape).astype(self.dtypes[name]) for name, shape in self.shapes.items()}
        names = [value.name for value in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feed), strict=True))


class Past:
    """What a model is fed, picked by age from all that has happened."""

    def __init__(self, shapes, skip):
        self.shapes, self.skip, self.series = shapes, skip, {}
        self.images = sorted((name for name in shapes if "img" in name), key=lambda name: "big" in name)
        self.desire = "desire_pulse" if "desire_pulse" in shapes else "desire"
        self.given = [name for name in shapes if name not in (*self.images, self.desire, "features_buffer")]

    def _rows(self, name, ages, size):
        past = self.series.get(name, [])
        return np.stack([past[-1 - age].ravel() if age < len(past) else np.zeros(size) for age in ages])

    def add(self, name, value):
        self.series.setdefault(name, []).append(value)

    def see(self, warped, pulse):
        inputs = {}
        for name, value in zip((*self.images, self.desire), (*warped, pulse), strict=True):
            self.add(name, value)
        for name in self.images:
            inputs[name] = self._rows(name, (self.skip, 0), warped[0].size)
        pulses = self._rows(self.desire, range(self.skip * self.shapes[self.desire][1])[::-1], 8)
        return inputs | {self.desire: pulses.reshape(-1, self.skip, 8).max(axis=1)}

    def features(self, newest):
        _, rows, *sides = self.shapes["features_buffer"]
        width = math.prod(sides)
        return {"features_buffer": self._rows("features", newest + self.skip * np.arange(rows)[::-1], width)}


class Score:
    def __init__(self):
        self.ours, self.theirs = [], []

    def add(self, tensors, references):
        assert isinstance(tensors, tuple) and all(tensor.dtype == dtypes.float32 for tensor in tensors)
        self.ours.append(np.concatenate([tensor.numpy().ravel() for tensor in tensors]))
        self.theirs.append(np.concatenate([reference["outputs"].ravel() for reference in references]))

    def worst(self):
        ours, theirs = np.array(self.ours, float), np.array(self.theirs, float)
        assert len(np.unique(theirs, axis=0)) == FRAMES
        return np.abs(ours - theirs).max() / np.sqrt(np.mean(theirs**2))


def warped_frames(warps, device, width, height):
    """Yields each frame's warp, as the JIT's own result and from NumPy. The cameras take turns."""
    cameras = [(Camera(size, device), warp) for size, warp in warps.items()]
    matrices = np.zeros((3, 3), np.float32), np.zeros((3, 3), np.float32)
    tfm, big_tfm = (on("NPY", matrix) for matrix in matrices)
    for index in range(FRAMES):
        camera, warp = cameras[index % len(cameras)]
        (road, frame, matrices[0][:]), (wide, big_frame, matrices[1][:]) = camera.shoot(), camera.shoot()
        expected = np.stack([camera.driving(*each, width, height) for each in zip((road, wide), matrices, strict=True)])
        warped = warp(tfm=tfm, big_tfm=big_tfm, frame=frame, big_frame=big_frame)
        assert np.array_equal(warped.numpy(), expected)
        yield warped, expected


def small_inputs(shapes, names, desire):
    pulse = (RANDOM.random(8) < 0.1).astype(np.float32)
    values = {name: RANDOM.random(math.prod(shapes[name]), np.float32) for name in names if name != desire}
    return {name: values.get(name, pulse) for name in names}


def allocate_queues(past, device, split):
    image, (_, rows, *sides), skip = past.shapes[past.images[0]], past.shapes["features_buffer"], past.skip
    width = math.prod(sides)
    return {
        "img_q": zeros((skip + 1, 6, *image[2:]), "uint8", device),
        "big_img_q": zeros((skip + 1, 6, *image[2:]), "uint8", device),
        "feat_q": zeros((skip * (rows - 1) + 1 if split else skip * rows, 1, width), "float32", device),
        "desire_q": zeros((skip * past.shapes[past.desire][1], 1, 8), "float32", device),
    }


def drive(run_policy, frames, models, past, given, hidden, device):
    split, score = len(models) > 1, Score()
    queues = allocate_queues(past, device, split)
    previous = np.zeros(0 if split else queues["feat_q"].shape[2])
    packed = np.zeros(8 + sum(math.prod(past.shapes[name]) for name in given) + previous.size, np.float32)
    queues["packed_npy_inputs"] = on("NPY", packed)
    for warped, expected in frames:
        small = small_inputs(past.shapes, [past.desire, *given], past.desire)
        packed[:] = np.concatenate([*small.values(), previous])
        results = run_policy(warped=warped, **queues)
        previous = previous if split else results[0].numpy().ravel()[hidden]
        inputs = small | past.see(expected, small[past.desire])
        first = models[0](inputs | past.features(past.skip - 1))
        past.add("features", first["outputs"].ravel()[hidden])
        score.add(results, [first, *(policy(inputs | past.features(0)) for policy in models[1:])])
    return score, results


def drive_stateful(bundle, frames, model):
    metadata, score = bundle["metadata"]["model"], Score()
    shapes, pairs = metadata["input_shapes"], metadata["state_pairs"]
    small_names = [name for name in shapes if name not in (*pairs, "new_img")]
    packed = np.zeros(sum(math.prod(shapes[name]) for name in small_names), np.float32)
    held = {name: zeros(shapes[name], metadata["input_dtypes"][name], bundle["execution_device"]) for name in pairs}
    held["packed_npy_inputs"] = on("NPY", packed)
    states = {name: np.zeros(shapes[name]) for name in pairs}
    for warped, expected in frames:
        small = small_inputs(shapes, small_names, "desire")
        packed[:] = np.concatenate(list(small.values()))
        reference = model(small | states | {"new_img": expected})
        states = {name: reference[successor] for name, successor in pairs.items()}
        score.add(bundle["run_policy"](warped=warped, **{k: held[k] for k in bundle["policy_input_keys"]}), [reference])
    return score


def starpilot(folder, sources, container="plain"):
    (bundle,) = (unpickle(data, container) for data in read(folder, "*_driving_tinygrad.pkl"))
    print({key: value for key, value in bundle.items() if key not in ("metadata", "padding") and not callable(value)})
    parts = ["model"] if bundle["model_type"] == "supercombo" else ["vision", *bundle["policy_order"]]
    assert set(parts) == set(bundle["metadata"])
    models = [Onnx(sources, "supercombo" if part == "model" else part) for part in parts]
    first = bundle["metadata"][parts[0]]
    shapes = {name: shape for part in parts for name, shape in bundle["metadata"][part]["input_shapes"].items()}
    height, width = next(shape[-2:] for name, shape in shapes.items() if "img" in name)
    warps = {key: warp for key, warp in bundle.items() if isinstance(key, tuple)}
    frames = warped_frames(warps, bundle["warp_device"], 2 * width, 2 * height)
    if "state_pairs" in first:
        return drive_stateful(bundle, frames, models[0])
    past, hidden = Past(shapes, bundle["frame_skip"]), first["output_slices"]["hidden_state"]
    score, results = drive(bundle["run_policy"], frames, models, past, past.given, hidden, bundle["execution_device"])
    assert [result.shape for result in results] == [bundle["metadata"][p]["output_shapes"]["outputs"] for p in parts]
    return score


def iq_warps(folder):
    warps, device = {}, None
    for content in map(unpickle, read(folder, "emac_warp_*_tinygrad.pkl")):
        ((size, warp),) = [(key, value) for key, value in content.items() if isinstance(key, tuple)]
        assert (content["model_size"], content["frame_skip"]) == ((512, 256), 4)
        device = warp.captured.expected_input_info[warp.captured.expected_names.index("frame")][-1]
        random, count = np.random.default_rng(20260817), Camera(size, device).bytes
        frame, big_frame = (on(device, random.integers(0, 256, count, dtype=np.uint8)) for _ in range(2))
        tfm = on("NPY", np.array([[0.7, 0.02, 300], [0.01, 0.7, 240], [0, 0, 1]], np.float32))
        big_tfm = on("NPY", np.array([[0.5, 0.01, 380], [0.02, 0.5, 300], [0, 0, 1]], np.float32))
        warped = warp(tfm=tfm, big_tfm=big_tfm, frame=frame, big_frame=big_frame).numpy()
        assert hashlib.sha256(warped.tobytes()).hexdigest() == content["selftest"]
        warps[size] = warp
    return warped_frames(warps, device, 512, 256)


def iq(folder, sources):
    """IQ.Pilot takes its warp from one export, and its model from the other. `folder` holds both."""
    sha256 = hashlib.sha256((sources / "supercombo/model.onnx").read_bytes()).hexdigest()
    stem, frames = f"iq_egpu/egpu_{folder.name}_{sha256[:8]}_amd", iq_warps(folder / "iq_warp")
    first = [unpickle(data) for data in read(folder, f"{stem}_tinygrad.pkl")]
    (content,) = first or [unpickle(data, "iq") for data in read(folder, f"{stem}_policy_oob.pkl")]
    assert (content["model_key"], content["model_sha256"]) == (folder.name, sha256)
    assert content.get("format") == (None if first else 2)
    spec, device, model = content["input_spec"], content["input_device"], Onnx(sources, "supercombo")
    assert spec == {name: (shape, "uint8" if "img" in name else "float32") for name, shape in model.shapes.items()}
    past, hidden = Past(model.shapes, content["frame_skip"]), slice(-514, -2)
    if first:
        score, ours = Score(), Past(model.shapes, content["frame_skip"])
        for warped, expected in frames:
            small = small_inputs(past.shapes, [past.desire, *past.given], past.desire)
            inputs = small | ours.see(warped.numpy(), small[past.desire]) | ours.features(past.skip - 1)
            results = content["run_model"](
                **{name: on(device, inputs[name].astype(dtype).reshape(shape)) for name, (shape, dtype) in spec.items()}
            )
            reference = model(small | past.see(expected, small[past.desire]) | past.features(past.skip - 1))
            ours.add("features", results[0].numpy()[hidden].copy())
            past.add("features", reference["outputs"].ravel()[hidden])
            score.add(results, [reference])
    else:
        on_host = ((on("NPY", warped.numpy().copy()), expected) for warped, expected in frames)
        given = ["traffic_convention", "action_t"]
        score, results = drive(content["run_policy"], on_host, [model], past, given, hidden, device)
    assert [result.shape for result in results] == [(content["output_len"],)]
    return score


def dmonitoring(folder, sources):
    (network,), (metadata,) = (
        map(unpickle, read(folder, f"dmonitoring_model_{n}.pkl")) for n in ("tinygrad", "metadata")
    )
    model, score, cameras = Onnx(sources, "dmonitoring"), Score(), []
    assert metadata["input_shapes"] == model.shapes and "face_prob_lhd" in metadata["output_slices"]
    for path in folder.glob("dm_warp_*_tinygrad.pkl"):
        size, warp = tuple(map(int, re.findall("[0-9]+", path.name))), unpickle(path.read_bytes())
        cameras.append((Camera(size, warp.captured.expected_input_info[0][-1]), warp))
    device = network.captured.expected_input_info[network.captured.expected_names.index("input_img")][-1]
    for index in range(FRAMES):
        (camera, warp), calib = cameras[index % len(cameras)], RANDOM.random((1, 3), np.float32)
        frame, tensor, matrix = camera.shoot()
        image = warp(tensor, on("NPY", matrix)).to(device).realize()
        result = network(input_img=image, calib=on("NPY", calib))
        score.add((result,), [model({"input_img": camera.monitoring(frame, matrix), "calib": calib})])
    return score


if __name__ == "__main__":
    fork, folder, sources, *container = sys.argv[1:]
    print(globals()[fork](Path(folder), Path(sources), *container).worst())
    assert not {"modelkiln_runtime", "stages", "pipeline"} & sys.modules.keys()
