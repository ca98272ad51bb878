"""Publishing to stores that fsspec reaches, on servers of the tests' own."""

import contextlib
from dataclasses import replace

import pytest

from pipeline.cache.remote_files import Files
from tests.support import downloaders
from tests.support.fabricated import Made, Publisher, commit_of
from tests.support.sharing import S3, ftp_server

pytestmark = pytest.mark.slow
OLD = Made("a", "v26", chunks=2)
NEW = replace(OLD, tinygrad=1)


@pytest.fixture
def bucket(monkeypatch):
    from s3fs import S3FileSystem

    with contextlib.closing(S3()) as server:
        for name, value in (server.env | {"NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        S3FileSystem.clear_instance_cache()  # each instance keeps the endpoint that it began with
        yield server
        S3FileSystem.clear_instance_cache()


def test_a_new_clone_downloads_nothing_from_a_bucket_and_can_roll_it_back(bucket, tmp_path, monkeypatch):
    def contents():
        keys = [each["Key"] for each in bucket.client.list_objects_v2(Bucket=bucket.bucket)["Contents"]]
        assert not [key for key in keys if "staging" in key]
        listed = (key for key in keys if ".modelkiln" not in key)
        return {key: bucket.client.get_object(Bucket=bucket.bucket, Key=key)["Body"].read() for key in listed}

    first, clone = (Publisher(f"s3://{bucket.bucket}/site", tmp_path / name, "starpilot") for name in "ab")
    first.publish(OLD)
    before = contents()
    first.publish(NEW)
    assert contents() != before
    with monkeypatch.context() as patched:
        patched.setattr(Files, "sha256", None)
        patched.setattr(Files, "write", None)
        clone.publish(NEW)
    clone.roll_back()
    assert contents() == before


def test_a_store_that_cannot_copy_a_file_can_be_rolled_back(tmp_path):
    with ftp_server(served := tmp_path / "served") as (url, _):
        publisher, base = Publisher(f"{url}/site", tmp_path, "starpilot"), (served / "site").as_uri()
        publisher.publish(OLD)
        publisher.publish(NEW)
        assert downloaders.starpilot_v26(base, commit_of(1)) == {"a": NEW.content}
        publisher.roll_back()
    assert downloaders.starpilot_v26(base, commit_of(0)) == {"a": OLD.content}
    assert not list(served.rglob("staging/*"))
