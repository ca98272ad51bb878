"""Plays openpilot in each layout, sunnypilot and IQ.Pilot's later formats, for 120 numbered frames.

It is written from those forks' sources and imports nothing of the project. Each fork is a function that loads the files
and gives a step. Usage: layout_consumer.py FORK RELEASE ONNX_FOLDER [CONTAINER]. It prints the worst error against
onnxruntime, as a share of the outputs' root mean square.
"""

import base64
import json
import math
import pickle
import re
import struct
import sys
from pathlib import Path

import numpy as np
from tinygrad import Device, Tensor, dtypes
from tinygrad.device import Buffer

sys.path.append(str(Path(__file__).parent))
from fork_consumer import FRAMES, RANDOM, Camera, Onnx, Past, coordinates, on, read, small_inputs, unpickle, up

DEVICE = Device.DEFAULT
STOCK = ("desire_pulse", "traffic_convention", "action_t")


def only(folder, pattern, container="plain"):
    (data,) = read(folder, pattern)
    return from_plain_data(data) if container == "sptg" else unpickle(data, container)


def by_camera(folder, prefix):
    """A fork opens these as they are, and never as chunks."""
    paths = sorted(folder.glob(f"{prefix}warp_*_tinygrad.pkl"))
    return {tuple(map(int, re.findall("[0-9]+", path.name))): pickle.loads(path.read_bytes()) for path in paths}


def zeros(shape, dtype="float32", device=DEVICE):
    return Tensor(np.zeros(shape, dtype), device=device).contiguous().realize()


def shared(*shapes):
    """Arrays, and the tensors on NPY that see what is written to them."""
    arrays = [np.zeros(shape, np.float32) for shape in shapes]
    return arrays, [on("NPY", array) for array in arrays]


def view(buffer, shape, dtype, offset):
    from tinygrad.uop.ops import UOp

    return Tensor(UOp.from_buffer(buffer.view(math.prod(shape), dtype, offset).ensure_allocated())).reshape(shape)


