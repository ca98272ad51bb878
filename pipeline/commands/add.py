"""`add`: appends one model to the registry, or all the models of a fork's catalog."""

import contextlib
import os
import tempfile
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked, write_durably
from pipeline.commands import pinning
from pipeline.commands.pairs import SET, values_of
from pipeline.commands.parser import CommandArgument, Options, UsageError, command
from pipeline.commands.pinning import Downloader, NotAtRef
from pipeline.display.terminal import inert, wrapped
from pipeline.plan.paths import REGISTRY_LOCK
from pipeline.registry import importing, schema, staging
from pipeline.registry.checking import require
from pipeline.registry.defaults import Keys
from pipeline.registry.editing import with_models
from pipeline.registry.load import NAME, Registry, checked_keys, load, names_in
from pipeline.registry.targets import is_for_egpu
from pipeline.text import counted
from stages.forks.imported import ImportedModel
from stages.protocol.params import File
from stages.protocol.tools import Download
from stages.protocol.urls import public

_MAX_CATALOG_BYTES = 16 << 20


@command(
    CommandArgument("name", nargs="?", help="the model's id"),
    CommandArgument("folder", nargs="?", type=Path, help="a folder of ONNX files, or one file"),
    CommandArgument("--ref", help="a commit or tag of openpilot"),
    CommandArgument("--repo", help="where the refs are, if not in openpilot: OWNER/NAME on GitHub, or a URL"),
    CommandArgument(
        "--url", action="extend", nargs="+", metavar="[COMPONENT=]URL", help="by default, its name tells the component"
    ),
    CommandArgument(
        "--prefer",
        choices=(*staging.KINDS, staging.BIG),
        help="the model to take from a ref or folder with several; big is the eGPU's",
    ),
    CommandArgument("--catalog", metavar="FILE", help="add each model of this catalog of a fork's; it may be a URL"),
    CommandArgument("--format", choices=importing.FORMATS, help="the fork whose catalog it is"),
    SET,
)
def add(options: Options) -> int:
    _check_arguments(options)
    if "onnx" in (keys := values_of("--set", options.set)):
        raise UsageError("--set cannot give `onnx`, which follows from the other arguments")
    checked_keys(keys, "--set")
    registry = load(Path.cwd())
    with contextlib.closing(Downloader(registry)) as downloader:
        if options.catalog:
            return _add_catalog(options, registry, downloader, keys)
        _check_room(registry, require(options.name, schema.Name, "a model's id"))
        entries = _entries(options, registry, downloader, keys)
    _append(entries)
    for name in entries:
        print(f"added {name} to {NAME}: build it with `modelkiln release:{name}`")
    return 0


def _entries(options: Options, registry: Registry, downloader: Downloader, keys: Keys) -> dict[str, Keys]:
    """An entry pins one set of files. So where the eGPU has a model of its own, that gets an entry of its own."""
    chosen = keys.get("targets") or registry.settings.defaults.targets or registry.settings.target
    names = registry.target_names(",".join(names_in(chosen)))
    egpus = [name for name in names if is_for_egpu(registry.targets[name])]
    others = [name for name in names if name not in egpus]
    big = _big_sources(options, downloader) if egpus and options.prefer != staging.BIG else None
    if big and not others:
        return {options.name: _pinned(big, is_big=True) | keys}
    sources = _sources(options, downloader)
    entry = _pinned(sources, options.prefer == staging.BIG) | keys
    if not big or big == sources:
        return {options.name: entry}
    big_name = require(f"{options.name}-big", schema.Name, "the id of the eGPU's model")
    return {options.name: entry | {"targets": others}, big_name: _pinned(big, is_big=True) | keys | {"targets": egpus}}


def _pinned(sources: pinning.Sources, is_big: bool) -> Keys:
    for component, source in sources.items():
        print(f"pinned {component}: {source['sha256']}" + (f" ({source['path']})" if "path" in source else ""))
    return {"onnx": pinning.as_onnx(sources, is_big)}


def _sources(options: Options, downloader: Downloader) -> pinning.Sources:
    if options.folder:
        return pinning.from_files(_files_in(options.folder, options.prefer))
    return downloader.from_urls(options.url) if options.url else _from_ref(options, downloader)


def _big_sources(options: Options, downloader: Downloader) -> pinning.Sources | None:
    """Returns what an eGPU takes from a folder or a ref, which may also be what any other target takes."""
    if options.folder:
        return pinning.from_files(_files_in(options.folder, options.prefer, for_egpu=True))
    if options.ref and options.prefer != "dmonitoring":
        with contextlib.suppress(NotAtRef):
            return downloader.from_ref(options.ref, options.repo, options.prefer, for_egpu=True)
    return None


