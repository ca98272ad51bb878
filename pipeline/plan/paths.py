"""Every path under artifacts/. They are strings: a run with nothing to do makes thousands."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from modelkiln_runtime.format.manifest import metadata_file, unit_file
from stages.protocol.params import File, Record
from stages.protocol.variant import GraphVariant, KernelVariant, VariantFiles

T = TypeVar("T")
REGISTRY_LOCK = "artifacts/.registry.lock"  # relative to the registry's folder, and shared by all targets
FOOTAGE_COPIES = "artifacts/.footage"  # likewise


@dataclass(frozen=True)
class Paths:
    root: Path  # the registry's folder
    target: str

    @property
    def folder(self) -> str:
        return f"{self.root}/artifacts/{self.target}"

    @property
    def lock(self) -> str:
        return f"{self.folder}/.lock"

    @property
    def digests(self) -> str:
        return f"{self.folder}/.digests"

    @property
    def idle_run(self) -> str:
        return f"{self.folder}/.idle"

    @property
    def device(self) -> str:
        """Where an earlier release kept the device's toolchain, which now moves to toolchains.lock."""
        return f"{self.folder}/.device"

    @property
    def passes(self) -> str:
        """The folder of results from verifying cross-builds on a device."""
        return f"{self.folder}/passes"

    @property
    def published(self) -> str:
        """What `publish` has read back from its destinations."""
        return f"{self.folder}/.published"

    @property
    def scratch(self) -> str:
        return f"{self.folder}/.scratch"

    @property
    def junit(self) -> str:
        return f"{self.folder}/junit.xml"

    @property
    def timeline(self) -> str:
        return f"{self.folder}/.timeline"

    def tinygrad_table(self, fingerprint: str) -> str:
        return f"{self.folder}/.tinygrads/{fingerprint}"

    def report(self, suffix: str) -> str:
        return f"{self.folder}/report.{suffix}"

    def catalog(self, form: str | None = None) -> str:
        return f"{self.folder}/catalog{f'_{form}' if form else ''}.json"

    def inferred(self, model: str) -> str:
        return f"{self.folder}/infer/{model}"

    @property
    def comparison(self) -> str:
        return f"{self.folder}/infer/compare.html"

    def build(self, model: str) -> "BuildPaths":
        return BuildPaths(f"{self.folder}/build/{model}")

    def release(self, model: str) -> str:
        return f"{self.folder}/release/{model}"

    def replaced(self, model: str) -> str:
        """What `diff` needs of the model's previous release."""
        return f"{self.folder}/.replaced/{model}"

    def receipt(self, task: str) -> str:
        return self._of_task("receipts", task, "json")

    def receipts_of(self, model: str) -> str:
        return f"{self.folder}/receipts/{model}"

    def receipts(self) -> list[Path]:
        """All that are on disk, each in a folder with its model's name."""
        return sorted(Path(self.folder).glob("receipts/*/*.json"))

    def log(self, task: str) -> str:
        return self._of_task("logs", task, "log")

    def _of_task(self, kind: str, task: str, suffix: str) -> str:
        stage, model, *rest = task.split(":")
        return f"{self.folder}/{kind}/{model}/{'.'.join((stage, *rest))}.{suffix}"


@dataclass(frozen=True)
class BuildPaths:
    """One model's intermediate files."""

    folder: str

    def file(self, name: str) -> File:
        return File(f"{self.folder}/{name}")

    def names_of(self, paths: Iterable[str]) -> tuple[str, ...]:
        """Names those of the paths that lie in this folder, as `file` takes them."""
        return tuple(path.removeprefix(f"{self.folder}/") for path in paths if path.startswith(f"{self.folder}/"))

    def onnx(self, component: str) -> File:
        return self.file(f"onnx/{component}")

    def normalized(self, component: str) -> File:
        return self.file(f"normalized/{component}.onnx")

    def prepared(self, component: str) -> File:
        return self.file(f"prepared/{component}")

    def graph_parts(self, component: str) -> File:
        return self.file(f"graphs/{component}")

    def outline(self, component: str) -> File:
        return self.file(f"outlines/{component}.onnx")

    def expected(self, unit: str) -> File:
        return self.file(f"expected/{unit}.npz")

    def metadata(self, component: str) -> File:
        return self.file(metadata_file(component))

    def artifact(self, unit: str) -> File:
        return self.file(unit_file(unit))

    def bundle(self, export: str) -> File:
        """An export's files before they are validated and named."""
        return self.file(f"bundles/{export}")

    def export(self, export: str) -> File:
        return self.file(export)

    def record(self, subject: str, name: str, kind: type[T]) -> Record[T]:
        return Record(f"{self.folder}/records/{subject}.{name}.json", kind)

    @property
    def variant(self) -> VariantFiles:
        return VariantFiles(
            self.record("variant", "graph", GraphVariant), self.record("variant", "kernels", KernelVariant)
        )

    @property
    def parts(self) -> File:
        return self.file("parts")
