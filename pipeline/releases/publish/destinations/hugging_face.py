"""A repository or a bucket on Hugging Face. Both tell their files' hashes, so nothing is downloaded to compare."""

import contextlib
import hashlib
import posixpath
import re
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import hf_xet
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    get_session,
    hf_raise_for_status,
    parse_hf_uri,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.destinations.destination import Copy, Destination, Source, StagedDestination, Step
from stages.forks.publication import Upload
from stages.protocol.urls import public

_NAMES_PER_REQUEST = 500
_TIMEOUT_S = 60
_ADVICE = {
    401: "the token is missing or bad, or there is no such place: set HF_TOKEN, or run `hf auth login`",
    403: "the token may not do that, or the storage is full: use a token with write access",
    404: "there is no such place, or the token may not see it: create it first",
    412: "someone else has committed meanwhile: publish again",
    429: "the rate limit of Hugging Face is used up: publish again later",
}


def open_hub(place: str, own_folder: str) -> Destination:
    if public(place) != place:
        raise KilnError(f"{public(place)} can have no login and no query: give the token in HF_TOKEN")
    try:
        uri = parse_hf_uri(place.rstrip("/"))
    except ValueError:
        raise KilnError(f"{place} is not of the form hf://datasets/OWNER/NAME or hf://buckets/OWNER/NAME") from None
    return (_Bucket if uri.is_bucket else _Repository)(uri, own_folder)


class _Hub(Destination):
    def __init__(self, uri: Any, own_folder: str) -> None:
        super().__init__(own_folder)
        self._uri, self._api, self.shown = uri, HfApi(), uri.to_uri()
        self._found: dict[str, Any] = {}  # the Hub's description of each file, by its path; None where there is none
        kind = "" if uri.type == "model" else f"{uri.type}s/"
        self._resolve_url = f"{self._api.endpoint}/{kind}{uri.id}/resolve"
        branch = "" if uri.is_bucket else quote(uri.revision or "main", safe="")
        self.base_url = posixpath.join(self._resolve_url, branch, quote(uri.path_in_repo)).rstrip("/")

    def close(self) -> None:
        """The library's session is shared, and nothing runs in the background."""

    def read(self, name: str) -> bytes | None:
        if not self.existing([name]):
            return None
        with self._trying("read"):
            response = get_session().get(
                self._url(self._path(name)), headers=build_hf_headers(), follow_redirects=True, timeout=_TIMEOUT_S
            )
            hf_raise_for_status(response)
            return bytes(response.content)

    def existing(self, names: Collection[str]) -> set[str]:
        unknown = [path for path in map(self._path, names) if path not in self._found]
        with self._trying("read"):
            for start in range(0, len(unknown), _NAMES_PER_REQUEST):
                paths = unknown[start : start + _NAMES_PER_REQUEST]
                self._found |= dict.fromkeys(paths) | {file.path: file for file in self._describe(paths)}
        return {name for name in names if self._found[self._path(name)]}

    @abstractmethod
    def _describe(self, paths: list[str]) -> list[Any]:
        """Asks the Hub about those of the files that exist."""

    @abstractmethod
    def _url(self, path: str) -> str:
        """Where a file is read."""

    def _path(self, name: str) -> str:
        return posixpath.join(self._uri.path_in_repo, name)

    @contextlib.contextmanager
    def _trying(self, verb: str) -> Iterator[None]:
        try:
            yield
        except KilnError:
            raise
        except Exception as error:  # the library, its HTTP client and its uploader each have their own
            raise KilnError(f"cannot {verb} {self.shown}: {_reason(error)}") from None


