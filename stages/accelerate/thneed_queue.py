"""Writes down a JIT for OpenCL as a thneed queue.

tinygrad sees one buffer as an image of a different shape in each kernel, or as no image. A thneed object has one form.
So each form is an object of its own: weights are stored in each, and a result is copied to the form that next reads it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad.device import Buffer, Device
from tinygrad.engine.realize import compile_linear, run_linear
from tinygrad.helpers import is_image_shape, round_up
from tinygrad.tensor import Tensor
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.thneed_file import (
    ID_SIZE,
    PITCH_MULTIPLE,
    Image,
    KernelLaunch,
    Memory,
    Port,
    Queue,
    encode,
)
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit

Form = Image | None

_COPY = "__kernel void copy(__global uchar *to, __global uchar *from) { int at = get_global_id(0); to[at] = from[at]; }"
_TO_PIXELS = """__kernel void to_pixels(__global uchar *to, __global float *from) {
  int at = get_global_id(0);
  to[at] = convert_uchar_sat_rte(from[at]);
}"""
_MOST_THREADS = 64


def _refusal(what: str) -> KilnError:
    return KilnError(f"A thneed file cannot express this model: {what}. Release it without that export.")


def _row_size(image: Image) -> int:
    return image.width * (16 if image.float32 else 8)


def _image(shape: tuple[Any, ...], itemsize: int) -> Image:
    return Image(shape[1], shape[0], round_up(shape[1] * 4 * itemsize, PITCH_MULTIPLE), itemsize == 4)


def _memory(size: int, form: Form, contents: bytes | None) -> Memory:
    if form is None:
        return Memory(size, None, contents)
    if contents is not None:
        rows = np.frombuffer(contents, np.uint8).reshape(form.height, -1)
        contents = np.pad(rows, ((0, 0), (0, form.row_pitch - _row_size(form)))).tobytes()
    return Memory(form.height * form.row_pitch, form, contents)


def _reform_source(to: Form, origin: Form, float32: bool) -> str:
    """A kernel that moves one pixel of four numbers from one form to another."""
    pointer, suffix = ("__global float *", "4") if float32 else ("__global half *", "_half4")
    read, write = f"vload{suffix}(at, from)", f"vstore{suffix}(pixel, at, to)"
    if origin:
        read = f"read_imagef(from, sampler, (int2)(at % {origin.width}, at / {origin.width}))"
    if to:
        write = f"write_imagef(to, (int2)(at % {to.width}, at / {to.width}), pixel)"
    parameters = f"{'write_only image2d_t' if to else pointer} to, {'read_only image2d_t' if origin else pointer} from"
    return f"""__kernel void reform({parameters}) {{
  const sampler_t sampler = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
  int at = get_global_id(0);
  float4 pixel = {read};
  {write};
}}"""


class _Recorder:
    def __init__(self, contents: Mapping[Buffer, bytes]) -> None:
        self.contents = contents
        self.ids: dict[tuple[Buffer | str, Form], bytes] = {}
        self.objects: dict[bytes, Memory] = {}
        self.current: dict[Buffer, list[Form]] = {}  # the forms that hold a buffer's latest write
        self.names: dict[tuple[str, str], str] = {}
        self.programs: dict[str, str] = {}
        self.launches: list[KernelLaunch] = []

    def launch(self, name: str, source: str, items: list[int], local: list[int], arguments: list[bytes]) -> None:
        # tinygrad names kernels by their shape, so different programs can share a name.
        unique = self.names.setdefault((name, source), f"{name}_{len(self.names)}")
        self.programs[unique] = source.replace(f"void {name}(", f"void {unique}(", 1)
        # Groups that do not divide the work need OpenCL 2.
        whole = tuple(map(math.gcd, items, local))
        self.launches.append(KernelLaunch(unique, tuple(items), whole, tuple(arguments)))

    def _id(self, owner: Buffer | str, form: Form) -> bytes:
        return self.ids.setdefault((owner, form), (len(self.ids) + 1).to_bytes(ID_SIZE, "little"))

    def reach(self, buffer: Buffer, form: Form) -> bytes:
        """The id of the buffer in this form, brought up to date."""
        object_id = self._id(buffer, form)
        if object_id not in self.objects:
            self.objects[object_id] = _memory(buffer.nbytes, form, self.contents.get(buffer))
        current = self.current.get(buffer, [form])
        if form not in current and (image := form or current[0]):
            source = _reform_source(form, current[0], image.float32)
            arguments = [object_id, self.ids[buffer, current[0]]]
            self.launch("reform", source, [image.width * image.height], [_MOST_THREADS], arguments)
            current.append(form)
        return object_id

    def copy(self, to: Buffer, origin: Buffer) -> None:
        self.launch("copy", _COPY, [to.nbytes], [_MOST_THREADS], [self.reach(to, None), self.reach(origin, None)])
        self.current[to] = [None]

    def kernel(self, program: UOp, buffers: list[Buffer]) -> None:
        info, uops = program.arg, program.src[1].src
        if info.vars:
            raise _refusal("it has a variable")
        forms = {
            uop: _image(uop.shape, uop.dtype.itemsize) if is_image_shape(uop.shape) else None
            for uop in uops
            if uop.op is Ops.PARAM
        }
        arguments = [self.reach(buffers[uop.arg.slot], form) for uop, form in forms.items()]
        items = [round(groups * size) for groups, size in zip(info.global_size, info.local_size, strict=True)]
        self.launch(info.function_name, program.src[2].arg, items, list(info.local_size), arguments)
        stored = {uop.src[0].buf_uop for uop in uops if uop.op is Ops.STORE} & set(forms)
        if len(stored) != len(info.outs):
            raise _refusal("a kernel writes to one buffer both as an image and as plain memory (IMAGE=0 avoids that)")
        self.current.update({buffers[uop.arg.slot]: [forms[uop]] for uop in stored})

    def port(self, name: str, tensor: Tensor) -> Port:
        buffer, array = _whole(tensor.uop), tensor.numpy()
        return Port(name, self.reach(buffer, None), array.nbytes, array.dtype.name, array.shape)

    def input(self, name: str, tensor: Tensor, declared: str) -> Port:
        """A driving model is compiled for uint8 images. Where its ONNX file has floats, openpilot supplies float32."""
        port = self.port(name, tensor)
        if port.dtype != "uint8" or "float" not in declared:
            return port
        floats = replace(port, id=self._id(name, None), size=port.size * 4, dtype="float32")
        self.objects[floats.id] = Memory(floats.size)
        self.launch("to_pixels", _TO_PIXELS, [port.size], [_MOST_THREADS], [port.id, floats.id])
        return floats


def _whole(uop: UOp) -> Buffer:
    while uop.op is Ops.RESHAPE:
        uop = uop.src[0]
    if uop.op is not Ops.BUFFER or not isinstance(buffer := uop.buffer, Buffer) or buffer.base is not buffer:
        raise _refusal("it passes a part of a buffer")
    return buffer


def _unwritten(jit: Any, inputs: Mapping[str, Tensor], written: set[Buffer]) -> dict[Buffer, bytes]:
    """What must be stored of the buffers that kernels write: the bytes that they leave alone.

    Zeros too, since an older loader clears nothing.
    """
    saved = {buffer: np.frombuffer(buffer.as_memoryview(), np.uint8).copy() for buffer in written}
    alone = {buffer: np.ones(buffer.nbytes, bool) for buffer in written}
    for filler in (0x00, 0xFF) if written else ():
        for buffer in written:
            _fill(buffer, np.full(buffer.nbytes, filler, np.uint8))
        jit(**inputs)
        for buffer in written:
            alone[buffer] &= np.frombuffer(buffer.as_memoryview(), np.uint8) == filler
    for buffer in written:
        _fill(buffer, saved[buffer])
    return {buffer: (saved[buffer] * mask).tobytes() for buffer, mask in alone.items() if mask.any()}


def _fill(buffer: Buffer, contents: np.ndarray[Any, Any]) -> None:
    buffer.copy_from(Buffer("PYTHON", buffer.size, buffer.dtype, opaque=contents.data))


def record(jit: Any, inputs: Mapping[str, Tensor], interface: Interface, binaries: bool) -> Queue:
    """The queue of a captured JIT that takes these inputs by keyword, and gives a tensor or a dict of them."""
    nodes = jit.captured.linear.toposort()
    filled = {uop.buffer for uop in nodes if uop.op is Ops.BUFFER and uop.buffer.is_allocated()}
    result = jit(**inputs)
    # A result may be a view into padded memory, so each gets a buffer of its own.
    views = result if isinstance(result, dict) else {interface.main_output: result}
    results = {name: views[name].clone() for name in sorted(views, key=lambda name: name == interface.main_output)}
    gathering = compile_linear(Tensor.linear_with_vars(*results.values())[0])
    run_linear(gathering)
    given = [_whole(inputs[name].uop) for name in jit.captured.expected_names]
    calls = [
        (call.src[0], [given[uop.arg.slot] if uop.op is Ops.PARAM else _whole(uop) for uop in call.src[1:]])
        for call in (*jit.captured.linear.src, *gathering.src)
    ]
    written = {buffers[slot] for work, buffers in calls for slot in (work.arg.outs if work.op is Ops.PROGRAM else [0])}
    weights = {buffer for _, buffers in calls for buffer in buffers} - written - set(given)
    contents = {buffer: bytes(buffer.ensure_allocated().as_memoryview()) for buffer in weights}

    recorder = _Recorder(contents | _unwritten(jit, inputs, written & filled))
    ports = tuple(recorder.input(name, inputs[name], spec.dtype) for name, spec in reversed(interface.inputs.items()))
    recorder.current.update({buffer: [None] for buffer in given})
    for work, buffers in calls:
        if work.op is Ops.COPY:
            recorder.copy(*buffers)
        else:
            recorder.kernel(work, buffers)
    outputs = tuple(recorder.port(name, tensor) for name, tensor in results.items())

    device: Any = Device["CL"]
    programs = {
        name: device.cl_compiler.compile_cached(source) if binaries else source
        for name, source in recorder.programs.items()
    }
    return Queue(recorder.objects, programs, tuple(recorder.launches), ports, outputs)


def look() -> None:
    """Its imports are all that can be missing."""


def write(unit: Unit, interface: Interface, path: Path, binaries: bool) -> None:
    unit.write(samples.sample(unit.signature))
    path.write_bytes(encode(record(unit.jit, unit.arguments, interface, binaries)))
