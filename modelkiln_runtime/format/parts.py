"""Cuts a large file into the numbered parts that forks download, finds them, and reads them as one file again."""

import hashlib
import io
import os
import re
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import KilnError, ReleaseError
from ..files import replacing_durably, sync

DEFAULT_PART_MIB = {"parts": 95, "chunks": 45}

_MOST_PARTS = {"parts": 100, "chunks": 99}
_INDEX_SUFFIX = {"parts": ".sha256", "chunks": ".chunkmanifest"}
_PART_SUFFIX = {"parts": r"\.p[0-9]{2,}", "chunks": r"\.chunk[0-9]{2,}of[0-9]{2,}"}
_BLOCK_BYTES = 1 << 20


def index_name(name: str, scheme: str) -> str:
    """The small file that goes with the parts of `name`."""
    return name + _INDEX_SUFFIX[scheme]


def whole_of(name: str) -> str | None:
    """The file that `name` is a part or an index of, if it looks like one."""
    suffixes = "|".join([*_PART_SUFFIX.values(), *map(re.escape, _INDEX_SUFFIX.values())])
    return match[1] if (match := re.fullmatch(f"(.*[^/])(?:{suffixes})", name, re.DOTALL)) else None


def shadowed_by(name: str, files: Iterable[str]) -> str | None:
    """The one of `files` that a loader could take another file of this name for, or for a piece of."""
    whole = whole_of(name) or name
    is_harmless = name == index_name(whole, "parts")  # a checksum alone stands for nothing
    return whole if not is_harmless and any(whole in (file, whole_of(file)) for file in files) else None


def earlier(path: Path, scheme: str) -> list[Path]:
    """The pieces that a split of `path` left, after their index. A name alone proves no part: `.p12` may be a key."""
    index, present = _index(path, scheme), [file for file in _present(path, scheme) if file.is_file()]
    if scheme == "chunks":
        return [index, *present] if index.is_file() else present
    try:
        recorded = recorded_sha256(path)
    except ReleaseError:
        return []
    names = part_names(path.name, scheme, len(present))
    run, digest = list(takewhile(present.__contains__, map(path.with_name, names))), hashlib.sha256()
    for count, part in enumerate(run, 1):
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
        if digest.hexdigest() == recorded:
            return [index, *run[:count]]
    return [index, *run] if run else []  # they are damaged


def split(source: Path, folder: Path, name: str, scheme: str, part_bytes: int) -> list[Path]:
    """Writes `source` into `folder` as the parts of `name`. Earlier parts go only once the new ones are verified."""
    if name in ("", "..") or Path(name).name != name:
        raise KilnError(f"cannot name parts after {name!r}: give a file name with no folder")
    try:
        names = part_names(name, scheme, _count(source, scheme, part_bytes))
        old = [file for each in _PART_SUFFIX for file in earlier(folder / name, each)]
        if others := [file for file in _present(folder / name, scheme) if file not in old]:
            raise KilnError(f"{others[0]} would be taken for one of the {scheme} of {name}: move it or delete it")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".split-") as temporary:
            staged = [Path(temporary, part) for part in names]
            digest = _cut(source, staged, part_bytes)
            if _digest_of(staged) != digest:
                raise KilnError(f"the parts of {source} read back differently from what was written: check the disk")
            index = Path(temporary, index_name(name, scheme))
            index.write_bytes(os.fsencode(f"{digest}  {name}\n" if scheme == "parts" else str(len(names))))
            _swap_in([*staged, index], old, folder, Path(tempfile.mkdtemp(dir=temporary)))
    except OSError as error:
        raise KilnError(f"cannot split {source} into {folder}: {error}") from error
    return [folder / part for part in names]


