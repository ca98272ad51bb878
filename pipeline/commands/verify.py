"""`modelkiln verify`"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.verify import TUNE_HELP, releases_in
from pipeline.commands.table import Parser
from pipeline.plan.paths import Paths
from pipeline.registry.load import NAME, Model, Registry, load
from pipeline.releases import verify
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("verify")
    parser.add_argument("folder", nargs="?", type=Path, help="a release, or a folder of them (default: the registry's)")
    parser.add_argument("--tune", type=Path, metavar="NEW_FOLDER", help=TUNE_HELP)
    options = parser.parse_args(arguments)
    folder = options.folder
    if options.tune and not folder:
        raise KilnError("--tune copies one release: name its folder")
    registry = load(Path.cwd()) if not folder or variables.target or Path(NAME).exists() else None
    target = Target.of(registry, variables.target) if registry and (variables.target or not folder) else None
    wanted: dict[Path, Model | None] = dict.fromkeys(releases_in(folder)) if folder else {}
    if registry and target and not folder:
        wanted |= _of_registry(registry, target, variables.all)
    failed = False
    with contextlib.closing(ForkServers()) as servers:
        if options.tune:
            _tune(servers, folder, options.tune, registry, target)
            wanted = {options.tune: None}
        for release, model in wanted.items():
            verdict = verify.verdict(servers, release, registry, target, model)
            print(verdict.report(model.name if model else str(release)), flush=True)
            failed |= bool(verdict.problems)
    return int(failed)


def _of_registry(registry: Registry, target: Target, everything: bool) -> dict[Path, Model]:
    paths = Paths(registry.root, target.name)
    releases = {Path(paths.release(name)): model for name, model in registry.models.items()}
    wanted = {
        path: model for path, model in releases.items() if everything or path.exists() or not model.entry.on_demand
    }
    if not wanted:
        raise KilnError(f"there is no release to verify for the target {target.name}: build one")
    return wanted


def _tune(servers: ForkServers, folder: Path, copy: Path, registry: Registry | None, target: Target | None) -> None:
    with Release(folder) as release:
        launch = verify.launch_for(release.manifest, registry, target)
    kernels = call(
        servers, launch, "tuned_copy", inputs={"release": os.path.abspath(folder), "copy": os.path.abspath(copy)}
    )
    print(f"tuned   {copy}: {kernels} kernels", flush=True)
