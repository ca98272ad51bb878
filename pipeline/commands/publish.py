"""`publish` puts a catalog and its files where a downloader looks. `catalog` lists the releases where they lie."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

from msgspec import structs

from modelkiln_runtime.errors import KilnError
from pipeline.commands.parser import ALL_VARIABLES, CommandArgument, Options, UsageError, command, flag
from pipeline.commands.targets import ChosenTargets
from pipeline.display.lines import Lines
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.registry import schema
from pipeline.registry.checking import require
from pipeline.registry.load import Registry
from pipeline.releases.publish.choosing import choose
from pipeline.releases.publish.destinations.opening import open_destination
from pipeline.releases.publish.formats import CATALOG_FORMATS
from pipeline.releases.publish.indexing import write_indexes
from pipeline.releases.publish.laying_out import begin, lay_out, name_strangers
from pipeline.releases.publish.objections import REASONS
from pipeline.releases.publish.published import Published, own_folder_of
from pipeline.releases.publish.sending import roll_back, send
from pipeline.text import suggest
from stages.forks.catalog_format import CatalogFormat
from stages.protocol.urls import has_login, public

# These are the flags that catalog formats add, each paired with its format's name.
_FORMAT_FLAGS = [(name, field) for name, kind in CATALOG_FORMATS.items() for field in dataclasses.fields(kind)]


def _flag_name(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


@command(
    CommandArgument("destination", help="a folder, or a URL such as s3://bucket/prefix or hf://buckets/me/models"),
    CommandArgument("models", nargs="*", metavar="MODEL", help="default: every model that has the format"),
    CommandArgument("--format", required=True, choices=CATALOG_FORMATS, help="whose downloader it is for"),
    CommandArgument(
        "--allow",
        action="append",
        default=[],
        metavar="REASON",
        help=f"let through what would be refused as {', '.join(REASONS)}",
    ),
    flag("--dry-run", help="say what would be sent"),
    CommandArgument(
        "--remove", action="append", default=[], metavar="ID", help="take an entry out; ID:egpu takes its eGPU build"
    ),
    flag("--rollback", help="put back the catalog, and its files, that the last publish replaced"),
    CommandArgument("--base-url", metavar="URL", help="where the destination is served (default: the registry's)"),
    *(CommandArgument(_flag_name(field.name), **field.metadata) for _, field in _FORMAT_FLAGS),
    variables=ALL_VARIABLES,
)
def publish(options: Options) -> int:
    allowed = [reason.strip() for word in options.allow for reason in word.split(",")]
    if unknown := [reason for reason in allowed if reason not in REASONS]:
        raise UsageError(f"there is no reason {unknown[0]!r}: {suggest(unknown[0], REASONS)}")
    format = _format(options)
    if options.rollback:
        if options.models or options.remove:
            raise UsageError("--rollback undoes a whole publish, and takes no model")
        with _published(options, format, None) as published:
            roll_back(published, begin(published, None), options.dry_run)
        return 0
    with _locked_projects(options) as projects, _published(options, format, projects[0].paths.published) as published:
        registry = projects[0].registry
        publication = begin(published, _base_url(options, registry))
        choose(projects, options.models, options.remove, format, allowed, publication)
        lay_out(published, publication, options.remove, allowed)
        models = [model for model in registry.all_models.values() if format.export in (None, *model.exports)]
        name_strangers(published, publication, {model.name: structs.asdict(model.entry.catalog) for model in models})
        send(published, publication, options.dry_run)
    return 0


@command(
    CommandArgument("--base-url", metavar="URL", help="where the folder of releases is served from"),
    variables=ALL_VARIABLES,
)
def catalog(options: Options) -> int:
    with _locked_projects(options) as projects:
        listed = [write_indexes(project, _base_url(options, project.registry)) for project in projects]
    return int(not any(listed))


@contextlib.contextmanager
def _locked_projects(options: Options) -> Iterator[list[Project]]:
    with ChosenTargets(options.variables) as chosen, contextlib.ExitStack() as stack:
        # The locks are taken in one order, so that no two commands wait for each other.
        for project in sorted(chosen.projects, key=lambda project: project.target.name):
            stack.enter_context(exclusive(project, Lines(project.paths, sys.stdout)))
        yield chosen.projects


@contextlib.contextmanager
def _published(options: Options, format: CatalogFormat, memory_file: str | None) -> Iterator[Published]:
    destination = open_destination(options.destination, own_folder_of(options.format), memory_file)
    with contextlib.closing(destination):
        yield Published(format, destination)


def _format(options: Options) -> CatalogFormat:
    given = {}
    for name, field in _FORMAT_FLAGS:
        if (value := getattr(options, field.name)) is not None:
            if name != options.format:
                raise UsageError(f"{_flag_name(field.name)} goes only with --format {name}")
            given[field.name] = value
    try:
        return CATALOG_FORMATS[options.format](**given)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _base_url(options: Options, registry: Registry) -> str | None:
    if options.base_url is not None:
        require(options.base_url, schema.Url, "--base-url")
    base_url: str | None = options.base_url or registry.settings.catalog.base_url
    if base_url and has_login(base_url):
        where = "--base-url" if options.base_url else "`catalog.base_url`"
        raise KilnError(f"{where} holds a login, which the catalog would show to everyone: give {public(base_url)}")
    return base_url
