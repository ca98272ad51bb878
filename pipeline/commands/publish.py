"""`publish`: a catalog and its files, where a downloader looks for them."""

import contextlib
import sys
from pathlib import PurePosixPath

from pipeline.commands.parser import ALL_VARIABLES, Argument, Options, UsageError, command, flag
from pipeline.display.lines import Lines
from pipeline.execute.build import exclusive
from pipeline.project import Project
from pipeline.registry import schema
from pipeline.registry.checking import require
from pipeline.releases.publish import choosing, own, sending, starpilot, sunnypilot
from pipeline.releases.publish.destination import Destination
from pipeline.releases.publish.publication import Publication
from pipeline.text import suggest

_OWN = "modelkiln"
_LAYOUTS = {"starpilot": starpilot.lay_out, "sunnypilot": sunnypilot.lay_out, _OWN: own.lay_out}


@command(
    Argument("destination", help="a folder, or an fsspec URL such as s3://bucket/prefix"),
    Argument("models", nargs="*", metavar="MODEL", help="default: every model that has the format"),
    Argument("--format", required=True, choices=_LAYOUTS, help="whose downloader it is for"),
    Argument(
        "--allow",
        action="append",
        default=[],
        metavar="REASON",
        help=f"let through what would be refused as {', '.join(choosing.REASONS)}",
    ),
    flag("--dry-run", help="say what would be sent"),
    Argument("--remove", action="append", default=[], metavar="ID", help="take an entry out of the catalog"),
    Argument("--base-url", metavar="URL", help="where the destination is served (default: the registry's)"),
    Argument("--catalog", metavar="PATH", help="sunnypilot's catalog, within the destination"),
    Argument("--selector-version", type=int, metavar="N", help="sunnypilot's REQUIRED_JSON_VERSION"),
    variables=ALL_VARIABLES,
)
def publish(options: Options) -> int:
    allowed = [reason.strip() for word in options.allow for reason in word.split(",")]
    if unknown := [reason for reason in allowed if reason not in choosing.REASONS]:
        raise UsageError(f"there is no reason {unknown[0]!r}: {suggest(unknown[0], choosing.REASONS)}")
    if options.format != "sunnypilot" and (options.catalog or options.selector_version is not None):
        raise UsageError("--catalog and --selector-version go only with --format sunnypilot")
    if options.catalog and {"/", ".."} & set(PurePosixPath(options.catalog).parts):
        raise UsageError("--catalog is a path within the destination")
    if options.base_url is not None:
        require(options.base_url, schema.Url, "--base-url")
    with (
        Project.here(options.variables) as project,
        exclusive(project, Lines(project.paths, sys.stdout)),
        contextlib.closing(Destination(options.destination, project.paths.published)) as destination,
    ):
        base_url = options.base_url or project.registry.settings.catalog.base_url
        publication = Publication(destination, base_url, options.catalog, options.selector_version, options.remove)
        export = None if options.format == _OWN else options.format
        _LAYOUTS[options.format](choosing.choose(project, options.models, export, allowed, publication), publication)
        sending.send(publication, options.dry_run)
    return 0
