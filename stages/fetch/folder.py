"""The folder that a fetch makes: model.onnx and its external data, wherever they came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from modelkiln_runtime.errors import KilnError, full_disk
from stages.onnx_io.onnx_wire import MODEL_NAME, external_sizes
from stages.onnx_io.sniffing import HEAD_BYTES, wrong_content


@contextmanager
def filling(folder: Path, label: str) -> Iterator[None]:
    try:
        folder.mkdir(parents=True)
        yield
    except OSError as error:
        raise KilnError(full_disk(error) or f"cannot fetch {label}: {error}") from error


def external_needs(folder: Path, label: str) -> dict[str, int]:
    with (folder / MODEL_NAME).open("rb") as file:
        needs = external_sizes(file, label)
    if any(PurePosixPath(location).parts[0].lower() == MODEL_NAME for location in needs):
        raise KilnError(f"{label} keeps external data under the name {MODEL_NAME}: save it under another")
    return needs


def check_external(path: Path, least_bytes: int, name: str) -> None:
    with path.open("rb") as file:
        if complaint := wrong_content(file.read(HEAD_BYTES)):
            raise KilnError(f"{name} {complaint}")
    if (size := path.stat().st_size) < least_bytes:
        raise KilnError(f"{name} is truncated: it has {size} bytes, and the model needs {least_bytes}")
