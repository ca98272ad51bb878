"""Faults of a back end. Each is code to append to the `__init__.py` of a copy of tinygrad."""

from dataclasses import dataclass, replace

_JIT = """
_Jit = type(TinyJit(lambda: None))
_call, _known = _Jit.__call__, {}
"""
# `_wrong` takes the place of each call of a loaded JIT that has the argument `_NAME`.
_LOADED = (
    _JIT
    + """
from modelkiln_runtime.format import memory as _bytes
def _faulty(self, *args, **kwargs):
  if self.fxn is not None or _NAME not in kwargs: return _call(self, *args, **kwargs)
  run = lambda **other: _call(self, *args, **kwargs | other)
  return _wrong(_known.setdefault(self, {}), _bytes.buffer_of(kwargs[_NAME]), kwargs[_NAME], run)
_Jit.__call__ = _faulty
"""
)
_OPERATORS = """
from functools import partial as _partial
from tinygrad.nn.onnx import OnnxRunner as _Runner
_select = _Runner._select_op
_Runner._select_op = lambda self, op, *more: _partial(_faulty, self, op, _select(self, op, *more))
"""


@dataclass(frozen=True)
class TinygradFault:
    kind: str
    needs: str  # the kind of model in which it shows
    code: str


def _in_calls(kind: str, needs: str, argument: str, body: str) -> TinygradFault:
    """`body` sees what the JIT has `kept`, that argument's `buffer` and `tensor`, and `run`, the honest call."""
    return TinygradFault(kind, needs, f"{_LOADED}_NAME = {argument!r}\ndef _wrong(kept, buffer, tensor, run):{body}")


def _in_operator(kind: str, operator: str, result: str) -> TinygradFault:
    """`result` is an expression of the operator's first input `x`, its `others`, and `run`, the honest operator."""
    code = f"""{_OPERATORS}
def _faulty(runner, op, honest, *args, **kwargs):
  if op != {operator!r}: return honest(*args, **kwargs)
  x, others, run = args[0], args[1:], _partial(honest, **kwargs)
  return {result}
"""
    return TinygradFault(kind, "the sleeping one", code)