class _Repository(_Hub):
    """All is read at one commit, and written as one commit on top of it."""

    @cached_property
    def _parent(self) -> str:
        only: Any = ["sha"]  # or it would list every file
        info = self._api.repo_info(self._uri.id, repo_type=self._uri.type, revision=self._uri.revision, expand=only)
        return str(info.sha)

    def _describe(self, paths: list[str]) -> list[Any]:
        found = self._api.get_paths_info(self._uri.id, paths, repo_type=self._uri.type, revision=self._parent)
        return [each for each in found if isinstance(each, RepoFile)]

    def _url(self, path: str) -> str:
        return f"{self._resolve_url}/{self._parent}/{quote(path)}"

    def holds(self, upload: Upload) -> bool:
        file = self._found[self._path(upload.name)]
        if file.size != upload.blob.size:
            return False
        if file.lfs:
            return bool(file.lfs.sha256 == upload.blob.sha256)
        content = upload.source.read_bytes() if isinstance(upload.source, Path) else upload.source()
        git_hash = hashlib.sha1 if len(file.blob_id) == 40 else hashlib.sha256
        return bool(file.blob_id == git_hash(b"blob %d\0%s" % (len(content), content)).hexdigest())

    def apply(self, new: Mapping[str, Upload], steps: Sequence[Step], confirm: Callable[[], None]) -> None:
        """The Hub itself confirms that nothing has changed, and no car sees a state between the steps."""
        final = {name: source for step in (new, *steps) for name, source in step.items()}
        there = self.existing([name for name, source in final.items() if not source])
        with _LocalFiles() as local, self._trying("write"):
            operations: list[Any] = []
            for name, source in final.items():
                if isinstance(source, Upload):
                    operations.append(CommitOperationAdd(self._path(name), local.path_of(source)))
                elif source:
                    operations.append(CommitOperationCopy(self._path(source.of), self._path(name), self._parent))
                elif name in there:
                    operations.append(CommitOperationDelete(self._path(name), is_folder=False))
            if not operations:
                return
            self._api.create_commit(
                self._uri.id,
                operations,
                commit_message="Publish with modelkiln",
                repo_type=self._uri.type,
                revision=self._uri.revision,
                parent_commit=self._parent,
            )
        del self._parent
        self._found.clear()
        if lost := (sent := {name for name, source in final.items() if source}) - self.existing(sent):
            raise KilnError(
                f"{self.shown} has left out {min(lost)}: take it off the .gitignore there, and publish again"
            )


class _Bucket(_Hub, StagedDestination):
    """A bucket has no commits, and a batch may fail in part. A copy within it moves no bytes."""

    def _describe(self, paths: list[str]) -> list[Any]:
        return list(self._api.get_bucket_paths_info(self._uri.id, paths))

    def _url(self, path: str) -> str:
        return f"{self._resolve_url}/{quote(path)}"

    def holds(self, upload: Upload) -> bool:
        if (file := self._found[self._path(upload.name)]).size != upload.blob.size:
            return False
        with _LocalFiles() as local:
            return bool(hf_xet.hash_files([local.path_of(upload)])[0].hash == file.xet_hash)

    def _put(self, files: Sequence[tuple[str, str, Source]]) -> None:
        with _LocalFiles() as local:
            uploads = {place: local.path_of(source) for place, _, source in files if isinstance(source, Upload)}
            copies = {place: source.of for place, _, source in files if isinstance(source, Copy)}
            self._batch(uploads, copies, ())

    def _move(self, files: Sequence[tuple[str, str, Source]]) -> None:
        self._batch({}, {name: place for place, name, _ in files}, ())

    def _remove(self, names: Collection[str]) -> None:
        self._batch({}, {}, self.existing(names))

    def _files_in(self, folder: str) -> list[str]:
        with self._trying("read"):
            files = self._api.list_bucket_tree(self._uri.id, f"{self._path(folder)}/", recursive=True)
            return [f"{folder}/{posixpath.basename(file.path)}" for file in files]

    def _batch(self, uploads: Mapping[str, str], copies: Mapping[str, str], removals: Collection[str]) -> None:
        if not (uploads or copies or removals):
            return
        if lacking := set(copies.values()) - self.existing(copies.values()):
            raise KilnError(f"someone else has removed {self.shown}/{min(lacking)} meanwhile: publish again")
        hashes = {self._path(name): self._found[self._path(source)].xet_hash for name, source in copies.items()}
        self._found.clear()
        with self._trying("write"):
            self._api.batch_bucket_files(
                self._uri.id,
                add=[(file, self._path(name)) for name, file in uploads.items()],
                copy=[("bucket", self._uri.id, xet_hash, path) for path, xet_hash in hashes.items()],
                delete=list(map(self._path, removals)),
            )


class _LocalFiles(contextlib.ExitStack):
    """The library takes a file or all of its bytes, and the chunks of many models would not fit in memory."""

    def path_of(self, upload: Upload) -> str:
        if isinstance(upload.source, Path):
            return str(upload.source)
        file = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="modelkiln-")), "file")
        try:
            file.write_bytes(upload.source())
        except OSError as error:
            raise KilnError(f"cannot write {file}: {error.strerror}: make room there, or set TMPDIR") from None
        return str(file)


def _reason(error: BaseException) -> str:
    """It never gives a library's own message, which may quote a signed URL."""
    cause: BaseException | None = error
    while cause:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            said = getattr(cause, "server_message", None)
            return f"{_ADVICE.get(status) or said or 'the Hub refused'} (HTTP status {status})"
        cause = cause.__cause__
    # The uploader is no Python, and tells a status only in words.
    status = next((code for code in _ADVICE if re.search(rf"\b{code} [A-Z]", str(error))), None)
    return f"{_ADVICE[status]} (HTTP status {status})" if status else f"the transfer failed ({type(error).__name__})"
