"""Finds a model's files on the disk or on a server, hashes them, and spells them as the `onnx` of an entry."""

import sys
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import COMPONENTS
from pipeline.cache_folder import default_folder
from pipeline.plan import source_files
from pipeline.registry import refs, schema, staging
from pipeline.registry.checking import require
from pipeline.registry.load import Registry
from pipeline.target import environment
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from stages.protocol.messages import Note, Update
from stages.protocol.params import Query
from stages.protocol.tokens import TOKENS
from stages.protocol.tools import Pin
from stages.protocol.urls import public

T = TypeVar("T")
Sources = dict[str, dict[str, Any]]  # by component, as the registry spells them


class NotAtRef(KilnError):
    """There is no such model at the ref. A server that fails to answer raises another error."""


def from_files(files: dict[str, Path]) -> Sources:
    pinned: Sources = {}
    for name, file in files.items():
        sha256, external = source_files.hashes(file)
        pinned[name] = {"path": _portable(file), "sha256": sha256} | ({"external_data": external} if external else {})
    return _whole(pinned)


def _portable(file: Path) -> str:
    """Makes a path under the registry's folder relative, so that the entry also works in another checkout."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def _whole(sources: Sources) -> Sources:
    if lacking := staging.lacking(sources):
        raise KilnError(f"found only {' and '.join(sources)}, and a split model also needs its {lacking}")
    return sources


def as_onnx(sources: Sources, is_big: bool) -> dict[str, Any]:
    """Gives the components of a ref one `ref` for all, unless they have more to say than their hashes."""
    first = next(iter(sources.values()))
    if "ref" not in first or any("external_data" in source for source in sources.values()):
        return sources
    shared = {key: first[key] for key in ("ref", "repo") if key in first} | ({"prefer": staging.BIG} if is_big else {})
    return shared | {"sha256": {component: source["sha256"] for component, source in sources.items()}}


class Downloader:
    """Has one child process do all of a command's downloads. Close it afterwards."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._servers = registry, ForkServers()

    def close(self) -> None:
        self._servers.close()

    def ask(self, query: Query[T]) -> T:
        def listen(update: Update) -> None:
            if isinstance(update, Note):
                print(f"note: {update.text}", file=sys.stderr, flush=True)

        registry = self._registry
        launch = environment.launch(Target.of(registry, registry.target_names()[0]), own_python=True)
        return call(self._servers, launch, query, registry.settings.timeout_s, str(default_folder()), listen)

    def from_urls(self, words: list[str]) -> Sources:
        urls: dict[str, str] = {}
        for word in words:
            component, _, url = word.partition("=")
            if component not in COMPONENTS:
                component, url = staging.component_of(Path(unquote(public(word)))) or "network", word
            if not url.lower().startswith(("http://", "https://")):
                raise KilnError(f"{public(url)} is not an http:// or https:// URL: name a local folder without --url")
            if component in urls or (component == "network" and len(words) > 1):
                raise KilnError(f"cannot tell which component {public(url)} is: say so, as in --url policy=URL")
            urls[component] = url
        return _whole({component: {"url": urls[component], **pin} for component, pin in self._pin(Pin(urls)).items()})

    def from_ref(self, ref: str, repo: str | None, prefer: str | None, for_egpu: bool = False) -> Sources:
        require(ref, schema.Ref, "a ref")
        bases = refs.bases(repo, self._registry.settings.openpilot_url)
        kinds = [prefer] if prefer in staging.KINDS else [kind for kind in staging.KINDS if kind != "dmonitoring"]
        search = [
            {name: refs.candidates(bases, ref, name, for_egpu or prefer == staging.BIG) for name in staging.KINDS[kind]}
            for kind in kinds
        ]
        if not (pins := self._pin(Pin(search=tuple(search)))):
            example = public(next(iter(search[0].values()))[0])
            raise NotAtRef(
                f"found no {' or '.join(kinds)} model at the ref {ref}, such as {example}: "
                f"check the ref, and for a private repository {TOKENS}"
            )
        place = {"ref": ref} | ({"repo": repo} if repo else {})
        return _whole({component: place | pin for component, pin in pins.items()})

    def _pin(self, query: Pin) -> Sources:
        pins = self.ask(query).items()
        return {component: {key: value for key, value in vars(pin).items() if value} for component, pin in pins}
