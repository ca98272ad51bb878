"""Publishing to Hugging Face, with the real huggingface_hub against a server on loopback."""

import sys
from dataclasses import replace

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.downloading import verify_site
from pipeline.releases.publish.formats import CATALOG_FORMATS
from tests.support import downloaders
from tests.support.fabricated import FORMAT_OF, Made, Publisher, commit_of
from tests.support.hub import NAME, serve_hub

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:httpx2")  # from how the library calls it
REPOSITORY, BUCKET = f"hf://datasets/{NAME}", f"hf://buckets/{NAME}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as server:
        yield server


def downloads(hub):
    return [path for path in hub.seen if "/resolve/" in path and ".pkl" in path]


def test_a_repository_gets_one_commit_for_each_publish_and_rollback(hub, tmp_path):
    publisher, base = (
        Publisher(f"{REPOSITORY}/site", tmp_path, "starpilot"),
        f"{hub.url}/datasets/{NAME}/resolve/main/site",
    )
    first = [Made("a", "v26"), Made("a", "v26", egpu=True, chunks=3)]
    second = [replace(made, tinygrad=1) for made in first]
    for made in (first, first, second):
        publisher.publish(*made)
    assert len(hub.commits) == 1 + 2 and not downloads(hub)
    assert downloaders.starpilot_v26(base, commit_of(1), "amd") == {"a": second[1].content}
    publisher.roll_back()
    assert len(hub.commits) == 1 + 3
    assert {name: each for name, each in hub.commits[-1].items() if ".modelkiln" not in name} == {
        name: each for name, each in hub.commits[1].items() if ".modelkiln" not in name
    }


def test_sunnypilots_urls_are_the_repositorys_and_a_damaged_file_is_sent_again(hub, tmp_path):
    publisher, base = Publisher(REPOSITORY, tmp_path, "sunnypilot"), f"{hub.url}/datasets/{NAME}/resolve/main"
    publisher.publish(made := Made("a", "oob", chunks=2))
    whole = dict(files := hub.commits[-1])
    files |= {name: bytes(len(content)) for name, content in files.items() if ".pkl" in name}
    publisher.publish(made)
    assert hub.commits[-1] == whole and downloaders.sunnypilot(base, 20) == {"a": made.content}


def test_a_commit_of_someone_elses_stops_the_publish(hub, tmp_path, monkeypatch):
    from huggingface_hub import HfApi

    upload = HfApi.preupload_lfs_files

    def overtaken(*arguments, **settings):
        hub.commits.append({"theirs": b""})
        upload(*arguments, **settings)

    monkeypatch.setattr(HfApi, "preupload_lfs_files", overtaken)
    with pytest.raises(KilnError, match="someone else has committed"):
        Publisher(REPOSITORY, tmp_path, "starpilot").publish(Made("a", "v26"))
    assert hub.commits[-1] == {"theirs": b""}


@pytest.mark.slow
def test_a_bucket_has_v25s_layout_for_buckets_and_works_after_every_batch(hub, tmp_path):
    publisher, base = Publisher(BUCKET, tmp_path, "starpilot"), f"{hub.url}/buckets/{NAME}/resolve"
    old, new = Made("a", "v25", chunks=2), Made("a", "v25", chunks=2, weights=1, size=301)
    publisher.publish(old)
    before, states = dict(hub.bucket), []
    hub.seen.clear()
    publisher.publish(old)
    assert not downloads(hub) and not [path for path in hub.seen if path.endswith("/batch")]
    hub.after_batch = lambda: states.append(dict(hub.bucket))
    publisher.publish(new)
    assert verify_site(base, CATALOG_FORMATS["starpilot"](), ".modelkiln/starpilot")
    publisher.roll_back()
    assert {name for name in hub.bucket.keys() - before.keys() if "/baselines/" not in name} == set()
    seen = []
    for hub.bucket in states:
        seen.append(downloaders.starpilot_v25(base, is_bucket=True)["a"])
    assert set(seen) == {old.content, new.content} and seen[-1] == old.content


@pytest.mark.parametrize(
    ("place", "word", "status", "cause"),
    [
        (REPOSITORY, "api", 401, "the token is missing or bad"),
        (BUCKET, "api", 401, "the token is missing or bad"),
        (REPOSITORY, "/commit/", 429, "rate limit"),
        (REPOSITORY, "/lfs/object", 403, "write access"),
        (BUCKET, "xet-write-token", 403, "write access"),
        pytest.param(BUCKET, "/batch", 429, "rate limit", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_of_the_hubs_is_named(hub, tmp_path, place, word, status, cause):
    hub.refusing = {word: status}
    with pytest.raises(KilnError, match=f"cannot (read|write) {place}: .*{cause}.*{status}"):
        Publisher(place, tmp_path, "starpilot").publish(Made("a", "v26"))
    assert hub.commits == [{}] and not hub.bucket


@pytest.mark.parametrize("place", [f"hf://me:secret@datasets/{NAME}", f"{BUCKET}/site?token=secret"])
def test_a_token_in_the_address_is_neither_shown_nor_taken_for_a_folder(hub, tmp_path, place):
    with pytest.raises(KilnError, match="give the token in HF_TOKEN") as caught:
        Publisher(place, tmp_path, "starpilot").publish(Made("a", "v26"))
    assert "secret" not in str(caught.value) and not hub.seen


def test_the_extra_is_named_where_it_is_missing(hub, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "pipeline.releases.publish.destinations.hugging_face", raising=False)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(KilnError, match=r"needs huggingface_hub: run `pip install .*\[hf\]"):
        Publisher(BUCKET, tmp_path, "starpilot").publish(Made("a", "v26"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["oob", "v26", "own"])
def test_a_hundred_models_with_nothing_to_send_move_under_a_megabyte(hub, tmp_path, kind):
    """What moves depends on how many files there are, so the models have a real one's chunks and not its bytes."""
    models = [Made(f"model{n}", kind, egpu=n < 14, chunks=38 if n < 14 else 3, size=38 * 9) for n in range(100)]
    Publisher(REPOSITORY, tmp_path / "first", FORMAT_OF[kind]).publish(*models)
    hub.bytes_moved = 0
    Publisher(REPOSITORY, tmp_path / "a new clone", FORMAT_OF[kind]).publish(*models)
    assert hub.bytes_moved < 1_000_000 and len(hub.commits) == 2 and not downloads(hub)
