"""The installed tinygrad as a vendored tree with faults planted in it, as a broken back end would have them.

An ONNX output's name chooses its fault. BAD_DIVISION=1 breaks the warps.
"""

import importlib.util
import shutil
from pathlib import Path

FAULTS = """
import ctypes as _ctypes, os as _os, signal as _signal, subprocess as _subprocess, time as _time
from tinygrad.nn.onnx import OnnxRunner as _Runner

def _mark(suffix):
  with open(_os.environ["GATE"] + suffix, "a") as file: print(_os.getpid(), file=file)

def _spoil(name, value):
  if name == "segfault": _ctypes.string_at(0)
  if name == "killed": _os.kill(_os.getpid(), _signal.SIGKILL)
  if name == "greedy": bytearray(1 << 60)
  if name == "hang": _subprocess.run(["sleep", "600"])
  if name in ("waits", _os.environ.get("GATED_OUTPUT")):
    _signal.signal(_signal.SIGCONT, lambda *_: _mark(".resumed"))
    _mark(".reached")
    while not _os.path.exists(_os.environ["GATE"]): _time.sleep(0.02)
  while name == "follows" and not _os.path.getsize(_os.environ["GATE"] + ".reached"): _time.sleep(0.02)
  if name == "zeros": return (value > 1e30).where(value, 0)
  if name == "constant": return (value > 1e30).where(value, 0.5)
  if name == "nan": return value.log()
  if name == "short": return value[:, :-1]
  if name == "biased": return value[:, :20].cat(value[:, 20:] * 1.02, dim=1)
  return value

_call = _Runner.__call__
_Runner.__call__ = lambda self, *args: {name: _spoil(name, value) for name, value in _call(self, *args).items()}
if _os.environ.get("BAD_DIVISION"): Tensor.__truediv__ = lambda self, other: self.div(other) + 0.25
"""


def vendor_tinygrad(folder, addition=FAULTS):
    """Links to the installed files, but for an `__init__.py` of its own. Returns the folder that holds the package."""
    installed = Path(importlib.util.find_spec("tinygrad").origin).parent
    package = folder / "tinygrad"
    package.mkdir(parents=True)
    for path in installed.iterdir():
        if path.is_dir() and path.name != "__pycache__":
            (package / path.name).symlink_to(path)
        elif path.is_file():
            shutil.copy(path, package)
    with (package / "__init__.py").open("a") as file:
        file.write(addition)
    return folder
