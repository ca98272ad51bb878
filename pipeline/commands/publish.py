"""`publish` puts a catalog and its files where a downloader looks. `catalog` lists the releases where they lie."""

import contextlib
import dataclasses
import sys

from pipeline.commands.parser import ALL_VARIABLES, CommandArgument, Options, UsageError, command, flag
from pipeline.display.lines import Lines
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.registry import schema
from pipeline.registry.checking import require
from pipeline.releases.publish.choosing import choose
from pipeline.releases.publish.destination import Destination
from pipeline.releases.publish.formats import CATALOG_FORMATS
from pipeline.releases.publish.indexing import write_indexes
from pipeline.releases.publish.laying_out import lay_out
from pipeline.releases.publish.objections import REASONS
from pipeline.releases.publish.sending import send
from pipeline.text import suggest
from stages.forks.catalog_format import CatalogFormat
from stages.forks.publication import Publication

# These are the flags that catalog formats add, each paired with its format's name.
_FORMAT_FLAGS = [(name, field) for name, kind in CATALOG_FORMATS.items() for field in dataclasses.fields(kind)]


def _flag_name(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


@command(
    CommandArgument("destination", help="a folder, or an fsspec URL such as s3://bucket/prefix"),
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
    CommandArgument("--remove", action="append", default=[], metavar="ID", help="take an entry out of the catalog"),
    CommandArgument("--base-url", metavar="URL", help="where the destination is served (default: the registry's)"),
    *(CommandArgument(_flag_name(field.name), **field.metadata) for _, field in _FORMAT_FLAGS),
    variables=ALL_VARIABLES,
)
def publish(options: Options) -> int:
    allowed = [reason.strip() for word in options.allow for reason in word.split(",")]
    if unknown := [reason for reason in allowed if reason not in REASONS]:
        raise UsageError(f"there is no reason {unknown[0]!r}: {suggest(unknown[0], REASONS)}")
    format, base_url = _format(options), _base_url(options)
    with (
        Project.here(options.variables) as project,
        exclusive(project, Lines(project.paths, sys.stdout)),
        contextlib.closing(Destination(options.destination, project.paths.published)) as destination,
    ):
        publication = Publication(destination.read, base_url or project.registry.settings.catalog.base_url)
        releases = choose(project, options.models, options.remove, format.export, allowed, publication)
        lay_out(format, releases, options.remove, destination, publication)
        send(publication, destination, options.dry_run)
    return 0


@command(
    CommandArgument("--base-url", metavar="URL", help="where the folder of releases is served from"),
    variables=ALL_VARIABLES,
)
def catalog(options: Options) -> int:
    base_url = _base_url(options)
    with Project.here(options.variables) as project, exclusive(project, Lines(project.paths, sys.stdout)):
        return int(not write_indexes(project, base_url))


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


def _base_url(options: Options) -> str | None:
    base_url: str | None = options.base_url
    if base_url is not None:
        require(base_url, schema.Url, "--base-url")
    return base_url
