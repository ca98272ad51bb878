"""`models FOLDER FAMILY SEED...`: writes synthetic models with small pictures and short histories.

Validation then takes a fraction of the time, while tinygrad meets the same operators.
"""

import sys
from dataclasses import replace
from pathlib import Path

from stages.protocol.synthetic import FAMILIES, Ports
from stages.synthetic.build import write_model

_PLANE = (16, 32)  # for a `model_size` of 64x32
_ROWS = 5


def _shrunk(ports: Ports) -> Ports:
    def shape_of(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if "img" in name:
            return (*shape[:-2], *_PLANE)
        return (*(min(side, _ROWS) for side in shape[:2]), shape[2]) if len(shape) == 3 else shape

    return {name: (shape_of(name, shape), dtype) for name, (shape, dtype) in ports.items()}


def write(folder: Path, family: str, seed: int) -> None:
    folder.mkdir()
    for component, real in FAMILIES[family].items():
        small = replace(real, inputs=_shrunk(real.inputs), outputs=_shrunk(real.outputs))
        write_model(folder / f"{component}.onnx", small, seed)


if __name__ == "__main__":
    for folder, family, seed in zip(sys.argv[1::3], sys.argv[2::3], sys.argv[3::3], strict=True):
        write(Path(folder), family, int(seed))