class Shot:
    """Both cameras' frames. The first pixel that the model sees of the road is the frame's number."""

    def __init__(self, camera, number):
        self.camera, self.size = camera, (camera.width, camera.height)
        self.frames, _, self.matrices = zip(camera.shoot(), camera.shoot(), strict=True)
        x, y = (int(np.rint(self.matrices[0][axis, 2]).clip(0, self.size[axis] - 1)) for axis in (0, 1))
        self.frames[0][y * camera.stride + x] = number
        self.copies = [frame[: camera.chroma + camera.stride * up(camera.height // 2, 16)] for frame in self.frames]

    def tensors(self, device=DEVICE):
        if not device.startswith("CPU"):
            return [on(device, frame) for frame in self.frames]
        return [
            Tensor.from_blob(each.ctypes.data, each.shape, dtype=dtypes.uint8, device=device) for each in self.frames
        ]

    def warped(self, width, height):
        pairs = zip(self.frames, self.matrices, strict=True)
        return np.stack([self.camera.driving(frame, matrix, width, height) for frame, matrix in pairs])


class Reference:
    """onnxruntime, with a history of its own."""

    def __init__(self, sources, skip=4):
        names = [
            name for name in ("supercombo", "vision", "policy", "off_policy", "on_policy") if (sources / name).is_dir()
        ]
        self.models = [Onnx(sources, name) for name in names]
        self.shapes = {name: shape for model in self.models for name, shape in model.shapes.items()}
        self.states = {name: np.zeros(shape) for name, shape in self.shapes.items() if name.startswith("state_")}
        height, width = next(shape[-2:] for name, shape in self.shapes.items() if "img" in name)
        self.size, self.past = (2 * width, 2 * height), Past(self.shapes, skip)
        self.small = [self.past.desire, *(name for name in self.past.given if name not in self.states)]
        properties = self.models[0].session.get_modelmeta().custom_metadata_map
        self.slices = pickle.loads(base64.b64decode(properties["output_slices"]))

    def __call__(self, warped, small):
        if self.states:
            outputs = self.models[0](small | self.states | {"new_img": warped})
            self.states = {name: outputs[f"next_{name}"] for name in self.states}
            return [outputs["outputs"]]
        past = self.past
        inputs = small | past.see(warped, small[past.desire])
        first = self.models[0](inputs | past.features(past.skip - 1))["outputs"]
        past.add("features", first.ravel()[self.slices["hidden_state"]])
        return [first, *(policy(inputs | past.features(0))["outputs"] for policy in self.models[1:])]


def drive(reference, step, sizes):
    """The cameras take turns. `step` gives each component's output."""
    cameras, ours, theirs = [Camera(size, "CPU") for size in sizes], [], []
    for number in range(1, FRAMES + 1):
        shot = Shot(cameras[number % len(cameras)], number)
        small = small_inputs(reference.shapes, reference.small, reference.past.desire)
        warped = shot.warped(*reference.size)
        assert warped[0, 0, 0, 0] == number
        ours.append(np.concatenate([np.ravel(output) for output in step(shot, small)]))
        theirs.append(np.concatenate([output.ravel() for output in reference(warped, small)]))
    return error_of(ours, theirs)


def error_of(ours, theirs):
    ours, theirs = np.array(ours, float), np.array(theirs, float)
    assert len(np.unique(theirs, axis=0)) == FRAMES
    return np.abs(ours - theirs).max() / np.sqrt(np.mean(theirs**2))


def queues_for(shapes, skip, split, device=DEVICE):
    image = next(shape for name, shape in shapes.items() if "img" in name)
    desire = next(shape for name, shape in shapes.items() if name.startswith("desire"))
    _, rows, *sides = shapes["features_buffer"]
    return {
        "img_q": zeros((skip + 1, 6, *image[2:]), "uint8", device),
        "big_img_q": zeros((skip + 1, 6, *image[2:]), "uint8", device),
        "feat_q": zeros((skip * (rows - 1) + 1 if split else skip * rows, 1, math.prod(sides)), device=device),
        "desire_q": zeros((skip * desire[1], 1, desire[2]), device=device),
    }


def plain_warp(warps, device):
    (matrix, big_matrix), (tfm, big_tfm) = shared((3, 3), (3, 3))

    def warp(shot, **queues):
        (matrix[:], big_matrix[:]), (frame, big_frame) = shot.matrices, shot.tensors(device)
        return warps[shot.size](tfm=tfm, big_tfm=big_tfm, frame=frame, big_frame=big_frame, **queues)

    return warp


def cameras_in(content):
    return {key: value for key, value in content.items() if isinstance(key, tuple)}


# openpilot


def host_history(folder, images):
    """The fork's own queues, between two networks that it calls one by one."""
    vision, policy = (only(folder, f"driving_{name}_tinygrad.pkl") for name in ("vision", "policy"))
    seen, planned = (only(folder, f"driving_{name}_metadata.pkl") for name in ("vision", "policy"))
    past = Past(seen["input_shapes"] | planned["input_shapes"], 4)
    arrays, tensors = (
        dict(zip(planned["input_shapes"], each, strict=True)) for each in shared(*planned["input_shapes"].values())
    )
    size = [2 * side for side in seen["input_shapes"]["img"][:1:-1]]

    def step(shot, small):
        inputs = small | past.see(shot.warped(*size), small["desire_pulse"])
        first = (
            vision(**images(shot, inputs, seen["input_shapes"])).contiguous().realize().uop.base.buffer.numpy().copy()
        )
        past.add("features", first[seen["output_slices"]["hidden_state"]])
        for name, array in arrays.items():
            array[:] = np.reshape((inputs | past.features(0))[name], array.shape)
        return first, policy(**tensors).numpy()

    return step


def bare(folder, reference):
    def images(shot, inputs, shapes):
        return {name: on(DEVICE, inputs[name].astype(np.uint8).reshape(shape)) for name, shape in shapes.items()}

    return host_history(folder / "openpilot", images), [(128, 64)]


def ring(folder, reference, in_place=""):
    warps, (width, height) = by_camera(folder / "openpilot", ""), reference.size
    rings = [Tensor.zeros(30, height // 2, width // 2, dtype="uint8").contiguous().realize() for _ in range(2)]
    (matrix, big_matrix), (tfm, big_tfm) = shared((3, 3), (3, 3))

    def images(shot, *_):
        (matrix[:], big_matrix[:]), (frame, big_frame) = shot.matrices, shot.tensors()
        out = warps[shot.size](rings[0], frame, tfm, rings[1], big_frame, big_tfm)
        if not in_place:
            rings[:], out = (out[0].realize(), out[2].realize()), (out[1], out[3])
        return {"img": out[0], "big_img": out[1]}

    return host_history(folder / "openpilot", images), list(warps)[:1]  # a ring is handed back to the same warp


def warp_history(folder, reference, warp_device=DEVICE):
    content = only(folder / "openpilot", "driving_tinygrad.pkl")
    (_, seen), (key, planned) = content["metadata"].items()
    queues = queues_for(seen["input_shapes"] | planned["input_shapes"], 4, split=True)
    names = {"policy": ("desire", "traffic_convention"), "on_policy": ("desire", "traffic_convention", "action_t")}[key]
    arrays, tensors = shared(8, (1, 2), (1, 2))
    warp = plain_warp(cameras_in(content), warp_device)

    def step(shot, small):
        for array, name in zip(arrays, STOCK, strict=True):
            array[:] = small.get(name, 9)
        img, big_img = warp(shot, img_q=queues["img_q"], big_img_q=queues["big_img_q"])
        inputs = dict(zip(names, tensors, strict=False), feat_q=queues["feat_q"], desire_q=queues["desire_q"])
        return [output.numpy() for output in content["run_policy"](img=img, big_img=big_img, **inputs)]

    return step, cameras_in(content)


def packing(content, shapes, order, hidden, skip):
    """Calls the warp and `run_policy`. With `hidden`, the fork feeds those features back."""
    queues, warp = queues_for(shapes, skip, split=not hidden), plain_warp(cameras_in(content), DEVICE)
    previous = np.zeros(queues["feat_q"].shape[2] if hidden else 0)
    (packed,), (tensor,) = shared(8 + sum(math.prod(shapes[name]) for name in order[1:]) + previous.size)

    def call(shot, small):
        packed[:] = np.concatenate([*(small[name] for name in order), previous])
        return content["run_policy"](warped=warp(shot), packed_npy_inputs=tensor, **queues)

    return call, previous


def supercombo(folder, reference):
    content = only(folder / "openpilot", "driving_tinygrad.pkl", "oob")
    hidden = content["metadata"]["output_slices"]["hidden_state"]
    call, previous = packing(content, content["metadata"]["input_shapes"], STOCK, hidden, 4)

    def step(shot, small):
        (output,) = call(shot, small)
        previous[:] = (values := output.numpy()[0])[hidden]
        return [values]

    return step, cameras_in(content)


def with_output_buffers(content, warps, reference):
    """One upload a frame, views into it, and each state's own memory as the buffer for its next value."""
    specs, device = content["input_specs"], content["input_specs"]["new_img"][2]
    assert pickle.loads(base64.b64decode(content["metadata"]["metadata"]["output_slices"])) == reference.slices
    states = {
        name: on(device, np.zeros(*specs[name][:2]))
        for name in specs
        if f"next_{name}" in content["metadata"]["output_shapes"]
    }
    outputs = {
        name: on(place, np.zeros(shape, dtype)) for name, (shape, dtype, place) in content["output_specs"].items()
    }
    outputs |= {
        f"next_{name}": view(state.uop.base.buffer, state.shape, state.dtype, 0) for name, state in states.items()
    }
    shapes = {"tfm": (2, 3, 3)} | {name: spec[0] for name, spec in specs.items() if name not in (*states, "new_img")}
    offsets = np.cumsum([0, *(up(4 * math.prod(shape), 128) for shape in shapes.values())]).tolist()
    sizes = {camera: warp["input_specs"]["input_frame"][0] for camera, warp in warps.items()}
    packed = np.zeros(offsets[-1] + max(map(math.prod, sizes.values())), np.uint8)
    host, block = (on(place, packed).uop.base.buffer for place in ("NPY", device))
    places = list(zip(shapes.items(), offsets, strict=False))
    arrays = {name: np.ndarray(shape, np.float32, packed, offset) for (name, shape), offset in places}
    inputs = {name: view(block, shape, dtypes.float32, offset) for (name, shape), offset in places}
    frames = {camera: view(block, shape, dtypes.uint8, offsets[-1]) for camera, shape in sizes.items()}
    matrices = inputs.pop("tfm")

    def step(shot, small):
        np.ndarray(sizes[shot.size], np.uint8, packed, offsets[-1])[:] = shot.copies
        for name, value in (small | {"tfm": shot.matrices}).items():
            arrays[name][:] = value
        block.copy_from(host) if hasattr(block, "copy_from") else block.copyin(packed.data)
        new_img = warps[shot.size]["run"](input_frame=frames[shot.size], M_inv=matrices)
        assert content["run"](output_buffers=outputs, new_img=new_img, **inputs, **states) is None
        return [outputs["outputs"].numpy()[0]]

    return step, warps


def generic(folder, reference, container="arena", prefix="", retargets=""):
    content = only(folder / "openpilot", f"{prefix}driving_tinygrad.pkl", container)
    warps = by_camera(folder / "openpilot", f"{prefix}driving_")
    for captured in (each["run"].captured for each in (content, *warps.values())) if retargets else ():
        from tinygrad.engine.realize import lower_and_compile

        stored, captured._linear = captured._linear, lower_and_compile(captured._linear)
        assert captured._linear is not stored, "there was nothing to compile"
    return with_output_buffers(content, warps, reference)


def monitoring(folder, sources, layout):
    folder, model, ours, theirs = folder / "openpilot", Onnx(sources, "dmonitoring"), [], []
    network = only(folder, "dmonitoring_model_tinygrad.pkl", "arena" if layout == "generic" else "plain")
    warps = by_camera(folder, "dm_")
    assert bool(warps) == (layout != "bare")
    size = next(iter(warps), (128, 64))
    camera, ((matrix, calib), (tfm, calib_on_host)) = Camera(size, "CPU"), shared((3, 3), (1, 3))
    width, height = 1440, 960
    if layout == "generic":
        assert not list(folder.glob("*metadata*")) and network["metadata"]["input_shapes"] == model.shapes
        outputs = {name: zeros(*spec) for name, spec in network["output_specs"].items()}
    else:
        assert only(folder, "dmonitoring_model_metadata.pkl")["input_shapes"] == model.shapes
    for number in range(FRAMES):
        shot = Shot(camera, number)
        matrix[:], calib[:], frame = shot.matrices[0], RANDOM.random(3), shot.tensors()[0]
        x, y = coordinates(matrix, width, height, 1)
        image = shot.frames[0][y.clip(0, size[1] - 1) * camera.stride + x.clip(0, size[0] - 1)]
        if layout != "ring":
            image = np.where((x >= 0) & (x < size[0]) & (y >= 0) & (y < size[1]), image, np.uint8(16))
        if layout == "generic":
            warped = warps[size]["run"](input_frame=frame, M_inv=tfm)
            network["run"](output_buffers=outputs, input_img=warped, calib=on(DEVICE, calib))
            result = outputs["outputs"]
        else:
            warped = warps[size](frame, tfm) if warps else on(DEVICE, image.reshape(1, -1))
            result = network(input_img=warped, calib=calib_on_host)
        assert np.array_equal(warped.numpy().ravel(), image.ravel())
        ours.append(result.numpy().ravel().copy())
        theirs.append(model({"input_img": image, "calib": calib})["outputs"].ravel())
    return error_of(ours, theirs)


# IQ.Pilot


def as_bytes(jits, held, floats):
    """Calls the JIT that warps too, with one array of bytes on NPY for each camera."""
    arrays = {}

    def call(shot, small):
        data = np.concatenate([np.float32([*np.ravel(shot.matrices), *floats(small)]).view(np.uint8), *shot.copies])
        if shot.size not in arrays:
            arrays[shot.size] = data, on("NPY", data)
        arrays[shot.size][0][:] = data
        (output,) = jits[shot.size](packed_npy_inputs=arrays[shot.size][1], **held())
        return output.numpy()

    return call


def whole_step(jits, shapes, skip, hidden):
    queues = queues_for(shapes, skip, split=False)
    previous = np.zeros(queues["feat_q"].shape[2])
    call = as_bytes(jits, lambda: queues, lambda small: np.concatenate([*map(small.get, STOCK), previous]))

    def step(shot, small):
        previous[:] = (values := call(shot, small)).ravel()[hidden]
        return [values]

    return step, jits


def iq(folder, reference):
    (path,) = (folder / "iq_egpu").glob("*.pkl")
    content = unpickle(path.read_bytes(), "iq")
    spec, version = content["input_spec"], content["format"]
    assert path.name.endswith("_amd_policy_oob.pkl" if version == 4 else "_amd_model_oob2.pkl")
    for size in content.get("run_model", ()):
        camera = Camera(size, "CPU")
        assert content["frame_copy_size"][size] == len(Shot(camera, 0).copies[0])
        assert content["nv12"][size] == (*size, camera.stride, up(size[1], 32), up(size[1] // 2, 16))
    if version == 3:
        shapes = {name: shape for name, (shape, _) in spec.items()}
        return whole_step(content["run_model"], shapes, content["frame_skip"], reference.slices["hidden_state"])
    pair = [{name: zeros(*spec[name], content["input_device"]) for name in content["state_pairs"]} for _ in range(2)]
    order = [name for name in spec if name not in ("new_img", *content["state_pairs"])]

    def held():
        pair.reverse()
        return pair[0] | {f"next_{name}": tensor for name, tensor in pair[1].items()}

    if version == 5:
        call = as_bytes(content["run_model"], held, lambda small: np.concatenate([small[name] for name in order]))
        return lambda shot, small: [call(shot, small)], content["run_model"]
    (packed,), (tensor,) = shared(sum(math.prod(spec[name][0]) for name in order))

    def step(shot, small):
        packed[:] = np.concatenate([small[name] for name in order])
        (output,) = content["run_policy"](
            warped=on("NPY", shot.warped(*reference.size)), packed_npy_inputs=tensor, **held()
        )
        assert output.shape == (content["output_len"],)
        return [output.numpy()]

    return step, [(128, 64)]


# sunnypilot


def from_plain_data(data):
    assert data[:8] == b"SPTGPLN1"
    end = 16 + struct.unpack("<Q", data[8:16])[0]
    index, blob = json.loads(data[16:end]), data[up(end, 256) :]
    content = pickle.loads(blob[slice(*index["extras"])])
    for part in index["parts"]:
        key = part["key"] if isinstance(part["key"], str) else tuple(part["key"])
        content[key] = Launches(part["header"], blob[slice(*part["blob"])])
    return content


class Launches:
    """Launches the binaries one by one, with no JIT. A buffer that has no `init` starts as rubbish."""

    def __init__(self, header, blob):
        self.header, self.blob = header, blob
        self.buffers = [
            Buffer(each["device"], each["nbytes"], dtypes.uint8, initial_value=bytearray(self.content(each)))
            for each in header["buffers"]
        ]
        self.programs = [self.program(call) if call["kind"] == "program" else None for call in header["calls"]]
        if check := header["check"]:
            result = self(**{name: on(device, self.array(each)) for (name,), each, device in check["inputs"]})
            for tensor, each in zip(result if isinstance(result, tuple) else [result], check["outputs"], strict=True):
                np.testing.assert_allclose(tensor.numpy(), self.array(each), rtol=1e-3, atol=1e-3)

    def content(self, buffer):
        return self.blob[slice(*buffer["init"])] if "init" in buffer else b"\xff" * buffer["nbytes"]

    def array(self, stored):
        return np.frombuffer(self.blob[slice(*stored["data"])], stored["dtype"]).reshape(stored["shape"]).copy()

    def program(self, call):
        from tinygrad.device import TinyELF
        from tinygrad.helpers import Target

        assert call["lib"][0] % 256 == 0 and all(type(side) is int for side in call["global_size"])
        signature = tuple(
            (name, call["globals"][at], eval(dtype), tuple(shape)) for name, at, dtype, shape in call["signature"]
        )
        binary = TinyELF(self.blob[slice(*call["lib"])], call["name"], Target(**call["target"]), signature)
        return Device[call["target"]["device"]].runtime(binary)

    def __call__(self, output_buffers=None, **inputs):
        assert sorted(inputs) == self.header["input_names"]
        given = [
            tensor.uop.base.buffer for tensor in (*map(inputs.get, sorted(inputs)), *(output_buffers or {}).values())
        ]
        for each in self.header["inputs"]:
            assert (given[each["slot"]].size, repr(given[each["slot"]].dtype)) == (each["numel"], each["dtype"])

        def buffer_of(each):
            if "input" in each:
                return given[each["input"]]
            return self.buffers[each["buffer"]].view(each["nbytes"], dtypes.uint8, each["offset"]).ensure_allocated()

        for call, program in zip(self.header["calls"], self.programs, strict=True):
            arguments = list(map(buffer_of, call["args"]))
            if program:
                sizes = {key: tuple(call[key]) for key in ("global_size", "local_size")}
                program(*(arguments[slot]._buf for slot in call["globals"]), **sizes, vals=(), wait=True)
            else:
                arguments[0].allocator._copyin(arguments[0]._buf, arguments[1].as_memoryview())
        returns = self.header["returns"]
        tensors = tuple(
            view(self.buffers[each["buffer"]], tuple(each["shape"]), eval(each["dtype"]), each["offset"])
            for each in returns["tensors"]
        )
        return tensors if returns["kind"] == "tuple" else next(iter(tensors), None)


def sunnypilot(folder, reference, container="oob"):
    content = only(folder / "sunnypilot", f"driving_{folder.name}_tinygrad.pkl", container)
    if "input_specs" in content:  # the fork has these warps already
        return with_output_buffers(content, by_camera(folder / "openpilot", "driving_"), reference)
    first, *policies = content["metadata"].values()
    shapes = first["input_shapes"] | (policies[0]["input_shapes"] if policies else {})
    skip = reference.past.skip = 1 if shapes["features_buffer"][1] >= 99 else 4
    hidden = first["output_slices"]["hidden_state"] if "model" in content["metadata"] else None
    if "run_model" in content:
        return whole_step(content["run_model"], shapes, skip, hidden)
    desire = next(name for name in shapes if name.startswith("desire"))
    order = [desire, *(name for name in shapes if name not in (desire, "features_buffer") and "img" not in name)]
    call, previous = packing(content, shapes, order, hidden, skip)

    def step(shot, small):
        result = call(shot, small)
        if not hidden:
            return [output.numpy() for output in result]
        previous[:] = (values := result.numpy().flatten())[hidden]
        return [values]

    return step, cameras_in(content)


if __name__ == "__main__":
    fork, folder, sources, *options = sys.argv[1:]
    if fork == "monitoring":
        print(monitoring(Path(folder), Path(sources), *options))
    else:
        reference = Reference(Path(sources))
        print(drive(reference, *globals()[fork](Path(folder), reference, *options)))
    assert not {"modelkiln_runtime", "stages", "pipeline"} & sys.modules.keys()
