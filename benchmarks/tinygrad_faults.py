"""Faults of a back end that only a drive shows. Each is code to append to the `__init__.py` of a copy of tinygrad."""

from dataclasses import dataclass

_JIT = """
_Jit = type(TinyJit(lambda: None))
_call, _known = _Jit.__call__, {}
"""


@dataclass(frozen=True)
class TinygradFault:
    kind: str
    needs: str  # the kind of model in which it shows
    code: str


FAULTS = {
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
  _launched += len(self.captured.linear.src)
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
}
