"""modelkiln installed by itself, far from its checkout."""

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


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_init_and_a_build_work_in_an_empty_folder(kiln, tmp_path, origin):
    if origin == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (source,) = tmp_path.glob("modelkiln-*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    kiln.code = tmp_path / "installed"
    pip("install", "--no-deps", "--target", kiln.code, source)
    kiln.command = [str(kiln.code / "bin/modelkiln")]
    assert str(kiln.code) in kiln.python("import pipeline; print(pipeline.__file__)")
    kiln.run("init")
    assert "release:demo" in kiln.run().ran
    kiln.run("verify")
    kiln.run("report")
