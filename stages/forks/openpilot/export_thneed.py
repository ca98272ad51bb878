"""Each network as an OpenCL kernel queue, which older forks replay from C++ with no tinygrad."""

import filecmp
import pickle
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import Checks, metadata_file
from stages.export.format import MODEL, CustomExport, ExportContext, Subject
from stages.protocol.capabilities import Capability

_OPENPILOTS = "supercombo.thneed"


def _files(subject: Subject, folder: Path) -> dict[str, Path]:
    return {component: folder / f"{MODEL}_{component}.thneed" for component in subject.wiring.interfaces}


@dataclass(frozen=True)
class ThneedExport(CustomExport):
    takes = ("driving", "dmonitoring", "network")
    drives = True

    binaries: bool = False  # whether to store this driver's binaries in place of the kernels' sources

    def needs(self) -> Sequence[Capability]:
        return (Capability.THNEED,)

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return components

    def check(self, subject: Subject) -> None:
        if subject.device != "CL":
            raise KilnError(f"it holds OpenCL kernels, and the target's device is {subject.device}: add target=opencl")

    def write(self, context: ExportContext, subject: Subject, folder: Path) -> None:
        from stages.export import thneed

        for component, path in _files(subject, folder).items():
            interface = subject.wiring.interfaces[component]
            thneed.write(context, component, interface, path, self.binaries)
            if component == "supercombo":  # under the names that openpilot loads, too
                shutil.copyfile(path, folder / _OPENPILOTS)
                (folder / metadata_file(component)).write_bytes(pickle.dumps(interface.metadata, 4))

    def validate(self, context: ExportContext, subject: Subject, folder: Path) -> Checks:
        from stages.export import thneed

        files = _files(subject, folder)
        if "supercombo" in files and not filecmp.cmp(files["supercombo"], folder / _OPENPILOTS, shallow=False):
            raise KilnError(f"contents: {_OPENPILOTS} is not the file that is validated")
        return thneed.validate(context, subject.wiring, files)


FORMAT = ThneedExport
