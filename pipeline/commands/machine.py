"""The commands about this machine: doctor, worker and bench."""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.toolchain import NO_COMPILER, STAND_IN
from modelkiln_runtime.run import host
from pipeline import cluster
from pipeline.cache import settings as remote_settings
from pipeline.cache_folder import default_folder
from pipeline.cluster.orders import OrderRunner
from pipeline.commands.parser import ALL_VARIABLES, CommandArgument, Options, command, flag
from pipeline.digests import Digests
from pipeline.project import Project
from pipeline.registry.load import NAME, Registry, load
from pipeline.target import cross
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from pipeline.target.toolchain import Toolchains
from pipeline.variables import Variables
from stages.protocol.capabilities import Capabilities, FindCapabilities
from stages.protocol.code import ROOT
from stages.protocol.machine import cores
from stages.protocol.params import Uses


@command(variables=("target",))
def doctor(options: Options) -> int:
    with contextlib.ExitStack() as stack:
        registry, servers = _registry(stack), stack.enter_context(contextlib.closing(ForkServers()))
        names = registry.target_names(options.variables.target) if options.variables.target else registry.targets
        width = max(map(len, names))
        for target in (Target.of(registry, name) for name in names):
            if target.ssh:
                print(f"{target.name:{width}}  ssh     {_device_verdict(registry, target)}", flush=True)
            else:
                print(f"{target.name:{width}}  native  {_verdict(servers, target.with_cross(False))}", flush=True)
            if cross.supports(target):
                print(f"{target.name:{width}}  cross   {_verdict(servers, target.with_cross(True))}", flush=True)
    return 0


def _device_verdict(registry: Registry, target: Target) -> str:
    """Connects to the device even if its toolchain is remembered."""
    with Project(registry, Variables(target=target.name, cross=False)) as project:
        assert project.device
        try:
            project.device.refresh()
            tools = project.toolchains.found_here()
            allowed = _listed(project.device.call(FindCapabilities(tools), on_event=lambda note: None))
        except KilnError as error:
            return f"no   {error}"
    libraries = tools["libraries"]
    versions = f"Python {libraries['python']}, NumPy {libraries['numpy']}"
    return f"yes  {tools['arch']}, with {tools['compiler']}, {versions}{allowed}"


def _verdict(servers: ForkServers, target: Target) -> str:
    """Finds the toolchain just as a build does, so the two cannot disagree."""
    toolchains = Toolchains(target, Digests(os.devnull), servers)
    try:
        tools = toolchains[Uses.DEVICE]
        found = call(servers, toolchains.device_launch(), FindCapabilities(tools), cache=str(default_folder()))
    except KilnError as error:
        return f"no   {error}"
    if NO_COMPILER in tools["compiler"] or STAND_IN in tools["compiler"]:
        needs = "; ".join(tools["device_needs"])
        stand_in = f", with {tools['compiler']}" if STAND_IN in tools["compiler"] else ""
        return f"yes  {tools['arch']}{stand_in}, only for `validate`: a release needs {needs}{_listed(found)}"
    return f"yes  {tools['arch']}, with {tools['compiler']}{_listed(found)}"


def _listed(found: Capabilities) -> str:
    """Formats the capabilities as indented lines, to go below the target's line."""
    names = ", ".join(found.names)
    return "".join(f"\n    {line}" for line in (f"has {names or 'only a plain build'}", *found.explained()))


@command(
    CommandArgument("scheduler", nargs="?", help="tcp://HOST:PORT, or tls://"),
    CommandArgument("-n", type=int, help="steps at once (default: one for each core)"),
    CommandArgument("--listen", default="127.0.0.1", metavar="HOST", help="this worker's own (default: loopback)"),
    variables=ALL_VARIABLES,
)
def worker(options: Options) -> int:
    scheduler, jobs = options.scheduler or options.variables.cluster or "", cores() if options.n is None else options.n
    if jobs < 1:
        raise KilnError("-n takes the number of steps to run at once")
    with contextlib.ExitStack() as stack:
        registry = _registry(stack)
        settings = remote_settings.for_cluster(scheduler, remote_settings.read(registry))
        with cluster.needing_dask():
            from pipeline.cluster.worker import work
        runner = OrderRunner(_projects(registry, options.variables), settings, jobs, _say)
        stack.callback(runner.close)
        work(scheduler, options.listen, jobs, runner, _say)
    return 0


def _say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)


def _registry(stack: contextlib.ExitStack) -> Registry:
    """Loads the registry in this folder, or else an empty one, which has the built-in targets."""
    if Path(NAME).exists():
        return load(Path.cwd())
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelkiln-")))
    (folder / NAME).write_text("version: 1\n", encoding="utf-8")
    return load(folder)


def _projects(registry: Registry, variables: Variables) -> list[Project]:
    """Opens a project for each target that this machine can build. A target that the user named must be one."""
    projects = []
    for name in registry.target_names(variables.target) if variables.target else registry.targets:
        try:
            with Project(registry, msgspec.structs.replace(variables, target=name)) as project:
                _say(f"{name}: {_describe(project)}")
            projects.append(project)
        except KilnError as error:
            if variables.target:
                raise
            _say(f"{name}: not here: {error}")
    if not projects:
        raise KilnError("this machine can build no target")
    return projects


def _describe(project: Project) -> str:
    if project.toolchains.remote:
        raise KilnError("it builds over ssh")
    tools, target = project.toolchains.found_here(), project.target
    if target.gpus:
        return f"pin it with {msgspec.json.encode(project.toolchains.device_here()).decode()}"
    if not target.cross and not target.python:
        is_foreign = tools["arch"].split(",")[0] != host.machine()
        if is_foreign or (host.cpu_features() and set(tools["cpu_features"]) - set(host.cpu_features())):
            raise KilnError(f"this processor cannot run code for {tools['arch']}")
    return f"{tools['arch']}, {tools['compiler']}"


@command(
    CommandArgument("names", nargs="*", metavar="NAME", help="those of docs/benchmarks.md (default: all)"),
    flag("--no-beam", help="leave out tinygrad's own search, which is very slow"),
    flag("--quick", help="only show that they work, with small models"),
    CommandArgument(
        "--seeds", type=int, metavar="N", help="how many seeds a sweep takes (default: 20; bump 16, build 3)"
    ),
    CommandArgument("--only", action="append", default=[], metavar="WORDS", help="only the faults or sweeps so named"),
    variables=ALL_VARIABLES,
)
def bench(options: Options) -> int:
    if not Path(ROOT, "benchmarks/command.py").is_file():
        raise KilnError("the benchmarks are not part of the installed package: run `doit bench` in a checkout")
    sys.path.insert(0, ROOT)
    return int(importlib.import_module("benchmarks.command").run(options))
