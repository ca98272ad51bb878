"""The one seal, atomic write and lock."""

import hashlib
import os

import pytest

from modelkiln_runtime.files import (
    BrokenSeal,
    NotSigned,
    if_free,
    locked,
    read_sealed,
    replacing,
    seal,
    unseal,
    write_sealed,
)

# As the first release wrote it to a remote cache.
RELEASED = (
    b"0dfcf5ec3719af1e7cf830f8591a7795da67a57201e9f2f1a7d6311f456746f8 "
    b"b0f3ed4ab782953eec808dd57da164c06e300a31da7a0f2134272880f5f22482\none\ntwo"
)


def test_the_seal_is_that_of_a_released_remote_cache():
    assert seal("steps/k", b"one\ntwo", b"secret") == RELEASED
    assert unseal("steps/k", RELEASED, b"secret") == unseal("steps/k", RELEASED) == b"one\ntwo"


def test_any_changed_byte_another_name_and_another_key_break_a_seal():
    for index in range(len(RELEASED)):
        with pytest.raises(BrokenSeal):
            unseal("steps/k", RELEASED[:index] + bytes([RELEASED[index] ^ 1]) + RELEASED[index + 1 :], b"secret")
    with pytest.raises(BrokenSeal):
        unseal("steps/other", RELEASED)
    for record in (RELEASED, seal("steps/k", b"body")):
        with pytest.raises(NotSigned):
            unseal("steps/k", record, b"another")


def test_a_file_of_an_older_cache_is_a_miss(tmp_path):
    path = tmp_path / "file"
    assert read_sealed(path, "k") is None
    for covered in (b"body", b"kbody"):
        path.write_bytes(hashlib.sha256(covered).hexdigest().encode() + b"\nbody")
        assert read_sealed(path, "k") is None
    write_sealed(path, "k", b"body")
    assert read_sealed(path, "k") == b"body"


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / ("n" * 255)).write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary, open(temporary, "w") as file:
        file.write("half")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == [path.name] and path.read_text() == "old"


def test_a_shared_lock_admits_its_like_and_is_not_free(tmp_path):
    path = str(tmp_path / "lock")
    with (
        locked(path, shared=True),
        locked(path, lambda: pytest.fail("it waited"), shared=True),
        pytest.raises(BlockingIOError),
        if_free(path),
    ):
        pass
