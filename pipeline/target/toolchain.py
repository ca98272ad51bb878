"""What a step is built with, found without importing any of it."""

import importlib.metadata
import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.tinygrad_tree import Tree
from modelkiln_runtime.format.toolchain import STAND_IN, Toolchain, fingerprint, tinygrad_files
from modelkiln_runtime.run import host
from pipeline.digests import Digests
from pipeline.target import cross, environment
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from stages.protocol.capabilities import WITHOUT
from stages.protocol.describe import DescribeToolchain, ToolchainFacts
from stages.protocol.failures import StageFailed
from stages.protocol.launch import Launch, package_folder
from stages.protocol.params import Uses

_TARGETS_LIBRARIES = ("numpy", "onnx", "onnxruntime")  # a target with its own Python has its own of these
LIBRARIES = (*_TARGETS_LIBRARIES, "onnx_ir")
_DESCRIBE_TIMEOUT_S = 300
_BASELINE_FEATURES = {"x86_64,x86-64-v3": ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"), "arm64,generic": ()}


@dataclass(frozen=True)
class System:
    """The part of a toolchain that comes with the machine on which a target's devices are."""

    machine: str
    cpu_features: tuple[str, ...]  # this and `clang` are empty unless the target uses the processor
    clang: str | None
    libraries: dict[str, str]
    devices: dict[str, str] = field(default_factory=dict)  # as `describe_devices` gives them


def describe_devices(target: Target, describe: Callable[[DescribeToolchain], ToolchainFacts]) -> dict[str, str]:
    """Asks tinygrad for the `arch` and `compiler` that pin a target. clang's version is known without asking."""
    has_clang = environment.cpu_spec(target).renderer == "CLANG"
    found = [
        describe(DescribeToolchain(device=device)) for device in target.devices if not (device == "CPU" and has_clang)
    ]
    return {"arch": found[0].arch, "compiler": ", ".join(each.compiler for each in found)} if found else {}


class Toolchains:
    """Each part is found when a step first needs it, so a fetch needs no device and metadata no compiler."""

    def __init__(self, target: Target, digests: Digests, servers: ForkServers) -> None:
        self._target, self._digests, self._servers = target, digests, servers
        self._stand_in: Target | None = None
        self._identities: dict[str, tuple[int, ...]] = {}  # the identity of each file when its version was read
        self._known: dict[Uses, dict[str, Any] | KilnError] = {}
        self._device: dict[str, str] | None = None
        self._unpinned: dict[str, Any] | None = None
        self._lock = threading.RLock()
        self.remote: Callable[[], System] | None = None  # is set if the devices are on another machine

    def __getitem__(self, uses: Uses) -> dict[str, Any]:
        with self._lock:
            if uses not in self._known:
                try:
                    self._known[uses] = self._find(uses)
                except KilnError as error:
                    self._known[uses] = error
        if isinstance(known := self._known[uses], KilnError):
            raise known
        return known

    def _find(self, uses: Uses) -> dict[str, Any]:
        match uses:
            case Uses.NOTHING:
                return {}
            case Uses.LIBRARIES:
                return {"libraries": self._own_libraries}
            case Uses.TINYGRAD:
                tree = Tree(Path(self.package))
                if problem := tree.build_problem:
                    raise KilnError(problem)
                tree.settings(self._target.env)  # this refuses what this tinygrad cannot be told
                found = self._target_python
                libraries = self._own_libraries | (found.libraries if found else {})
                env = environment.for_another_python(self._target)
                return {"tinygrad": fingerprint(self.keyed_tinygrad_files), "libraries": libraries, "env": env}
            case Uses.DEVICE:
                return self._with_devices(self._pin)
            case Uses.DESCRIPTION:
                return self[Uses.DEVICE] | self._commit()

    def upgraded(self) -> str | None:
        """Names a file of a library or a compiler that has been replaced since its version went into the keys."""
        return next((path for path, then in list(self._identities.items()) if _identity(path) != then), None)

    def _watch(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._identities.setdefault(path, _identity(path))

    def device_launch(self) -> Launch:
        """How to start a process that uses the device. A cross-build's toolchain decides which device that is."""
        if self._target.cross:
            self[Uses.DEVICE]
        return environment.launch(self._stand_in or self._target, own_python=False)

    def _describe(self, query: DescribeToolchain, stand_in: Target | None = None) -> ToolchainFacts:
        self._watch(value for name, value in self._target.env.items() if name.endswith("_PATH") and query.device)
        launch = environment.launch(stand_in or self._target, own_python=False)
        self._watch((found := call(self._servers, launch, query, _DESCRIBE_TIMEOUT_S)).files)
        return found

    def _clang_version(self) -> str:
        self._watch(host.find_clang()[:1])
        return host.clang_version()

    @cached_property
    def _own_libraries(self) -> dict[str, str]:
        self._watch(f"{folder}/__init__.py" for folder in map(package_folder, LIBRARIES) if folder)
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        try:
            return {"python": python} | {name: importlib.metadata.version(name) for name in LIBRARIES}
        except importlib.metadata.PackageNotFoundError as error:
            raise KilnError(f"{error.name} is not installed: run `pip install {error.name}`") from None

    @cached_property
    def _target_python(self) -> ToolchainFacts | None:
        return self._describe(DescribeToolchain(_TARGETS_LIBRARIES)) if self._target.python else None

    @cached_property
    def package(self) -> str:
        if folder := self._target.tinygrad:
            if not (folder / "tinygrad/__init__.py").is_file():
                raise KilnError(
                    f"the target {self._target.name} names the tinygrad in {folder}, but there is no "
                    "tinygrad/__init__.py there: give the folder that holds the package, and check out its submodule"
                )
            return str(folder / "tinygrad")
        if package := self._target_python.tinygrad if self._target_python else package_folder("tinygrad"):
            return package
        raise KilnError("tinygrad is not installed: run `pip install tinygrad`, or give the target a `tinygrad` folder")

    @cached_property
    def keyed_tinygrad_files(self) -> dict[str, str]:
        """The hashes of tinygrad's files when this build first read them. Its keys hold these."""
        return self.tinygrad_files()

    def tinygrad_files(self) -> dict[str, str]:
        """The hashes of tinygrad's files as they are now."""
        return tinygrad_files(self.package, self._digests.file)

    @property
    def _pin(self) -> dict[str, str] | None:
        """The `arch` and `compiler` that the target states, so that its keys need no device."""
        arch, compiler = self._target.entry.arch, self._target.entry.compiler
        return {"arch": arch, "compiler": compiler} if arch and compiler and self._target.gpus else None

    def device_here(self) -> dict[str, str]:
        """Asks the device for its `arch` and `compiler`, whatever the target pins."""
        with self._lock:
            if self._device is None:
                self._device = self.remote().devices if self.remote else describe_devices(self._target, self._describe)
            return self._device

    def found_here(self) -> dict[str, Any]:
        """The whole toolchain that the devices' machine has, whatever the target pins."""
        with self._lock:
            self._unpinned = self._unpinned or (self._with_devices(None) if self._pin else self[Uses.DEVICE])
            return self._unpinned

    def _with_devices(self, pin: dict[str, str] | None) -> dict[str, Any]:
        target, base = self._target, self[Uses.TINYGRAD]
        if target.cross:
            return self._for_a_cross_build()
        system = self.remote() if self.remote else self._own_system(base["libraries"])
        target = replace(target, machine=system.machine)
        arch, compilers, features = environment.cpu_arch(target), list(filter(None, [system.clang])), []
        if "CPU" in target.devices:
            features = list(_BASELINE_FEATURES.get(arch, system.cpu_features))
        if found := pin or self.device_here():
            arch, compilers = arch if target.device == "CPU" else found["arch"], [found["compiler"], *compilers]
        env = environment.settings(target)
        tools = Toolchain(
            base["tinygrad"], target.device, target.warp_device, arch, ", ".join(compilers), env, system.libraries
        )
        return asdict(tools) | {"cpu_features": features, "device_needs": []}

    def _own_system(self, libraries: dict[str, str]) -> System:
        if "CPU" not in self._target.devices:
            return System(host.machine(), (), None, libraries)
        return System(host.machine(), host.cpu_features(), self._clang_version(), libraries)

    def _for_a_cross_build(self) -> dict[str, Any]:
        target, base = self._target, self[Uses.TINYGRAD]
        env, arch = environment.settings(target), cross.arch(target)
        if cross.switches_off_the_emulator(target):
            return self._with_a_stand_in(f"the target's {WITHOUT} says so")
        try:
            found = [self._describe(DescribeToolchain(device=device, cross=True)) for device in target.devices]
        except StageFailed as error:
            if not error.failure.crash:
                raise
            return self._with_a_stand_in(f"its trial crashed with {error.failure.crash}")
        if problem := next((each.problem for each in found if each.problem), None):
            return self._with_a_stand_in(problem)
        compiler = ", ".join(filter(None, [*(each.compiler for each in found), self._clang_version()]))
        tools = Toolchain(
            base["tinygrad"], target.device, target.warp_device, arch, compiler, env, base["libraries"], cross=True
        )
        return asdict(tools) | {"cpu_features": [], "device_needs": [each.needs for each in found]}

    def _with_a_stand_in(self, why_no_emulator: str) -> dict[str, Any]:
        """This toolchain names the device that really runs, so no key of it is one of the emulator's or a QCOM's."""
        stand_in, base = cross.opencl_stand_in(self._target, why_no_emulator), self[Uses.TINYGRAD]
        try:
            found = self._describe(DescribeToolchain(device=stand_in.device, stands_in=True), stand_in)
        except StageFailed as error:
            raise cross.no_stand_in(self._target, why_no_emulator, str(error).partition(", which needs")[0]) from None
        if found.problem:
            raise cross.no_stand_in(self._target, why_no_emulator, f"the driver is {found.arch}, and {found.problem}")
        self._stand_in = stand_in
        clang = [self._clang_version()] if "CPU" in stand_in.devices else []
        compiler = ", ".join([found.compiler, *clang, STAND_IN])
        device, env = stand_in.device, environment.settings(stand_in)
        tools = Toolchain(base["tinygrad"], device, device, found.arch, compiler, env, base["libraries"])
        return asdict(tools) | {"cpu_features": [], "device_needs": [f"the emulator, which is off ({why_no_emulator})"]}

    def _commit(self) -> dict[str, Any]:
        """Git is asked only in a checkout of tinygrad itself: around a plain copy, it would give the fork's commit."""
        checkout = Path(self.package).parent
        if not (checkout / ".git").exists():
            stated = checkout / "TINYGRAD_COMMIT"  # as StarPilot has beside its copy
            commit = stated.read_text("utf-8-sig", "replace").strip().lower() if stated.is_file() else ""
            return {"tinygrad_commit": commit or None}
        git = ["git", "--no-optional-locks", "-C", str(checkout)]
        commit = host.first_line_of([*git, "rev-parse", "--verify", "--quiet", "HEAD"])
        edits = host.first_line_of([*git, "status", "--porcelain", "--", "tinygrad", ":!*.pyc", ":!*__pycache__*"])
        return {"tinygrad_commit": commit or None} | ({"tinygrad_is_edited": True} if edits else {})


def _identity(path: str) -> tuple[int, ...]:
    """Leaves out the change time, which moves when an installer links the same file into another environment."""
    if not os.path.isfile(path):
        return ()
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def mismatch(wanted: dict[str, Any], found: dict[str, Any]) -> str:
    """Says how two toolchains differ, or nothing if they are equal."""
    differences = []
    for name in wanted | found:
        ours, theirs = wanted.get(name), found.get(name)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            differences.append(mismatch(ours, theirs))
        elif ours != theirs:
            differences.append(
                f"{name} is {'unset' if theirs is None else theirs}, not {'unset' if ours is None else ours}"
            )
    return "; ".join(filter(None, differences))
