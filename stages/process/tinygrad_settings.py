"""Says a target's settings in the way that its tinygrad reads them. It runs before tinygrad is imported."""

import contextlib
import os

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.tinygrad_tree import Tree


def adapt_environment() -> None:
    if "DEV" in os.environ and (tree := Tree.importable()):
        with contextlib.suppress(KilnError):  # the pipeline refuses such a target before it runs a stage
            os.environ.update(tree.settings(os.environ))
    # tinygrad's own cache, an SQLite file, ignores the compiler's version. Only its searches are given one.
    os.environ["CACHEDB"] = "./tinygrad.db"  # in the stage's scratch folder
    if not {"BEAM", "JITBEAM"} & os.environ.keys():
        os.environ["CACHELEVEL"] = "0"
