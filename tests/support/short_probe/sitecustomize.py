"""In a Python that finds this file, the probe's chain has two kernels, and a model's long drive is one lap.

The tests probe about a hundred toolchains and build many architectures. Both stay whole in a project with
`probes_in_full`, and in every build outside the tests.
"""

import importlib
import os
import sys


def _shorten():
    if network := sys.modules.get("stages.probe.network"):
        network._LAUNCHES = min(network._LAUNCHES, 2)
    if "VERIFIES_ONE_LAP" in os.environ and "stages.tools.verify" in sys.modules:  # a setting in the target's `env`
        importlib.import_module("modelkiln_runtime.check.drive")  # `verify` itself imports it only later
    if drive := sys.modules.get("modelkiln_runtime.check.drive"):
        drive._QUICK_S = 0


os.register_at_fork(after_in_child=_shorten)
