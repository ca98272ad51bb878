import shutil

import pytest

from tests.support.kiln import TINY, Kiln
from tests.support.ssh_device import Device, bare_python


@pytest.fixture(scope="session")
def numpy_only(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("numpy-only"), "numpy")


@pytest.fixture
def new_device(tmp_path, numpy_only):
    return Device(tmp_path / "device", numpy_only)


@pytest.fixture(scope="session")
def used_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("used-device")


@pytest.fixture
def device(tmp_path, numpy_only, used_folder):
    """It may have our code and tinygrad from an earlier test, which saves most of the time. It has no kernels."""
    for name in ("cache/binaries", "cache/kernels", "cache/templates", "results"):
        shutil.rmtree(used_folder / name, ignore_errors=True)
    return Device(tmp_path / "device", numpy_only, used_folder)


@pytest.fixture(scope="session")
def cache_after_a_probe(tmp_path_factory, numpy_only, used_folder):
    folder = tmp_path_factory.mktemp("probed")
    kiln = Kiln(folder / "project", folder / "cache")
    Device(folder / "device", numpy_only, used_folder).registry(kiln, {"m": TINY}).run("probe")
    return kiln.cache


@pytest.fixture
def lone_kiln(lone_kiln, cache_after_a_probe):
    """It has the result of a probe on such a device too, so the first step to run there is a compile."""
    for name in ("steps", "blobs"):
        shutil.copytree(cache_after_a_probe / name, lone_kiln.cache / name, dirs_exist_ok=True)
    return lone_kiln
