"""The commands that take releases to a device: verify, split-file and join-file."""

from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from modelkiln_runtime.verify import FOLDER_HELP, REQUIRE_HELP, TUNE_HELP, verifiable_in
from pipeline.commands.parser import ALL_VARIABLES, CommandArgument, Options, command, flag
from pipeline.plan.paths import Paths
from pipeline.registry.load import NAME, Registry, RegistryModel, load
from pipeline.releases.verify import Verifier
from pipeline.target.target import Target


@command(
    CommandArgument("folder", nargs="?", type=Path, help=f"{FOLDER_HELP} (default: the registry's)"),
    CommandArgument("--tune", type=Path, metavar="NEW_FOLDER", help=TUNE_HELP),
    flag("--require-device", help=REQUIRE_HELP),
    variables=ALL_VARIABLES,
)
def verify(options: Options) -> int:
    folder = options.folder
    if options.tune and not folder:
        raise KilnError("--tune copies one release: name its folder")
    registry = load(Path.cwd()) if not folder or options.variables.target or Path(NAME).exists() else None
    target = (
        Target.of(registry, options.variables.target) if registry and (options.variables.target or not folder) else None
    )
    wanted: dict[Path, RegistryModel | None] = dict.fromkeys(verifiable_in(folder)) if folder else {}
    if registry and target and not folder:
        wanted |= _of_registry(registry, target, options.variables.all)
    failed = False
    with Verifier(registry, target) as verifier:
        if options.tune:
            print(f"tuned   {options.tune}: {verifier.tune(folder, options.tune)} kernels", flush=True)
            wanted = {options.tune: None}
        for release, model in wanted.items():
            found = verifier.verdict(release, model)
            found = found.requiring_device() if options.require_device else found
            print(found.report(model.name if model else str(release)), flush=True)
            failed |= bool(found.problems)
    return int(failed)


def _of_registry(registry: Registry, target: Target, everything: bool) -> dict[Path, RegistryModel]:
    paths = Paths(registry.root, target.name)
    releases = {Path(paths.release(name)): model for name, model in registry.models.items()}
    wanted = {
        path: model for path, model in releases.items() if everything or path.exists() or not model.entry.on_demand
    }
    if not wanted:
        raise KilnError(f"there is no release to verify for the target {target.name}: build one")
    return wanted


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
    for part in parts.split(file, folder, file.name, scheme, part_size_mib(scheme, part_mib) << 20):
        print(f"wrote {part}")
    print(f"wrote {folder / parts.index_name(file.name, scheme)}")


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
