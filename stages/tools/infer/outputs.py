"""The file in which a replay leaves all that a model gave, to be read frame by frame on any machine."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from modelkiln_runtime.run.outputs import OutputParser, Parsed
from modelkiln_runtime.run.samples import Array
from stages.protocol.subject import Subject


def append(file: BinaryIO, subject: Subject, raw: Mapping[str, Array], seen: Array | None) -> None:
    """Writes the number of pictures that the model saw, if they are kept, then those, and each component's output."""
    pictures = np.empty(0, np.uint8) if seen is None else seen.reshape(-1, *subject.picture_shape)
    file.write(bytes([len(pictures)]) + pictures.tobytes())
    file.writelines(raw[name].astype("<f4").tobytes() for name in subject.wiring.interfaces)


def read(path: Path, subject: Subject) -> Iterator[tuple[Parsed, Array]]:
    """Yields each frame's outputs, and the pictures that were kept of it."""
    interfaces, shape = subject.wiring.interfaces, subject.picture_shape
    parse = OutputParser(interfaces)
    with path.open("rb") as file:
        while count := file.read(1):
            seen = np.frombuffer(file.read(count[0] * int(np.prod(shape))), np.uint8).reshape(-1, *shape)
            raw = {name: np.frombuffer(file.read(4 * each.width), "<f4") for name, each in interfaces.items()}
            yield parse(raw), seen
