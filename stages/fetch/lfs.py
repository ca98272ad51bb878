"""Follows a Git LFS pointer to the file, as git does: by the batch API of the store that its repository names."""

import json
import re
from dataclasses import dataclass

import msgspec

from stages.fetch.transfer import Pointer, read_start
from stages.protocol.urls import SourceError, public

_MEDIA_TYPE = "application/vnd.git-lfs+json"


@dataclass(frozen=True)
class Link:
    href: str
    header: dict[str, str] | None = None


@dataclass(frozen=True)
class _Object:
    actions: dict[str, Link] | None = None


@dataclass(frozen=True)
class _Batch:
    objects: tuple[_Object]


def locate(url: str, pointer: Pointer, timeout_s: float) -> Link:
    """Returns the download link for the pointer that `url` served."""
    if not (store := _configured_store(url, timeout_s) or _default_store(url)):
        raise SourceError(f"{pointer}. Its sha256 is {pointer.sha256}, and no .lfsconfig names a store for it")
    question = {"operation": "download", "objects": [{"oid": pointer.sha256, "size": pointer.size}]}
    headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE}
    whose = f"is a Git LFS pointer, and its store {public(store)}"
    try:
        answer = read_start(f"{store.rstrip('/')}/objects/batch", timeout_s, headers, json.dumps(question).encode())
        (found,) = msgspec.json.decode(answer, type=_Batch).objects
    except SourceError as error:
        raise SourceError(f"{whose} {error}", error.passing, error.wait_s) from None
    except msgspec.DecodeError:
        raise SourceError(f"{whose} sent an answer that cannot be read") from None
    if not (link := (found.actions or {}).get("download")):
        raise SourceError(f"{whose} does not have the file: name a server that does in `mirrors`")
    return link


def _configured_store(url: str, timeout_s: float) -> str | None:
    """Finds the store that .lfsconfig names.

    A URL does not show its repository's root, so each folder above it is tried.
    """
    folder, mark, query = url.partition("#")[0].partition("?")
    while (folder := folder.rpartition("/")[0]).count("/") >= 2:
        try:
            text = read_start(f"{folder}/.lfsconfig{mark}{query}", timeout_s).decode(errors="replace")
        except SourceError as error:
            if error.passing:
                raise
            continue
        if match := re.search(r'^\s*url\s*=\s*"?(https?://[^\s"]+)', text, re.MULTILINE):
            return match[1]
    return None


def _default_store(url: str) -> str | None:
    """Returns the repository's own LFS store, if `url` is a raw address of GitHub, GitLab or their like."""
    match = re.match(r"(\w+://[^/]+/[^?#]+?)(?:/-)?/raw/", url)
    return f"{match[1]}.git/info/lfs" if match else None
