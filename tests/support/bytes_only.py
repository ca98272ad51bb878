"""Copied into an imitation of the newest tinygrad, and imported last. See imitations.py.

tinygrad's own code goes on as in 0.14.0. All other code finds that a Buffer is only bytes, and that `Tensor.empty`
has no buffer. So are the Buffers in a pickle.

A buffer node holds its Buffer in its argument. A captured JIT's calls hold no buffers at all: EXTERN nodes stand for
those that the JIT keeps, ALLOC nodes for its scratch memory, and linking allocates both. `realize` compiles while no
device may be opened, and `run_linear` compiles nothing.
"""

import dataclasses
import inspect
import pickle
import sys

import numpy as np
from tinygrad import Context, Device, Tensor, dtypes, tensor
from tinygrad.device import Buffer, BufferSpec, TinyELF
from tinygrad.engine import jit, realize
from tinygrad.uop.ops import Ops, UOp


def _caller_is_tinygrad():
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "tinygrad"


def _for_others(inside, outside):
    def either(*arguments, **keywords):
        return (inside if _caller_is_tinygrad() else outside)(*arguments, **keywords)

    either.__signature__ = inspect.signature(outside)
    return either


class _Gone:
    def __set_name__(self, owner, name):
        self._name = name

    def __get__(self, buffer, owner):
        if buffer is None or not _caller_is_tinygrad():
            raise AttributeError(f"'Buffer' object has no attribute {self._name!r}")
        return vars(buffer)[self._name]

    def __set__(self, buffer, value):
        vars(buffer)[self._name] = value


_typed, _typed_view, _bare_node, _empty = Buffer.__init__, Buffer.view, UOp.new_buffer, Tensor.empty
_link, _run, _lower_jit, _lower = realize.link_linear, realize.run_linear, jit.jit_lower, realize.lower_calls
_may_open_devices = [True]


def _of_bytes(
    self, device, nbytes, opaque=None, options=None, initial_value=None, base=None, offset=0, preallocate=False
):
    _typed(
        self, device, nbytes, dtypes.uint8, opaque, options or BufferSpec(), initial_value, 0, base, offset, preallocate
    )


def _reduce(self, protocol):
    if self.base is not self:
        return Buffer, (self.device, self.nbytes, None, None, None, self.base, self.offset, self.has_storage())
    if self.device == "NPY" and self.is_allocated():
        return Buffer, (self.device, self.nbytes, self._buf, self.options, None)
    content = (
        (pickle.PickleBuffer if protocol >= 5 else bytearray)(self.as_memoryview()) if self.is_allocated() else None
    )
    return Buffer, (self.device, self.nbytes, None, self.options, content)


def _holding(node, buffer):
    return node.replace(arg=dataclasses.replace(node.arg, buffer=buffer))


def _new_node(device, size, dtype, num=None):
    return _holding(_bare_node(device, size, dtype, num), Buffer(device, size, dtype))


def _typed_node(buffer, device=None):
    return _holding(_bare_node(device or buffer.device, buffer.size, buffer.dtype, -id(buffer)), buffer)


def _node(buffer, dtype, device=None):
    buffer.size, buffer.dtype = buffer.nbytes // dtype.itemsize, dtype
    return _typed_node(buffer, device)


def _unallocated(*shape, dtype=dtypes.float32, device=None):
    return Tensor(np.zeros(shape[0] if shape and isinstance(shape[0], tuple) else shape, dtype.fmt), device=device)


def _numpy(self):
    return np.frombuffer(self._data(), self.dtype.fmt).reshape(self.shape)


def _renderer_for(devices, name):
    with Context(ALLOW_DEVICE_USAGE=1):
        return devices[name].renderer


def _lower_guarded(linear):
    with Context(ALLOW_DEVICE_USAGE=int(_may_open_devices[-1])):
        return _lower(linear)


