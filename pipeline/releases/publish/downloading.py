"""`verify URL`: fetches catalogs as a car does, with no token, and checks every entry."""

import contextlib
import functools
import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from urllib.parse import unquote, urlsplit, urlunsplit

import requests

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.published import Builds, parse_catalog
from stages.forks.catalog_format import Artifact, CatalogFormat, ListedFile
from stages.forks.publication import CatalogFile, Site, url_of
from stages.protocol.urls import public

_TIMEOUT_S = 30
_BLOCK_BYTES = 1 << 20
_MAX_CATALOG_BYTES = 64 << 20
_MAX_FILE_BYTES = 16 << 30


class _Missing(KilnError):
    """The server says that it has no such file."""


def verify_site(url: str, format: CatalogFormat, own_folder: str) -> bool:
    """`url` is the address of a site, or of one catalog in it. Returns whether all is well."""
    base_url, chosen = _locate(url, format)
    with requests.Session() as session:
        server = _Server(session, base_url)
        read = functools.cache(server.read)
        builds = Builds(own_folder, public(base_url), functools.partial(_if_served, server))

        def parsed(path: str) -> CatalogFile:
            return parse_catalog(format, path, read(path), public(url_of(path, base_url)))

        paths = [chosen] if chosen else format.paths(Site(url, lambda name: False, parsed))
        if not (found := [path for path in paths if read(path) is not None]):
            raise KilnError(f"{public(base_url)} has no {' and no '.join(paths)}, which is what cars ask it for")
        is_sound, listed = True, {}
        for path in found:
            catalog = parsed(path)
            listed[path] = builds.attach(path, format.artifacts(catalog))
            together = [each for other in format.shown_together(path) for each in listed.get(other, ())]
            problems = [*format.head_problems(catalog), *format.problems(catalog), *_mixed_tinygrads(together)]
            is_sound &= _report(path, problems, f"it lists {len(catalog.entries)}")
            for artifact in listed[path]:
                is_sound &= _report(artifact.label, _download_problems(server, format, artifact), _checked(artifact))
    return is_sound


def _locate(url: str, format: CatalogFormat) -> tuple[str, str | None]:
    """Returns the site's URL, and the catalog in it if `url` is that of one."""
    address = urlsplit(url)
    if not address.path.endswith(".json"):
        return url, None
    # Every catalog of a fork lies one folder deep, and ours lies at the top.
    folder, path = posixpath.split(address.path)
    if format.export and folder != "/":
        folder, inner = posixpath.split(folder)
        path = f"{inner}/{path}"
    return urlunsplit(address._replace(path=folder)), unquote(path)


def _report(name: str, problems: Sequence[str], checked: str) -> bool:
    lines = [f"failed  {name}", *(f"  {each}" for each in problems)] if problems else [f"ok      {name}: {checked}"]
    print("\n".join(lines), flush=True)
    return not problems


def _checked(artifact: Artifact) -> str:
    files = "its files have their hashes" if artifact.sha256 else "its files are there, and the catalog gives no hash"
    if artifact.noticed_by == "nothing":
        files = "cars have it built in"
    if artifact.is_portable:
        return files
    return f"{files}; its tinygrad " + (
        f"is {artifact.build.tinygrads[-1][:12]}" if artifact.build else "cannot be known"
    )


def _mixed_tinygrads(artifacts: Sequence[Artifact]) -> Iterator[str]:
    for audience in dict.fromkeys(each.audience for each in artifacts):
        shown = [each for each in artifacts if each.audience == audience and not each.is_portable]
        known = {each.label: set(each.build.tinygrads) for each in shown if each.build}
        if known and not set.intersection(*known.values()):
            first = next(iter(known))
            others = [label for label, tinygrads in known.items() if tinygrads != known[first]]
            yield f"no car can load it whole: {first} is of another tinygrad than {', '.join(others)}"


class _Server:
    def __init__(self, session: requests.Session, base_url: str) -> None:
        self._session, self._base_url = session, base_url
        session.trust_env = False  # or it would log in from .netrc, which no car can

    def blocks(self, address: str, most_bytes: int) -> Iterator[bytes]:
        url = address if "://" in address else url_of(address, self._base_url)
        try:
            network = requests.Session().merge_environment_settings(url, {}, True, None, None)  # proxies, certificates
            with self._session.get(url, timeout=_TIMEOUT_S, **network) as response:
                if not response.ok:
                    kind = _Missing if response.status_code == requests.codes.not_found else KilnError
                    raise kind(f"cannot fetch {public(url)}: HTTP status {response.status_code}")
                for block in response.iter_content(_BLOCK_BYTES):
                    if (most_bytes := most_bytes - len(block)) < 0:
                        raise KilnError(f"{public(url)} is larger than it should be")
                    yield block
        except (requests.RequestException, ValueError) as error:
            raise KilnError(f"cannot fetch {public(url)}: {type(error).__name__}") from None

    def read(self, address: str) -> bytes | None:
        try:
            return b"".join(self.blocks(address, _MAX_CATALOG_BYTES))
        except _Missing:
            return None


def _if_served(server: _Server, name: str) -> bytes | None:
    """Many hosts serve no folder whose name begins with a dot."""
    with contextlib.suppress(KilnError):
        return server.read(name)
    return None


def _download_problems(server: _Server, format: CatalogFormat, artifact: Artifact) -> list[str]:
    if artifact.noticed_by == "nothing":
        return []
    try:
        heads = [_download(server, file) for file in artifact.files]
    except KilnError as error:
        return [str(error)]
    return list(filter(None, [format.content_problem(artifact, heads[0])]))


def _download(server: _Server, file: ListedFile) -> bytes:
    """Returns the first bytes of the file, and keeps no more."""
    if file.index and (server.read(file.index) or b"").strip() != str(len(file.pieces)).encode():
        raise KilnError(f"{public(file.index)} does not say that there are {len(file.pieces)} chunks")
    whole, size, head = hashlib.sha256(), 0, b""
    for address, sha256 in file.pieces.items():
        piece, start = hashlib.sha256(), size
        for block in server.blocks(address, file.size or _MAX_FILE_BYTES):
            whole.update(block)
            piece.update(block)
            size, head = size + len(block), head or block
        if size == start:
            raise KilnError(f"{public(address)} is empty")
        if sha256 not in (None, piece.hexdigest()):
            raise KilnError(f"{public(address)} does not have the hash that the catalog gives")
    if (file.size and file.size != size) or not whole.hexdigest().startswith(file.sha256):
        raise KilnError(f"{public(next(iter(file.pieces)))} does not have the size and hash that the catalog gives")
    return head
