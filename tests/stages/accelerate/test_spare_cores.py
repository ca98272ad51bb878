"""Forks that help a stage through a list."""

import os
import sys

import pytest

STAGE = """
import os, subprocess, time
from stages.accelerate.spare_cores import working_ahead

def complain(item):
    subprocess.run(["sh", "-c", f"echo failure of {item} >&2; touch {item}"])

os.dup2(1, 2)
with working_ahead(["ahead"], complain, items_per_child=1) as items:
    deadline = time.monotonic() + 60
    while not os.path.exists("ahead") and time.monotonic() < deadline:
        time.sleep(0.01)
    print(*items)
complain("own")
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs a spare core")
def test_the_log_has_the_errors_of_the_stages_compilers_and_not_those_of_a_forks(kiln):
    assert sorted(kiln.python(STAGE, MODELKILN_CORES="").splitlines()) == ["ahead", "failure of own"]
    assert (kiln.folder / "ahead").exists()
