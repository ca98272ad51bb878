"""Says a target's settings in the way that its tinygrad reads them. It runs before tinygrad is imported."""

import contextlib
import os

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.tinygrad_tree import Tree

PATTERNS_WAIT = "MODELKILN_PATTERNS_WAIT"  # says that they are yet to be compiled, which halves the time of the import


def adapt_environment() -> None:
    if "DEV" in os.environ and (tree := Tree.importable()):
        with contextlib.suppress(KilnError):  # the pipeline refuses such a target before it runs a stage
            os.environ.update(tree.settings(os.environ))
        if tree.compiles_patterns_at_once and "UPAT_COMPILE" not in os.environ:
            os.environ.update({"UPAT_COMPILE": "0", PATTERNS_WAIT: "1"})
