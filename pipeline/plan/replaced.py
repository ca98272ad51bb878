"""Keeps the description of a release that is about to be replaced, so that `diff` can compare with it."""

import filecmp
import os
import shutil
from collections.abc import Mapping

from modelkiln_runtime.files import place, remove
from modelkiln_runtime.format import manifest


def remember_replaced(release: str, replaced: str, new_outputs: Mapping[str, str]) -> None:
    """Releasing the same again replaces nothing, so it cannot hide what the last change did."""
    (new,) = new_outputs.values()
    if not os.path.isfile(f"{release}/{manifest.NAME}"):
        remove(replaced)
    elif not filecmp.cmp(f"{release}/{manifest.NAME}", f"{new}/{manifest.NAME}", shallow=False):
        os.mkdir(copy := f"{new}.replaced")
        for name in {manifest.NAME, manifest.MEASUREMENTS}.intersection(os.listdir(release)):
            shutil.copyfile(f"{release}/{name}", f"{copy}/{name}")
        place(copy, replaced)
