"""What a tinygrad's source says about it, found without importing it.

Forks vendor commits between releases, so a version number says little. Each older behaviour is recognised by its own
source, and a tree that shows none of them is taken to behave as the newest.
"""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..errors import KilnError
from .devices import Dev, DeviceSpec, facts_of

FLOOR = "commit d2bb1bcb of August 2025, which openpilot 0.10.0 pins"
HOST_SETTING = "HCQ_RUNTIME_DEV"  # names the device that runs the programs which submit a GPU's kernels
OUTSIDE_READER = "../extra/onnx.py"  # relative to the package; it lay there until 14 August 2025


@dataclass(frozen=True)
class Tree:
    package: Path  # the folder that holds tensor.py

    @classmethod
    def importable(cls) -> Self | None:
        found = importlib.util.find_spec("tinygrad")
        return cls(Path(found.origin).parent) if found and found.origin else None

    def _has(self, name: str) -> bool:
        return (self.package / name).exists()

    def _says(self, name: str, pattern: str) -> bool:
        return self._has(name) and bool(re.search(pattern.encode(), (self.package / name).read_bytes()))

    @property
    def age_problem(self) -> str | None:
        """Says so if the tree is too old. The folder codegen/opt came four days before the oldest usable commit."""
        if self._has("codegen/opt/__init__.py") or self._has("nn/onnx.py"):
            return None
        return f"the tinygrad in {self.package.parent} is older than the oldest that modelkiln works with, {FLOOR}"

    @property
    def reader(self) -> str:
        """The file that defines OnnxRunner, which need not be there."""
        if self._has("nn/onnx.py") or not self._has("frontend/onnx.py"):
            return "nn/onnx.py"
        return OUTSIDE_READER if self._says("frontend/onnx.py", r"from extra\.onnx import") else "frontend/onnx.py"

    @property
    def build_problem(self) -> str | None:
        if self.age_problem or self._has(self.reader):
            return self.age_problem
        return (
            f"the tinygrad in {self.package.parent} lacks its ONNX reader, {(self.package / self.reader).resolve()}: "
            "give the target a whole checkout"
        )

    @property
    def old_names(self) -> dict[str, str]:
        """Maps a device's present name to the one that this tree has for it."""
        return {"CL": "GPU"} if self._has("runtime/ops_gpu.py") and not self._has("runtime/ops_cl.py") else {}

    @property
    def takes_cpu_arch(self) -> bool:
        """Whether `DEV` can name a processor. Older trees always ask clang for the builder's own."""
        return self._dev_takes("arch") and not self._says("runtime/support/compiler_cpu.py", "'-march=native'")

    @property
    def suits_the_emulator(self) -> bool:
        """Whether a cross-build can translate its instructions, as from 20 August 2026 to release 0.14.0."""
        return self._says("engine/realize.py", "def lower_and_compile") and self._says(
            "engine/jit.py", "class GraphRunner"
        )

    def compiles_host_code(self, env: Mapping[str, str]) -> bool:
        """Whether a GPU's JIT holds a program for the processor, which submits its kernels. tinygrad calls that HCQ2.

        Up to release 0.14.0 a target has to ask for it. In later trees it is the only way for most GPUs.
        """
        if DeviceSpec.parse(env.get(HOST_SETTING, "CPU")).name != "CPU":
            return False
        if self._says("engine/realize.py", r'getenv\("HCQ2"\)'):
            return env.get("HCQ2", "0") not in ("", "0")
        is_before_hcq2 = self._has("runtime/support/hcq.py") and not self._has("runtime/support/hcq2.py")
        return not is_before_hcq2 or self._says("helpers.py", HOST_SETTING)

    def _dev_takes(self, part: str) -> bool:
        if self._says("helpers.py", r"class Target\b"):
            return self._says("helpers.py", rf"class Target\b.*\n(?: .*\n|\n)*? +{part} *:")
        return not self._says("device.py", r'getenv\("DEV"') and not self._says("helpers.py", r'ContextVar\("DEV"')

    def settings(self, env: Mapping[str, str]) -> dict[str, str]:
        """Targets spell their settings as tinygrad 0.14 does. These say the same to this tree."""
        settings = dict(env)
        specs = [self._spec(spec, settings) for spec in Dev.parse(env["DEV"]).specs]
        if not self._dev_takes("renderer") or self._says("helpers.py", r"_value = Target\(\)"):
            specs, others = specs[:1], specs[1:]  # until 15 April 2026
            settings |= {f"{other.name}_CC": other.renderer for other in others if other.renderer}
        settings["DEV"] = str(Dev(tuple(specs)))
        if (host := next((spec for spec in specs[1:] if spec.name == "CPU"), None)) and self.compiles_host_code(env):
            # The newest trees take the host's compiler and architecture from this setting, and earlier ones from DEV.
            is_newest = self._says("helpers.py", rf'_DEV\("{HOST_SETTING}"') or not self._has("runtime/support/hcq2.py")
            settings[HOST_SETTING] = str(host) if is_newest else "CPU"
        has_textures = facts_of(Dev.parse(env["DEV"]).default.name).textures
        if env.get("IMAGE") == "1" and has_textures and self._says("tensor.py", "IMAGE >= 2"):
            settings["IMAGE"] = "2"  # that value gave textures until March 2026
        return settings

    def _spec(self, spec: DeviceSpec, settings: dict[str, str]) -> DeviceSpec:
        """Moves into `settings` each part that this tree's `DEV` cannot hold. They came one by one, in April 2026."""
        spec = replace(spec, name=self.old_names.get(spec.name, spec.name))
        interface, _, indices = spec.interface.partition(":")
        if indices and not self._dev_takes("indices"):
            settings["HCQ_VISIBLE_DEVICES"], spec = indices, replace(spec, interface=interface)
        if not self._dev_takes("interface"):
            settings |= {f"{spec.name}_IFACE": interface} if interface else {}
            spec = replace(spec, interface="")
        if not (self.takes_cpu_arch if spec.name == "CPU" else self._dev_takes("arch")):
            spec = replace(spec, arch="")
        if not self._dev_takes("renderer"):
            settings |= self._renderer_switch(spec)
            return replace(spec, renderer="")
        is_renamed = spec.renderer == "CLANG" and self._says("renderer/cstyle.py", "class ClangJITRenderer")
        return replace(spec, renderer="CLANGJIT") if is_renamed else spec

    def _renderer_switch(self, spec: DeviceSpec) -> dict[str, str]:
        if spec.renderer in ("", "CLANG", "CL", spec.name):  # the devices' defaults
            return {}
        source = f"runtime/ops_{spec.name.lower()}.py"
        if not self._says(source, rf"{re.escape(spec.renderer)}(Renderer|Compiler)"):  # it would silently take another
            raise KilnError(
                f"the tinygrad in {self.package.parent} is too old to have the renderer {spec.renderer} for "
                f"{spec.name}: leave it out of DEV"
            )
        return {"PTX" if self._says(source, r"\bif PTX\b") else f"{spec.name}_{spec.renderer}": "1"}
