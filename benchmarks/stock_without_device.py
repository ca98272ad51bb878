"""`stock_without_device MODEL.onnx OUT.pkl`: the stock recipe on tinygrad's null device, which only compiles."""

import sys
from pathlib import Path
from typing import Any

from tinygrad import Context

from modelkiln_runtime.run.onnx_reader import onnx
from stages.tools.matrix.stock import main


def _read(source: Path) -> Any:
    with Context(DEV="CPU"):  # the null device forgets all values, and the graph's shapes are among them
        runner = onnx.OnnxRunner(source)
    values = {name: value for name, value in runner.graph_values.items() if name}
    runner._python_const_cache |= {name: each.tolist() for name, each in values.items() if not each.is_floating_point()}
    runner.graph_values |= {name: value.to("NULL") for name, value in values.items()}
    return runner


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), _read)
