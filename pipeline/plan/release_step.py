"""The step whose output is a release folder, which other people read and may add files to."""

import filecmp
import os
import shutil
from dataclasses import dataclass, field

from modelkiln_runtime.files import place, remove
from modelkiln_runtime.format import manifest
from pipeline.plan.step import Step
from stages.protocol.release import AssembleRelease


@dataclass
class ReleaseStep(Step):
    """A release folder is kept when a step fails, and is replaced only when every step before it is up to date."""

    params: AssembleRelease
    replaced: str = field(kw_only=True)  # the folder that describes the release before the present one, for `diff`

    @property
    def folder(self) -> str:
        (folder,) = self.outputs.values()
        return folder

    @property
    def shipped(self) -> list[str]:
        """The files and folders under build/ that it copies."""
        return [file.location for file in self.params.shipped.values()]

    def remember_replaced(self, new: str) -> None:
        """Releasing the same again replaces nothing, so it cannot hide what the last change did."""
        if not os.path.isfile(f"{self.folder}/{manifest.NAME}"):
            remove(self.replaced)
        elif not filecmp.cmp(f"{self.folder}/{manifest.NAME}", f"{new}/{manifest.NAME}", shallow=False):
            os.mkdir(copy := f"{new}.replaced")
            for name in {manifest.NAME, manifest.MEASUREMENTS}.intersection(os.listdir(self.folder)):
                shutil.copyfile(f"{self.folder}/{name}", f"{copy}/{name}")
            place(copy, self.replaced)
