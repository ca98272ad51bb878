"""A checkout on somebody else's machine."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.kiln import ROOT


def test_the_dev_extra_asks_for_nothing_of_nvidias_on_a_mac():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = [Requirement(text) for texts in extras.values() for text in texts if text.startswith("nvidia")]
    for system in ("linux", "darwin"):
        assert {each.marker.evaluate({"sys_platform": system}) for each in wanted} == {system == "linux"}


@pytest.mark.slow
def test_the_tests_that_need_other_peoples_files_skip_without_them(tmp_path):
    """As in a plain clone, where `.ci/run` names a folder that is not there."""
    (tmp_path / "only_data.py").write_text(
        "def pytest_collection_modifyitems(items):\n"
        "    given = lambda item: item.callspec.params if hasattr(item, 'callspec') else ()\n"
        "    items[:] = [item for item in items if 'data' in item.fixturenames and 'data' not in given(item)]\n"
    )
    variables = {"MODELKILN_TEST_DATA": str(tmp_path / "absent"), "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "only_data", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert re.match(r"\d+ skipped in ", done.stdout.splitlines()[-1]), done.stdout
