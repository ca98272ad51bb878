"""Says a target's settings in the way that its tinygrad reads them. It runs before tinygrad is imported."""

import contextlib
import os

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.tinygrad_tree import Tree


def adapt_environment() -> None:
    if "DEV" in os.environ and (tree := Tree.importable()):
        with contextlib.suppress(KilnError):  # the pipeline refuses such a target before it runs a stage
            os.environ.update(tree.settings(os.environ))
