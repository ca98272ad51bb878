"""modelkiln installed by itself, far from its checkout."""

import subprocess
import sys

import pytest

from tests.support.kiln import ROOT

pytestmark = pytest.mark.slow


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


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