def find(path: Path) -> list[Path]:
    """The parts that stand for `path`, in order; none if it was never split. Their content is not read."""
    parts, chunks = _present(path, "parts") if _has_parts(path) else [], _present(path, "chunks")
    chunked = bool(chunks) or _index(path, "chunks").exists()
    if parts and chunked:
        raise ReleaseError(f"{path} has both parts and chunks: delete the set that is left over")
    if not parts and not chunked:
        return []
    if chunked:
        count = int(_read_index(path, "chunks", rb"(0?[1-9][0-9]{0,2})\s*\Z"))
    else:
        recorded_sha256(path)  # without it, nothing shows that the last part is the last
        count = len(parts)
    expected = [path.with_name(name) for name in part_names(path.name, "chunks" if chunked else "parts", count)]
    for part in expected:
        if not part.is_file():
            raise ReleaseError(f"{part} is missing: copy all the parts of {path.name} again")
    filled = list(expected)
    # openpilot guesses the count before it has the file, and leaves the chunks that it did not need empty.
    while chunked and len(filled) > 1 and not filled[-1].stat().st_size:
        filled.pop()
    for part in filled:
        if not part.stat().st_size:
            raise ReleaseError(f"{part} is empty: copy all the parts of {path.name} again")
    if extra := sorted({*parts, *chunks} - set(expected)):
        raise ReleaseError(f"{extra[0]} is left over from another version of {path.name}: delete it")
    _check_sizes(filled)
    return expected


def recorded_sha256(path: Path) -> str | None:
    """The whole file's digest as stored beside its parts. Chunks come with none."""
    if not _has_parts(path):
        return None
    return _read_index(path, "parts", rb"([0-9a-fA-F]{64})(\s|\Z)").lower()


def join(path: Path, destination: Path) -> None:
    """Writes the file that the parts of `path` stand for. `destination` is replaced only by a verified whole."""
    try:
        if not (parts := find(path)):
            raise ReleaseError(
                f"{path} has no parts: found neither {path.name}.p00 nor {index_name(path.name, 'chunks')}"
            )
        if os.path.realpath(destination) in map(
            os.path.realpath, [*parts, *(_index(path, each) for each in _INDEX_SUFFIX)]
        ):
            raise KilnError(f"{destination} is one of the pieces of {path}: give the whole another name")
        with replacing_durably(destination) as temporary, ExitStack() as stack:
            whole = Path(temporary)
            digest = hashlib.sha256()
            _copy(_open_all(parts, stack), whole, sum(part.stat().st_size for part in parts), digest)
            if (recorded := recorded_sha256(path)) not in (None, digest.hexdigest()):
                raise ReleaseError(
                    f"the {len(parts)} parts of {path} have sha256 {digest.hexdigest()}, not the recorded {recorded}: "
                    "one is damaged, or the last is missing or left over. Copy them again"
                )
            if _digest_of([whole]) != digest.hexdigest():
                raise KilnError(f"{destination} read back differently from what was written: check the disk")
    except OSError as error:
        raise KilnError(f"cannot join {path} into {destination}: {error}") from error


def joined(files: Sequence[BinaryIO]) -> BinaryIO:
    """A seekable reader over `files`, end to end. They stay the caller's to close."""
    return io.BufferedReader(_Joined(files))


