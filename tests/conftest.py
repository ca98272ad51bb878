import contextlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from modelkiln_runtime.comma.state import ROOT_VARIABLE
from modelkiln_runtime.run.host import write_clang_shim
from pipeline.cache import settings
from stages.protocol.code import PACKAGES
from stages.protocol.machine import cores
from stages.protocol.tokens import TOKENS
from tests.support.kiln import ROOT, Kiln

os.environ["DEV"] = "CPU"  # for tests that use tinygrad in this process: its search for a device can reset a GPU
os.environ.pop("CI", None)  # where it is set, tinygrad gives up some number types
os.environ[ROOT_VARIABLE] = os.devnull  # so that no test takes this machine for a comma device
os.environ.pop("PARAMS_ROOT", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the tests' many commands would compile all that it imports
sys.dont_write_bytecode = False
for name in (*settings.VARIABLES, TOKENS):  # or the tests would push to the developer's own remote cache
    os.environ.pop(name, None)


def pytest_sessionstart():
    """An idle run watches our code's folders, so none may gain its folder of bytecode from another worker."""
    for folder in {path.parent for package in (*PACKAGES, "pipeline") for path in (ROOT / package).rglob("*.py")}:
        with contextlib.suppress(OSError):  # it is there already, or nobody can make it
            (folder / "__pycache__").mkdir()


def pytest_addoption(parser):
    parser.addoption(
        "--all-cases", action="store_true", help="run every operator case, graph and tinygrad, and not a share"
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The spare worker uses a core while another one waits, for a server, a timeout or the disk."""
    return cores() + 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left with one at the end.

    Those directly in this folder follow whole stories. Of the others, the slow tests tell the length.
    """
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    size = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.parent != ROOT / "tests", -slow[item.path], -size[item.path], item.path))


@pytest.fixture(scope="session", autouse=True)
def temporary_files(tmp_path_factory):
    """A stage leaves its temporary files to the build, which removes them. Some tests run stages outside a build."""
    tmp_path_factory.getbasetemp()  # pytest's own folder stays outside, where a failure can be looked into
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="tests-")
    yield
    shutil.rmtree(tempfile.tempdir, ignore_errors=True)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """One cache for the whole run, so that equal steps of different tests are built once."""
    if lasting := os.environ.get("MODELKILN_TEST_CACHE"):  # a developer's, or the one that .ci/run has begun to fill
        return Path(lasting)
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"


@pytest.fixture(scope="session")
def plain_tinygrad(tmp_path_factory):
    """The environment in which a program that knows nothing of modelkiln runs on tinygrad's CPU device."""
    folder = tmp_path_factory.mktemp("plain")
    return {"DEV": "CPU", "CC": write_clang_shim(folder), "CACHEDB": str(folder / "cache.db"), "PARALLEL": "0"}


@pytest.fixture
def kiln(tmp_path, shared_cache):
    return Kiln(tmp_path / "project", shared_cache)


@pytest.fixture
def cold_kiln(tmp_path):
    """With an empty cache of its own."""
    return Kiln(tmp_path / "project", tmp_path / "cache")


@pytest.fixture
def lone_kiln(cold_kiln):
    """With a cache of its own, which holds nothing of any model."""
    return cold_kiln.probed()


@pytest.fixture(scope="session")
def echoes(tmp_path_factory, shared_cache):
    """A project with a small release of every family. Tests leave its releases as they are."""
    from tests.support.echo_releases import build_echoes  # which imports onnx

    return build_echoes(Kiln(tmp_path_factory.mktemp("echoes"), shared_cache))


@pytest.fixture(scope="session")
def data():
    """Other people's files, which the project does not hold."""
    folder = os.environ.get("MODELKILN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MODELKILN_TEST_DATA names no folder")
    return Path(folder)
