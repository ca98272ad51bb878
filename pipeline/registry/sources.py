"""Where each of a model's components comes from."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import COMPONENTS
from pipeline.registry import refs, schema, staging
from pipeline.registry.document import Document, Where
from pipeline.text import suggest
from stages.protocol.synthetic import FAMILIES
from stages.protocol.urls import public


@dataclass(frozen=True)
class Local:
    path: Path
    label: str  # the path as the user wrote it
    sha256: str | None = None
    external: dict[str, str] = field(default_factory=dict)  # the sha256 of each pinned file of external data


@dataclass(frozen=True)
class Remote:
    urls: tuple[str, ...]
    sha256: str
    size: int | None
    external: dict[str, str]
    is_named_big: bool = False  # a ref never is, since its hash may match a file of either name


@dataclass(frozen=True)
class Synthetic:
    family: str
    component: str
    seed: int
    size: str


@dataclass(frozen=True)
class MissingSource:
    """A source whose files are not on the disk. It fails this model's fetch, and leaves the other models alone."""

    problem: str


Source = Local | Remote | Synthetic | MissingSource


def is_named_big(source: Source) -> bool:
    """Whether its file's name says that it is the eGPU's model."""
    if isinstance(source, Local):
        return staging.has_a_big_name(source.path.name)
    return isinstance(source, Remote) and source.is_named_big


def resolve_path(root: Path, text: str) -> Path:
    return root / os.path.expanduser(text)


def resolve(
    document: Document, where: Where, onnx: str | schema.Onnx | None, refs_url: str | None, for_egpu: bool
) -> dict[str, Source]:
    if onnx is None:
        raise document.error(where[:-1], "`onnx` is missing")
    if isinstance(onnx, str):
        if "://" in onnx:
            raise document.error(
                where, "a URL needs a component and a sha256, as in {supercombo: {url: ..., sha256: ...}}"
            )
        if not onnx.lower().endswith(".onnx"):
            onnx = schema.Onnx(folder=onnx)
        else:
            onnx = schema.Onnx(**{staging.component_of(Path(onnx)) or "network": onnx})  # type: ignore[arg-type]
    named = {name: value for name in COMPONENTS if (value := getattr(onnx, name))}
    if sum(map(bool, (named, onnx.ref, onnx.folder, onnx.synthetic))) != 1:
        raise document.error(where, "give exactly one of: the components, a `ref`, a `folder`, or `synthetic`")
    partners = {"seed": "synthetic", "size": "synthetic", "sha256": "ref", "repo": "ref"}
    partners["prefer"] = "ref" if onnx.ref and onnx.prefer == staging.BIG else "folder"
    for key, partner in partners.items():
        if getattr(onnx, key) not in (None, {}) and not getattr(onnx, partner):
            raise document.error((*where, key), f"it goes only with `{partner}`")
    if onnx.ref:
        return _at_ref(document, where, onnx, refs_url)
    if onnx.synthetic:
        return _synthetic(document, where, onnx.synthetic, onnx)
    if onnx.folder:
        return _staged(resolve_path(document.path.parent, onnx.folder), onnx.folder, onnx.prefer, for_egpu)
    return canonical({name: _one(document, (*where, name), value, refs_url) for name, value in named.items()})


def _at_ref(document: Document, where: Where, onnx: schema.Onnx, refs_url: str | None) -> dict[str, Source]:
    if not onnx.sha256:
        raise document.error(where, "a ref needs each component's sha256: `modelkiln add NAME --ref REF` writes them")
    found = {}
    for name, sha256 in onnx.sha256.items():
        if name not in refs.FILES:
            raise document.error((*where, "sha256", name), f"openpilot has no such file: {suggest(name, refs.FILES)}")
        source = schema.Source(ref=onnx.ref, repo=onnx.repo, sha256=sha256)
        found[name] = _one(document, (*where, "sha256", name), source, refs_url, onnx.prefer == staging.BIG)
    return canonical(found)


def missing(problem: str) -> dict[str, Source]:
    return dict.fromkeys(("vision", "policy"), MissingSource(problem))


def canonical(sources: dict[str, Source]) -> dict[str, Source]:
    """A `policy` beside an `off_policy` is the `on_policy`, and a lone `on_policy` is the `policy`."""
    policies = {name for name in sources if name.endswith("policy")}
    names = {}
    if policies == {"policy", "off_policy"}:
        names = {"policy": "on_policy"}
    elif policies == {"on_policy"}:
        names = {"on_policy": "policy"}
    renamed = {names.get(name, name): source for name, source in sources.items()}
    return {name: renamed[name] for name in COMPONENTS if name in renamed}


def _synthetic(document: Document, where: Where, family: str, onnx: schema.Onnx) -> dict[str, Source]:
    if family not in FAMILIES:
        raise document.error((*where, "synthetic"), f"there is no {family!r:.80}: {suggest(family, FAMILIES)}")
    return canonical({name: Synthetic(family, name, onnx.seed or 0, onnx.size or "small") for name in FAMILIES[family]})


def _staged(folder: Path, label: str, prefer: str | None, for_egpu: bool) -> dict[str, Source]:
    try:
        files = staging.in_folder(folder, label, prefer, for_egpu)
    except KilnError as error:
        return missing(str(error))
    return canonical({name: Local(file, os.path.join(label, file.name)) for name, file in files.items()})


def _one(
    document: Document, where: Where, source: str | schema.Source, refs_url: str | None, big_first: bool = False
) -> Source:
    if isinstance(source, str):
        source = schema.Source(url=source) if "://" in source else schema.Source(path=source)
    sha256 = source.sha256 and source.sha256.strip().lower()
    if sum(map(bool, (source.path, source.url, source.ref))) != 1:
        raise document.error(where, "give exactly one of `path`, `url` and `ref`")
    if source.repo and not source.ref:
        raise document.error((*where, "repo"), "it goes only with `ref`")
    external = {location: digest.strip().lower() for location, digest in source.external_data.items()}
    if source.path:
        if source.mirrors or source.size:
            raise document.error(where, "`mirrors` and `size` go only with `url` or `ref`")
        return Local(resolve_path(document.path.parent, source.path), source.path, sha256, external)
    if source.ref and not sha256:
        raise document.error(where, "a ref needs a sha256: `modelkiln add NAME --ref REF` writes one")
    if not sha256:
        raise document.error(where, "a URL needs a sha256, as in {url: ..., sha256: ...}")
    if source.ref and where[-1] not in refs.FILES:
        raise document.error(where, "openpilot has no file for this component: give its `url`")
    bases = refs.bases(source.repo, refs_url)
    is_big = staging.has_a_big_name(os.path.basename(public(source.url or "")))
    urls = [source.url] if source.url else refs.mirrors(bases, source.ref or "", str(where[-1]), sha256, big_first)
    return Remote((*urls, *source.mirrors), sha256, source.size, external, is_big)
