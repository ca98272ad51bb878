"""The tinygrads in the folder that MODELKILN_TEST_TINYGRADS names. `.ci/run` puts the older releases there."""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.support.imitations import ALTERED

RELEASES = ("0.11.0", "0.12.0", "0.13.0", "0.14.0")
NAMES = (*RELEASES, *ALTERED)


def released(version):
    """The folder that holds the package."""
    if version == RELEASES[-1]:
        return Path(importlib.util.find_spec("tinygrad").origin).parent.parent
    folder = Path(os.environ.get("MODELKILN_TEST_TINYGRADS", "nowhere"), version).absolute()
    if not (folder / "tinygrad").is_dir():
        pytest.skip(f"MODELKILN_TEST_TINYGRADS has no {version}/tinygrad")
    return folder


def tree(name, scratch):
    """`name` is one of `NAMES`. An altered copy is made in `scratch`."""
    return ALTERED[name](scratch / name) if name in ALTERED else released(name)
