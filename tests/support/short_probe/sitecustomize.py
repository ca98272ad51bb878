"""In a Python that finds this file, the probe's chain has two kernels, and no model gets its long drive.

The tests probe about a hundred toolchains. The chain stays whole in a project with `probes_in_full`, and in every
build outside the tests.
"""

import os
import sys


def _shorten():
    if network := sys.modules.get("stages.probe.network"):
        network._LAUNCHES = min(network._LAUNCHES, 2)


os.register_at_fork(after_in_child=_shorten)
with open(os.path.join(os.path.dirname(os.path.realpath(__file__)), "../no_long_drive/sitecustomize.py")) as _file:
    exec(_file.read())