def _check_arguments(options: Options) -> None:
    if bool(options.catalog) != bool(options.format):
        raise UsageError("--catalog and --format go together")
    if bool(options.catalog) == bool(options.name):
        raise UsageError("give either a model's id or --catalog")
    if sum(given is not None for given in (options.folder, options.ref, options.url, options.catalog)) != 1:
        raise UsageError("give exactly one of a folder, --ref, --url and --catalog")
    if options.prefer and (options.url or options.catalog):
        raise UsageError("--prefer goes only with a folder or --ref")
    if options.repo is not None:
        require(options.repo, schema.Repo, "--repo")
        if public(options.repo) != options.repo.partition("?")[0]:
            raise UsageError(f"--repo goes into {NAME}, so give its login in .netrc or MODELKILN_TOKENS instead")
        if not (options.ref or options.catalog):
            raise UsageError("--repo goes only with --ref or --catalog")


def _files_in(place: Path, prefer: str | None, for_egpu: bool = False) -> dict[str, Path]:
    if not place.is_dir() and place.suffix.lower() == ".onnx":
        return {staging.component_of(place) or "network": place}
    return staging.in_folder(place, str(place), prefer, for_egpu)


def _check_room(registry: Registry, name: str) -> None:
    if taken := next((other for other in registry.settings.models if other.lower() == name.lower()), None):
        raise KilnError(f"{NAME} has a model {taken} already: choose another id, or remove that entry")


def _append(entries: dict[str, Keys]) -> None:
    with locked(REGISTRY_LOCK):
        registry = load(Path.cwd())  # the file may have been edited during a long download
        for name in entries:
            _check_room(registry, name)
        content, real = with_models(Path.cwd() / NAME, entries), os.path.realpath(NAME)
        if not os.access(real, os.W_OK):
            raise KilnError(f"{NAME} is read-only: make it writable")
        mode = os.stat(real).st_mode
        write_durably(real, content)
        os.chmod(real, mode)


def _from_ref(options: Options, downloader: Downloader) -> pinning.Sources:
    """Where the ref has only a big model, this takes it, and sets `options.prefer` so that the entry says so."""
    try:
        return downloader.from_ref(options.ref, options.repo, options.prefer)
    except pinning.NotAtRef:
        if not options.prefer:
            options.prefer = staging.BIG
            with contextlib.suppress(pinning.NotAtRef):
                return downloader.from_ref(options.ref, options.repo, options.prefer)
        raise


def _add_catalog(options: Options, registry: Registry, downloader: Downloader, keys: Keys) -> int:
    """Adds the models that the registry lacks. Those that it has stay as they are, so this can be run again."""
    listed = _read_catalog(options.catalog, options.format, downloader)
    importer = importing.Importer(registry, options.format, listed)
    new = [model for model in listed if not importer.is_present(model)]
    entries: dict[str, Keys] = {}
    sourceless, failed = [], {}
    try:
        for model in new:
            try:
                name, source = _with_source(model, importer, downloader, options.repo)
                entries[name] = source | importer.entry(model, name, keys)
            except NotAtRef:
                sourceless.append(importer.staged_name(model))
            except KilnError as error:
                failed[importer.staged_name(model)] = error
    finally:  # an interrupt keeps what has been downloaded so far
        if entries:
            _append(entries)
    print(f"added {counted(len(entries), 'model')} to {NAME}, which had {len(listed) - len(new)} of them already")
    added = load(Path.cwd()).models
    if unlisted := sorted({target for name in entries for target in added[name].targets} - {*registry.target_names()}):
        print(f"some are for {' or '.join(unlisted)}: to build them by default, add that to `target`")
    if sourceless:
        print(wrapped(inert(f"found no ONNX files, at a ref or in the staging root, for: {', '.join(sourceless)}")))
        print("put each one's files in a folder of that name in the registry's `staged` folder, and run this again")
    for name, cause in failed.items():
        print(wrapped(inert(f"could not add {name}: {cause}")))
    return int(bool(failed))


def _with_source(
    model: ImportedModel, importer: importing.Importer, downloader: Downloader, repo: str | None
) -> tuple[str, Keys]:
    """Returns the model's name in the registry, and its `onnx` if it needs one. Staged files win over a ref."""
    staged_as, files = importer.staged_files(model)
    if files:
        name = importer.new_name(model, staged_as)
        return name, {} if importer.is_staged_as(name, files) else {"onnx": pinning.from_files(files)}
    if not model.ref:
        raise NotAtRef(f"the catalog gives {model.id} no ref")
    print(f"looking for {inert(model.id)} at its ref", flush=True)
    sources = downloader.from_ref(model.ref, repo, staging.BIG if model.is_big else None)
    return importer.new_name(model, None), {"onnx": pinning.as_onnx(sources, model.is_big)}


def _read_catalog(place: str, form: str, downloader: Downloader) -> list[ImportedModel]:
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        path, label = Path(place), place
        if place.lower().startswith(("http://", "https://")):
            path, label = Path(folder, "catalog"), public(place)
            downloader.ask(Download(place, _MAX_CATALOG_BYTES, File(path)))
        try:
            with path.open("rb") as file:
                content = file.read(_MAX_CATALOG_BYTES + 1)
        except OSError as error:
            raise KilnError(f"cannot read the catalog {label}: {error.strerror}") from None
    if len(content) > _MAX_CATALOG_BYTES:
        raise KilnError(f"{label} is over {_MAX_CATALOG_BYTES >> 20} MiB, so it is no catalog")
    return importing.read_catalog(content, form, label)
