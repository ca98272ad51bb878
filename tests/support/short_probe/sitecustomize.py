"""In a Python that finds this file, the probe's chain has two kernels. All its calls are still made.

The whole chain is half of a probe's cost, and the tests probe about a hundred toolchains. It stays whole in a project
with `probes_in_full`, and in every build outside the tests.
"""

import os
import sys


def _shorten_the_chain():
    if network := sys.modules.get("stages.probe.network"):
        network._LAUNCHES = min(network._LAUNCHES, 2)


os.register_at_fork(after_in_child=_shorten_the_chain)