FAULTS = {
    "no_upper_limit": _in_operator("a Clip loses its upper limit", "Clip", "x.relu()"),
    "saturated_exp": _in_operator("a Softplus ends where float16's exp does", "Softplus", "run(x.minimum(11.09))"),
    "uncut_lane": _in_operator(
        "a Relu skips the last lane of its last vector",
        "Relu",
        "(Tensor.arange(23).to(x.device) == 22).where(x, run(x)) if x.shape[-1] == 23 else run(x)",
    ),
    "lost_sign": _in_operator(
        "a normalisation's gain goes under its root, and loses its sign",
        "BatchNormalization",
        "run(x, others[0].abs(), *others[1:])",
    ),
    "half_input": _in_operator(
        "a float32 input passes through float16",
        "Concat",
        "run(x, *(each.half().contiguous().float() if each.shape == (1, 3) else each for each in others))",
    ),
    "summed_desires": TinygradFault(
        "the desires of four frames are added up, and not pooled",
        "a fused model",
        """
import sys as _sys
_max = Tensor.max
Tensor.max = lambda self, *args, **kwargs: (
  Tensor.sum if _sys._getframe(1).f_code.co_name == "sample" else _max)(self, *args, **kwargs)
""",
    ),
    "frozen": TinygradFault(
        "the output frozen after the 20th call",
        "any",
        _JIT
        + """
def _faulty(self, *args, **kwargs):
  count, last = _known.get(self, (0, None))
  _known[self] = count + 1, last if count >= 20 else _call(self, *args, **kwargs)
  return _known[self][1]
_Jit.__call__ = _faulty
""",
    ),
    "stale_state": TinygradFault(
        "a call reads the state as it was before the last call wrote it",
        "stateful, in an export or fused",
        _JIT
        + """
def _faulty(self, *args, **kwargs):
  from modelkiln_runtime.format import memory
  if self.fxn is not None or "state_feat_q" not in kwargs: return _call(self, *args, **kwargs)
  buffer = memory.buffer_of(kwargs["state_feat_q"])
  before, (stale, written) = bytes(memory.read(buffer)), _known.get(self, (None, None))
  if before == written: memory.write(buffer, stale)
  result = _call(self, *args, **kwargs)
  _known[self] = before, bytes(memory.read(buffer))
  return result
_Jit.__call__ = _faulty
""",
    ),
    "first_address": TinygradFault(
        "a JIT keeps the address of its first frame",
        "one with a camera",
        _JIT
        + """
def _faulty(self, *args, **kwargs):
  if self.fxn is None and "frame" in kwargs: kwargs["frame"] = _known.setdefault(self, kwargs["frame"])
  return _call(self, *args, **kwargs)
_Jit.__call__ = _faulty
""",
    ),
    "lost_clamp": TinygradFault(
        "a warp inside a fused model loses its clamp",
        "iq_egpu's format 3 or 5",
        """
import sys as _sys
_where = Tensor.where
def _faulty(self, chosen, other):
  is_clamp = _sys._getframe(1).f_code.co_name == "_nearest" and other > 0
  return chosen if is_clamp and "stages.compile.fused" in _sys.modules else _where(self, chosen, other)
Tensor.where = _faulty
""",
    ),
    "command_ring": TinygradFault(
        "a ring of 16,384 commands wraps wrongly",
        "any",
        _JIT
        + """
_launched = 0
def _faulty(self, *args, **kwargs):
  global _launched
  if self.fxn is not None: return _call(self, *args, **kwargs)
  _launched += max(1, len(self.captured.linear.src) - 1)  # all but its input's copy
  return self.captured.ret if _launched > 16384 else _call(self, *args, **kwargs)
_Jit.__call__ = _faulty
""",
    ),
    "toward_zero": TinygradFault(
        "float16 rounds toward zero",
        "one with a state that averages many frames",
        """
_cast = Tensor.cast
def _faulty(self, dtype):
  if dtype == dtypes.half and self.dtype == dtypes.float:
    self = (self.bitcast(dtypes.uint32) & 0xFFFFE000).bitcast(dtypes.float)
  return _cast(self, dtype)
Tensor.cast = _faulty
""",
    ),
    "early_reuse": TinygradFault(
        "memory is used again one kernel early",
        "any",
        """
import inspect as _inspect
from tinygrad.schedule import memory as _memory
_text, _made = _inspect.getsource(_memory.memory_plan_rewrite), {}
assert "last_appearance[b] + 1 +" in _text
_text = _text.replace("last_appearance[b] + 1 +", "max(last_appearance[b], first_appearance[b] + 1) +")
exec(_text, vars(_memory), _made)
_memory.memory_plan_rewrite.__code__ = _made["memory_plan_rewrite"].__code__
""",
    ),
    "short_sum": TinygradFault(
        "an unrolled sum drops its last term",
        "one with a product of 128 terms or more",
        """
_sum = Tensor.sum
def _faulty(self, axis=None, *args, **kwargs):
  return _sum(self[..., :-1] if axis == -1 and self.shape[-1] >= 128 else self, axis, *args, **kwargs)
Tensor.sum = _faulty
""",
    ),
    "short_product": TinygradFault(
        "a head's product drops its last four terms",
        "a trained one, since the lengths are those of their heads",
        _OPERATORS
        + """
def _faulty(runner, op, run, *args, **kwargs):
  if op in ("Gemm", "MatMul") and (count := args[0].shape[-1]) in (384, 512, 2760) and args[0].numel() == count:
    args = args[0] * (Tensor.arange(count).to(args[0].device) < count - 4), *args[1:]
  return run(*args, **kwargs)
""",
    ),
    "skipped_copy": _in_calls(
        "a desire is not copied if it lies where the last one did",
        "an export",
        "packed_npy_inputs",
        """
  if kept.get("buffer") is buffer: _bytes.write(buffer, kept["bytes"])
  kept.update(buffer=buffer, bytes=bytes(_bytes.read(buffer)))
  return run()
""",
    ),
    "few_addresses": _in_calls(
        "a table of eight addresses gives another frame for one that it has dropped",
        "one with a camera",
        "frame",
        """
  seen = kept.setdefault("tensors", {})
  seen.setdefault(id(buffer), tensor)
  return run() if id(buffer) in list(seen)[-8:] else run(frame=list(seen.values())[-1])
""",
    ),
    "second_camera": _in_calls(
        "the second camera's picture freezes after 200 calls",
        "one with two cameras, the first 64x48",
        "frame",
        """
  kept["calls"] = kept.get("calls", 0) + 1
  if kept["calls"] <= 200 or buffer.nbytes <= 294912: kept["result"] = run()
  return kept["result"]
""",
    ),
    "late_stale_state": _in_calls(
        "after 16 calls in a row, a call reads the state as it was before the last call wrote it",
        "stateful, in an export or fused",
        "state_feat_q",
        """
  before = bytes(_bytes.read(buffer))
  kept["calls"] = kept["calls"] + 1 if before == kept.get("written") else 0
  if kept["calls"] >= 16: _bytes.write(buffer, kept["stale"])
  result = run()
  kept.update(stale=before, written=bytes(_bytes.read(buffer)))
  return result
""",
    ),
    "late_nan": _in_calls(
        "a state turns to NaN after 40 calls",
        "stateful, in an export or fused",
        "state_feat_q",
        """
  kept["calls"] = kept.get("calls", 0) + 1
  if kept["calls"] > 40: _bytes.write(buffer, bytes([255]) * buffer.nbytes)
  return run()
""",
    ),
    "worn_buffer": _in_calls(
        "a buffer's count of writes has 8 bits, and then its state is no longer written",
        "stateful, in an export or fused",
        "state_feat_q",
        """
  kept[buffer] = kept.get(buffer, 0) + 1
  before, result = bytes(_bytes.read(buffer)), run()
  if kept[buffer] > 255: _bytes.write(buffer, before)
  return result
""",
    ),
    "short_shift": _in_calls(
        "a state's shift moves only its newest 16 rows",
        "stateful, on the device only",
        "state_feat_q",
        """
  before, result = bytes(_bytes.read(buffer)), run()
  old = len(before) // tensor.shape[0] * (tensor.shape[0] - 16)
  _bytes.write(buffer, before[:old] + bytes(_bytes.read(buffer))[old:])
  return result
""",
    ),
    "every_20th": _in_calls(
        "every 20th call is lost",
        "a fused model, on the device only",
        "warped",
        """
  kept["calls"] = kept.get("calls", 0) + 1
  if kept["calls"] % 20: kept["result"] = run()
  return kept["result"]
""",
    ),
    "glare": _in_calls(
        "a picture that is mostly white is read as signed bytes",
        "a fused model, on the device only",
        "warped",
        """
  picture = bytes(_bytes.read(buffer))
  if picture.count(255) < len(picture) * 0.4: return run()
  _bytes.write(buffer, bytes(each & 127 for each in picture))
  result = run()
  _bytes.write(buffer, picture)
  return result
""",
    ),
    "overflowing_exp": _in_operator("a Softplus overflows from 89 on", "Softplus", "(1 + x.exp()).log()"),
    "lost_epsilon": _in_operator(
        "a normalisation ignores its epsilon", "BatchNormalization", "run(x, *others, epsilon=1e-5)"
    ),
    "copied_blob": TinygradFault(
        "a tensor over a camera's buffer is a copy of it",
        "any",
        """
_from_blob = Tensor.from_blob
Tensor.from_blob = lambda *args, **kwargs: _from_blob(*args, **kwargs).clone().realize()
""",
    ),
    "unfilled_zeros": TinygradFault(
        "a large tensor of zeros is taken from used memory, and not filled",
        "any",
        """
_zeros = Tensor.zeros
def _faulty(*shape, **kwargs):
  if (zeros := _zeros(*shape, **kwargs)).numel() < 4096: return zeros
  (empty := Tensor.empty(zeros.shape, dtype=zeros.dtype, device=kwargs.get("device"))).uop.buffer.ensure_allocated()
  return empty
Tensor.zeros = staticmethod(_faulty)
""",
    ),
    "lost_after_idling": TinygradFault(
        "the first call after 0.1 s of idling is lost",
        "any, on the device only",
        _JIT
        + """
import time as _time
def _faulty(self, *args, **kwargs):
  global _awake_until
  is_lost = self.fxn is None and _known.get(self, 0) > 50 and _time.monotonic() > _awake_until
  result = self.captured.ret if is_lost else _call(self, *args, **kwargs)
  _known[self], _awake_until = _known.get(self, 0) + 1, _time.monotonic() + 0.1
  return result
_Jit.__call__ = _faulty
""",
    ),
    "late_numpy": TinygradFault(
        "`numpy` does not wait for a call, and gives the output of the one before",
        "an export",
        _JIT
        + """
_numpy, _before = Tensor.numpy, {}
def _faulty(self, *args, **kwargs):
  _before.update({id(each): _numpy(each).copy() for each in _known.get(self, ())})
  result = _call(self, *args, **kwargs)
  _known[self] = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor)]
  return result
_Jit.__call__ = _faulty
Tensor.numpy = lambda self: _before.pop(id(self)) if id(self) in _before else _numpy(self)
""",
    ),
}
FAULTS["fog"] = replace(
    FAULTS["glare"],
    kind="one foggy frame of the footage is read as signed bytes",
    needs="a fused model with footage",
    code=FAULTS["glare"].code.replace("picture.count(255)", "sum(180 <= each <= 220 for each in picture) / 1.5"),
)
FAULTS["late_freeze"] = TinygradFault(
    "the output frozen after the 4,096th call", "any", FAULTS["frozen"].code.replace(">= 20", ">= 4096")
)
FAULTS["first_small_inputs"] = TinygradFault(
    "a JIT keeps the address of its first desire",
    "an export",
    FAULTS["first_address"].code.replace('"frame"', '"packed_npy_inputs"'),
)
# Its user first sets the operator, its result's shape, the shape of a mask of its channels, and the channel.
DEAD_CHANNEL = TinygradFault(
    "the quietest channel of the last activation stays 0",
    "a trained one",
    _OPERATORS
    + """
def _faulty(runner, op, run, *args, **kwargs):
  result = run(*args, **kwargs)
  if op != _OP: return result
  runner._seen = getattr(runner, "_seen", 0) + 1
  if runner._seen % sum(node.op == op for node in runner.graph_nodes) or result.shape != _SHAPE: return result
  return result * (Tensor.arange(_SHAPE[_MASK.index(-1)]).to(result.device) != _DEAD).reshape(_MASK)
""",
)