def _realize(linear, var_vals, update_stats):
    _may_open_devices.append(False)
    try:
        compiled = realize.compile_calls(linear)
    finally:
        _may_open_devices.pop()
    _run_linked(_link_buffers(compiled), var_vals, update_stats=update_stats)


def _buffer_nodes(linear):
    return [node for node in linear.toposort() if node.op is Ops.BUFFER and node.arg.buffer is not None]


def _allocated_in(linear):
    return {node for node in _buffer_nodes(linear) if node.buffer.is_allocated()}


def _standing_for(node, op, slot):
    return node.replace(op=op, arg=dataclasses.replace(node.arg, slot=slot, buffer=None))


def _lower_unbound(linear, held, inputs):
    with Context(JIT=2):  # which forms no batches
        linear = _lower_jit(linear, held, inputs)
    externs = tuple(node for node in _buffer_nodes(linear) if node in held)
    stand_ins = {node: _standing_for(node, Ops.ALLOC, node.arg.slot) for node in _buffer_nodes(linear)}
    stand_ins |= {node: _standing_for(node, Ops.EXTERN, slot) for slot, node in enumerate(externs, len(inputs))}
    return linear.substitute(stand_ins, walk=True), externs


def _link_buffers(linear, input_uops=None):
    bound = {}
    for node in linear.toposort():
        if node.op is Ops.EXTERN:
            bound[node] = input_uops[node.arg.slot]
        elif node.op is Ops.ALLOC:
            bound[node] = _new_node(node.arg.device, node.src[0].arg, node.dtype)
    for node in bound.values():  # as on a GPU, whose commands hold addresses
        node.buffer.ensure_allocated()
    return _link(linear.substitute(bound, walk=True))


def _run_linked(linear, var_vals=None, input_uops=(), update_stats=True, jit=False, wait=False):
    _run(linear, var_vals, input_uops, update_stats, True, wait)


class CapturedJit:
    def __init__(self, ret, linear, externs, expected_names, expected_input_info, var_vals):
        self.ret, self._linear, self._externs, self.var_vals = ret, linear, externs, var_vals
        self.expected_names, self.expected_input_info, self._linked = expected_names, expected_input_info, None

    def __reduce__(self):
        expected = self.expected_names, self.expected_input_info
        return CapturedJit, (self.ret, self._linear, self._externs, *expected, self.var_vals)

    def __call__(self, input_uops, var_vals):
        if self._linked is None:
            self._linked = jit.link_linear(self._linear, [*input_uops, *self._externs])
        inputs = [jit._copy_input(node) if node in self._externs else node for node in input_uops]
        jit.run_linear(self._linked, var_vals, input_uops=(*inputs, *self._externs), jit=True)
        return self.ret


for _name in ("size", "dtype"):
    setattr(Buffer, _name, _gone := _Gone())
    _gone.__set_name__(Buffer, _name)
del Buffer.numpy
Buffer.__init__ = _for_others(_typed, _of_bytes)
Buffer.__reduce_ex__ = _reduce
Buffer.view = _for_others(_typed_view, lambda self, nbytes, offset: _typed_view(self, nbytes, dtypes.uint8, offset))
UOp.from_buffer = staticmethod(_for_others(_typed_node, _node))
Tensor.empty = staticmethod(_for_others(_empty, _unallocated))
Tensor.numpy = _numpy
UOp.new_buffer = staticmethod(_new_node)
UOp.__reduce__ = lambda node: (UOp, (node.op, node.dtype, node.src, node.arg, node.tag))
TinyELF.from_program = staticmethod(UOp._as_elf)
type(Device).renderer_for = _renderer_for
tensor.run_linear, realize.lower_calls = _realize, _lower_guarded
realize.link_linear = jit.link_linear = _link_buffers
realize.run_linear = jit.run_linear = _for_others(_run, _run_linked)
jit.allocated_in, jit.jit_lower, jit.CapturedJit = _allocated_in, _lower_unbound, CapturedJit
CapturedJit.__module__ = jit.__name__
