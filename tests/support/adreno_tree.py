"""A copy of tinygrad whose real QCOM device runs on the fake driver, wherever the copy is sent."""

from pathlib import Path

from tests.support.kiln import copy_code

_COMPILER = """
from tinygrad.device import Compiler
from tinygrad.runtime.support.qualcomm_stand_in import binary

class QCOMCompiler(Compiler):
  def __init__(self, arch): super().__init__("compile_stand_in")
  def __reduce__(self): return QCOMCompiler, ("a630",)
  def compile(self, source): return binary(source)
"""
_INSTALL = "\nfrom tinygrad.runtime.support.adreno_driver import Driver as FileIOInterface\n"


def with_fake_adreno(original, folder):
    """Returns `folder`, which then holds the package."""
    copy_code(original / "tinygrad", folder / "tinygrad")
    support = folder / "tinygrad/runtime/support"
    for name in ("adreno_driver.py", "qualcomm_stand_in.py"):
        source = Path(__file__).with_name(name).read_text()
        (support / name).write_text(source.replace("tests.support.", "tinygrad.runtime.support."))
    (support / "compiler_qcom.py").write_text(_COMPILER)
    with (folder / "tinygrad/runtime/ops_qcom.py").open("a") as file:
        file.write(_INSTALL)
    return folder