class _Joined(io.RawIOBase):
    def __init__(self, files: Sequence[Any]) -> None:
        self._files = list(files)
        self._starts = [0, *accumulate(file.seek(0, os.SEEK_END) for file in files)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._starts[-1])[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._starts[-1]:
            return 0
        number = bisect_right(self._starts, self._position) - 1
        self._files[number].seek(self._position - self._starts[number])
        count: int = self._files[number].readinto(memoryview(buffer)[: self._starts[number + 1] - self._position])
        self._position += count
        return count


def _count(source: Path, scheme: str, part_bytes: int) -> int:
    if scheme not in _MOST_PARTS:
        raise KilnError(f"unknown split scheme {scheme!r}: use {' or '.join(_MOST_PARTS)}")
    if part_bytes < 1:
        raise KilnError(f"cannot split {source} into parts of {part_bytes} bytes: give a positive size")
    if not (size := source.stat().st_size):
        raise KilnError(f"{source} is empty, and an empty part would break the loaders")
    count, most = -(-size // part_bytes), _MOST_PARTS[scheme]
    if count > most:
        raise KilnError(
            f"{source} would need {count} {scheme}, and their names allow {most}: "
            f"make each at least {-(-size // (most << 20))} MiB"
        )
    return count


def part_names(name: str, scheme: str, count: int) -> list[str]:
    if scheme == "parts":
        return [f"{name}.p{number:02}" for number in range(count)]
    return [f"{name}.chunk{number + 1:02}of{count:02}" for number in range(count)]


def _present(path: Path, scheme: str) -> list[Path]:
    pattern = re.compile(re.escape(path.name) + _PART_SUFFIX[scheme])
    names = os.listdir(path.parent) if path.parent.is_dir() else []
    return [path.with_name(name) for name in sorted(names) if pattern.fullmatch(name)]


def _has_parts(path: Path) -> bool:
    """Beside chunks, a file such as `NAME.p12` is no part unless the first is there too."""
    found = _present(path, "parts")
    return bool(found) and (found[0].suffix == ".p00" or not _index(path, "chunks").exists())


def _index(path: Path, scheme: str) -> Path:
    return path.parent / index_name(path.name, scheme)


def _read_index(path: Path, scheme: str, pattern: bytes) -> str:
    index = _index(path, scheme)
    if not index.is_file():
        raise ReleaseError(f"{index} is missing: copy it along with the {scheme}")
    with index.open("rb") as file:
        match = re.match(rb"(?:\xef\xbb\xbf)?\s*" + pattern, file.read(256))
    if not match:
        holds = "a sha256" if scheme == "parts" else "a count of chunks"
        raise ReleaseError(f"{index} does not hold {holds}: copy it again")
    return match[1].decode()


def _check_sizes(parts: list[Path]) -> None:
    """Only the last part may be short. For chunks, which carry no digest, this is the one sign of damage."""
    sizes = [part.stat().st_size for part in parts]
    for part, size in zip(parts[:-1], sizes, strict=False):
        if size < max(sizes):
            raise ReleaseError(
                f"{part} has {size} bytes where another part has {max(sizes)}: it is truncated, or the parts after "
                "it are left over from another version. Copy them again"
            )


def _cut(source: Path, parts: list[Path], part_bytes: int) -> str:
    digest = hashlib.sha256()
    with source.open("rb") as file:
        sizes = [_copy(file, part, part_bytes, digest) for part in parts]
        if not all(sizes) or file.read(1):
            raise KilnError(f"{source} changed while it was being split: try again")
    return digest.hexdigest()


def _copy(source: BinaryIO, destination: Path, most_bytes: int, digest: "hashlib._Hash") -> int:
    with destination.open("wb") as file:
        while block := source.read(min(_BLOCK_BYTES, most_bytes - file.tell())):
            digest.update(block)
            file.write(block)
        return file.tell()


def _open_all(paths: list[Path], stack: ExitStack) -> io.BufferedReader:
    return io.BufferedReader(_Joined([stack.enter_context(path.open("rb")) for path in paths]))


def _digest_of(paths: list[Path]) -> str:
    with ExitStack() as stack:
        return hashlib.file_digest(_open_all(paths, stack), "sha256").hexdigest()


def _swap_in(staged: list[Path], old: list[Path], folder: Path, attic: Path) -> None:
    """The old index leaves first and the new one comes last, so a set caught half way is never taken for whole."""
    for file in staged:
        sync(file)
    moves = [*((file, attic / file.name) for file in old), *((file, folder / file.name) for file in staged)]
    done: list[tuple[Path, Path]] = []
    try:
        for origin, target in moves:
            done.append((origin.replace(target), origin))
    except BaseException:
        for target, origin in reversed(done):
            target.replace(origin)
        raise
    sync(folder)
