import pytest

from tests.support.ssh_device import Device, bare_python


@pytest.fixture(scope="session")
def numpy_only(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("numpy-only"))


@pytest.fixture
def device(tmp_path, numpy_only):
    return Device(tmp_path / "device", numpy_only)
