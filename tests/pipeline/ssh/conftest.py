import shutil

import pytest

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
