"""The commands that take releases to a device: verify, split-file and join-file."""

from collections.abc import Mapping
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from modelkiln_runtime.verify import ALLOW_HELP, FOLDER_HELP, REQUIRE_HELP, TUNE_HELP, verifiable_in
from pipeline import own_files
from pipeline.commands.parser import ALL_VARIABLES, CommandArgument, Options, UsageError, command, flag
from pipeline.plan.paths import Paths
from pipeline.registry.load import NAME, Registry, RegistryModel, load
from pipeline.releases.publish.formats import CATALOG_FORMATS
from pipeline.releases.publish.published import own_folder_of
from pipeline.releases.verify import Verifier
from pipeline.target.target import Target


@command(
    CommandArgument("folder", nargs="?", help=f"{FOLDER_HELP} (default: the registry's); with --format, a URL"),
    CommandArgument("--format", choices=CATALOG_FORMATS, help="fetch a published catalog as this downloader does"),
    CommandArgument("--tune", type=Path, metavar="NEW_FOLDER", help=TUNE_HELP),
    flag("--require-device", help=REQUIRE_HELP),
    CommandArgument("--allow", choices=["unchecked"], help=ALLOW_HELP),
    variables=ALL_VARIABLES,
)
def verify(options: Options) -> int:
    if options.format or _is_url(options.folder):
        return _verify_published(options)
    folder, given = Path(options.folder) if options.folder else None, options.variables.target
    if options.tune and not folder:
        raise KilnError("--tune copies one release: name its folder")
    if folder:
        registry = load(Path.cwd()) if given or Path(NAME).exists() else None
        wanted = dict.fromkeys(verifiable_in(folder))
        with Verifier(registry, Target.of(registry, given) if registry and given else None) as verifier:
            if options.tune:
                print(f"tuned   {options.tune}: {verifier.tune(folder, options.tune)} kernels", flush=True)
                wanted = {options.tune: None}
            return int(not _verify_each(verifier, wanted, options))
    registry = load(Path.cwd())
    targets = {name: _of_registry(registry, name, options.variables.all) for name in registry.target_names(given)}
    if not any(targets.values()):
        raise KilnError(f"there is no release to verify for the target {', '.join(targets)}: build one")
    passed = []
    for name, releases in targets.items():
        if len(targets) > 1:
            print(f"[{name}]", flush=True)
        with Verifier(registry, Target.of(registry, name)) as verifier:
            passed.append(_verify_each(verifier, releases, options))
    return int(not all(passed))


def _verify_each(verifier: Verifier, releases: Mapping[Path, RegistryModel | None], options: Options) -> bool:
    passed = True
    for release, model in releases.items():
        found = verifier.verdict(release, model).judged(options.require_device, bool(options.allow))
        print(found.report(model.name if model else str(release)), flush=True)
        passed &= not found.problems
    return passed


def _verify_published(options: Options) -> int:
    from pipeline.releases.publish.downloading import verify_site  # importing requests is slow

    if not options.format or not _is_url(options.folder):
        raise UsageError("a published catalog takes both its http:// or https:// URL and --format")
    if options.tune or options.require_device or options.allow:
        raise UsageError("--tune, --allow and --require-device are for a release's folder, and not for a URL")
    return int(not verify_site(options.folder, CATALOG_FORMATS[options.format](), own_folder_of(options.format)))


def _is_url(place: str | None) -> bool:
    return (place or "").lower().startswith(("http://", "https://"))


def _of_registry(registry: Registry, target: str, everything: bool) -> dict[Path, RegistryModel]:
    paths = Paths(registry.root, target)
    releases = {Path(paths.release(name)): model for name, model in registry.for_target(target).models.items()}
    return {path: model for path, model in releases.items() if everything or path.exists() or not model.entry.on_demand}


@command(
    CommandArgument("file", type=Path, help="it is kept"),
    CommandArgument("--scheme", choices=parts.DEFAULT_PART_MIB, default="parts", help="default: parts"),
    CommandArgument("--part-mib", type=int, metavar="1..99", help="default: 95 for parts, 45 for chunks"),
    CommandArgument("--output-dir", type=Path, metavar="FOLDER", help="default: beside the file"),
)
def split_file(options: Options) -> int:
    split(options.file, options.output_dir or options.file.parent, options.scheme, options.part_mib)
    return 0


def split(file: Path, folder: Path, scheme: str, part_mib: int | None) -> None:
    if not file.is_file():
        raise KilnError(f"cannot split {file}: it does not exist, or is not a file")
    index = folder / parts.index_name(file.name, scheme)
    if index.is_file() and len(index.read_bytes().strip().splitlines()) > 1:  # such as a list of several checksums
        raise own_files.in_the_way(index, f"the index of the {scheme}")
    for part in parts.split(file, folder, file.name, scheme, part_size_mib(scheme, part_mib) << 20):
        print(f"wrote {part}")
    print(f"wrote {index}")


def part_size_mib(scheme: str, asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= 99:
        raise KilnError(f"a part holds from 1 to 99 MiB, not {asked}")
    return asked or parts.DEFAULT_PART_MIB[scheme]


@command(
    CommandArgument("file", type=Path, help="the whole file's name, or any of its parts; they are kept"),
    CommandArgument("--output", type=Path, metavar="FILE", help="default: the whole file's name"),
    flag("--force", help="replace a file that is there"),
)
def join_file(options: Options) -> int:
    file = options.file
    if (whole := parts.whole_of(str(file))) and not parts.find(file):
        file = Path(whole)
    destination = options.output or file
    if parts.find(file) and destination.exists() and not options.force:
        raise KilnError(f"{destination} is there already: replace it with --force, or give another --output")
    parts.join(file, destination)
    print(f"wrote {destination}")
    return 0
