"""What a publish refuses, keeps and can take back, on releases that were never compiled."""

import collections
import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.cache.remote_files import Files
from pipeline.commands.parser import CommandParser
from pipeline.releases.publish.destinations.fsspec_store import FsspecStore
from stages.forks.starpilot import importing
from tests.support import downloaders
from tests.support.disks import small_disk
from tests.support.downloaders import served
from tests.support.fabricated import FORMAT_OF, Made, Publisher, commit_of
from tests.support.kiln import TINY, edit_manifest
from tests.support.sharing import files_in

V25, V26 = "Models/model_names_v25.json", "manifests/model_names_v26.json"
SUNNY, SUNNY_EGPU = "docs/driving_models_v26.json", "docs/driving_models_chestnut_v32.json"
CAMERAS = ((1928, 1208), (1344, 760))


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def to(site, tmp_path):
    return lambda kind, base_url=None: Publisher(site, tmp_path, FORMAT_OF[kind], base_url or site.as_uri())


def bumped(*made):
    return [replace(each, tinygrad=each.tinygrad + 1, size=each.size + 1) for each in made]


def read(path):
    return json.loads(path.read_text())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def refused(site, cause, publish, *made, **flags):
    before = files_in(site)
    with pytest.raises(KilnError, match=cause):
        publish(*made, **flags)
    assert files_in(site) == before


@pytest.mark.parametrize("kind", ["v25", "v26", "oob", "own"])
def test_after_a_bump_no_entry_of_the_old_tinygrad_may_stay(site, to, kind):
    a, b = (Made(name, kind, in_git=kind == "v26") for name in "ab")
    to(kind).publish(a, b)
    refused(site, "still list files of another tinygrad for b,", to(kind).publish, *bumped(a))
    refused(site, "a and b, which are of two", to(kind).publish, *bumped(a), b)
    to(kind).publish(*bumped(a), remove=["b"])


def test_a_file_that_holds_no_pickled_jit_outlasts_a_bump(site, to):
    a, b = Made("a", "sptg"), Made("b", "sptg")
    to("sptg").publish(a, b)
    to("sptg").publish(*bumped(a))
    assert downloaders.sunnypilot(site.as_uri(), 21) == {"a": bumped(a)[0].content, "b": b.content}


def test_what_cannot_be_known_of_entries_without_a_fingerprint_is_said(site, to):
    a, b = Made("a", "v25"), Made("b", "v25")
    to("v25").publish(a, b)
    shutil.rmtree(site / ".modelkiln")
    notes = to("v25").publish(*bumped(a))
    assert "no fingerprint for b, so it cannot be known" in notes and "no measurements were published with a" in notes
    refused(site, "another tinygrad for b,", to("v25").publish, *bumped(*bumped(a)))


@pytest.mark.parametrize("kind", ["v26", "oob"])
def test_a_commit_that_a_catalog_states_counts_where_there_is_no_fingerprint(site, to, kind):
    to(kind).publish(a := Made("a", kind), Made("b", kind))
    shutil.rmtree(site / ".modelkiln")
    assert "beyond the commit that it states" in to(kind).publish(a)
    shutil.rmtree(site / ".modelkiln")
    refused(site, "another tinygrad for b,", to(kind).publish, *bumped(a))


@pytest.mark.parametrize("kind", ["v26", "oob"])
def test_comma_and_egpu_builds_are_bumped_together_or_not_at_all(site, to, kind):
    made = [Made("a", kind, egpu=True), Made("a", kind), Made("big", kind, egpu=True)]
    to(kind).publish(*made)
    refused(site, "another tinygrad for a:egpu, big:egpu,", to(kind).publish, *bumped(made[1]))
    to(kind).publish(*bumped(*made))
    if kind == "oob":  # a car keeps the files of both catalogs in one folder
        bundles = [bundle for path in (SUNNY, SUNNY_EGPU) for bundle in read(site / path)["bundles"]]
        assert len({bundle["models"][0]["artifact"]["file_name"] for bundle in bundles}) == 3
    else:
        assert downloaders.starpilot_v26(site.as_uri(), commit_of(1), "amd") == {"a": bumped(made[0])[0].content}
    to(kind).publish(*bumped(*bumped(made[1])), remove=["a:egpu", "big"])


@pytest.mark.parametrize(("listed", "kind"), [("sptg", "oob"), ("oob", "sptg")])
def test_a_container_that_the_selector_cannot_load_is_refused(site, to, listed, kind):
    to(listed).publish(Made("a", listed))
    refused(site, rf"b: its file is {kind}, and selector 2\d loads only {listed}", to(kind).publish, Made("b", kind))


def test_v25_takes_no_new_file_that_a_car_would_mistake_for_its_own(site, to):
    publisher, a = to("v25"), Made("a", "v25")
    publisher.publish(a, Made("rdf43", "v25"))
    refused(site, "a: .* they would not download it", publisher.publish, replace(a, weights=1))
    refused(site, "a: .* they would not download it", publisher.publish, replace(a, weights=1), remove=["a"])
    refused(site, "rdf43: cars have it built in", publisher.publish, Made("rdf43", "v25", weights=1, size=301))
    refused(site, "takes sc for an old name", publisher.publish, Made("sc", "v25"))
    assert "they keep their build of the same weights" in publisher.publish(replace(a, chunks=2))
    publisher.publish(replace(a, weights=1, size=301))
    publisher.roll_back()
    refused(site, "a: .* they would not download it", publisher.publish, replace(a, weights=2, size=301))


def test_publishing_over_a_starpilot_entry_changes_only_its_artifact(site, to):
    file = {"artifact_format": "tinygrad_single_v1_arena", "artifact_sha256": "0" * 64, "artifact_size": 5}
    entry = {"id": "a", "name": "Étoile 👀", "model_lab_eligible": False, "version": "v15", "of_theirs": [1]}
    head = {"generation": "v26", "compiler_revision": commit_of(0), "artifact_abi": file["artifact_format"]}
    write(site / V26, {"models": [entry | file | {"artifact_chunk_count": 0}], **head})
    before = (site / V26).read_text().splitlines()
    to("v26").publish(Made("a", "v26"))
    changed = [new for old, new in zip(before, (site / V26).read_text().splitlines(), strict=True) if old != new]
    assert [line.split('"')[1] for line in changed] == ["artifact_sha256", "artifact_size"]
    notes = to("v26").publish(Made("a", "v26", listing={"extra": {"of_theirs": 2, "artifact_size": 1}}))
    assert (
        read(site / V26)["models"][0]["of_theirs"] == 2 and "cannot set what the build decides: artifact_size" in notes
    )
    wrong = Made("a", "v26", listing={"extra": {"model_lab_eligible": "yes"}})
    refused(site, "a: its `model_lab_eligible` cannot be 'yes'", to("v26").publish, wrong)


def test_a_sunnypilot_bundle_keeps_its_ref_also_in_a_new_catalog(site, to):
    theirs = {"short_name": "WD40", "display_name": "WD 40", "is_20hz": True, "is_big": False, "ref": "f" * 40}
    theirs |= {"environment": "release", "runner": "tinygrad", "index": 5, "minimum_selector_version": "20"}
    theirs |= {"generation": "12", "overrides": {"folder": "Old"}, "of_theirs": 1}
    write(site / SUNNY, {"tinygrad_ref": commit_of(0), "bundles": [theirs | {"models": []}]})
    to("oob").publish(made := Made("wd40", "oob"), other := Made("other", "oob"))
    first = read(site / SUNNY)["bundles"]
    assert {key: value for key, value in first[0].items() if key not in ("models", "build_time")} == theirs
    moved = replace(bumped(made)[0], moved=5)
    refused(site, "WD40: .* other outputs", to("oob").publish, moved, catalog="docs/next.json")
    to("oob").publish(*bumped(made, other), Made("big", "oob", 1, egpu=True), catalog="docs/next.json,docs/big.json")
    identities = [(each["ref"], each["environment"]) for each in read(site / "docs/next.json")["bundles"]]
    assert identities == [(each["ref"], each["environment"]) for each in first] and (site / "docs/big.json").exists()


def test_bundles_that_share_a_short_name_stay_apart(site, to):
    a, b = (Made(name, "oob", listing={"extra": {"short_name": "SAME", "ref": name * 40}}) for name in "ab")
    to("oob").publish(a)
    refused(site, "another tinygrad for SAME", to("oob").publish, *bumped(b))
    to("oob").publish(b)
    refused(site, "another tinygrad for SAME@bbbbbbbb,", to("oob").publish, *bumped(a))
    refused(
        site,
        "another tinygrad for SAME@aaaaaaaa,",
        to("oob").publish,
        *bumped(replace(a, model="c", listing={})),
        remove=["SAME@bbbbbbbb"],
    )
    to("oob").publish(*bumped(a, b))
    assert [bundle["ref"] for bundle in read(site / SUNNY)["bundles"]] == ["a" * 40, "b" * 40]


@pytest.mark.parametrize("kind", ["v26", "own"])
def test_outputs_that_moved_from_the_published_ones_are_refused_from_any_clone(site, to, tmp_path, kind):
    to(kind).publish(a := Made("a", kind))
    to(kind).publish(replace(a, moved=1e-7))  # which is within the tolerance
    moved = replace(bumped(a)[0], moved=5)
    clone = Publisher(site, tmp_path / "clone", FORMAT_OF[kind])
    refused(
        site, "a: it has the published weights, and other outputs .* moved by .*--allow moved", clone.publish, moved
    )
    assert "other outputs" in clone.publish(moved, allow=["moved"])
    assert "other outputs" not in clone.publish(replace(moved, moved=0, weights=1))


def test_a_rollback_needs_only_the_destination_and_happens_once(site, to, tmp_path, monkeypatch):
    made = [Made("a", "v26"), Made("b", "v26", chunks=2), Made("a", "v26", egpu=True)]
    to("v26").publish(*made)
    refused(site, "nothing to roll back", to("v26").roll_back)
    before = files_in(site)
    to("v26").publish(*bumped(*made))
    to("v26").publish(*bumped(*made))  # it changes nothing, and so is not what is undone
    monkeypatch.chdir(site)
    words = [str(site), "--format", "starpilot", "--rollback"]
    published = files_in(site)
    assert CommandParser("publish").run([*words, "--dry-run"]) == 0 and files_in(site) == published
    assert CommandParser("publish").run(words) == 0
    assert {name: each for name, each in files_in(site).items() if not name.startswith(".")} == {
        name: each for name, each in before.items() if not name.startswith(".")
    }
    refused(site, "nothing to roll back", to("v26").roll_back)
    refused(site, "another tinygrad for a:egpu, b,", to("v26").publish, *bumped(made[0]))


def test_a_rollback_that_would_lose_an_edit_or_list_a_lost_file_is_refused(site, to):
    to("oob").publish(a := Made("a", "oob"))
    (old,) = site.glob("models/a/*/*")
    to("oob").publish(*bumped(a))
    old.unlink()
    refused(site, f"needs {old}, which is gone", to("oob").roll_back)
    write(site / SUNNY, read(site / SUNNY) | {"comment": "by hand"})
    refused(site, "has been changed since the last publish", to("oob").roll_back)


@pytest.mark.parametrize(
    ("kind", "name", "text"),
    [
        ("v26", V26, "<html>"),
        ("v26", V26, "[]"),
        ("v25", V25, '{"models": [{"id": "b", "artifact_chunk_count": "two"}]}'),
        ("oob", SUNNY, '{"bundles": [{"short_name": "b", "models": [{"artifact": {}}]}]}'),
        ("own", "catalog.json", '{"models": [{"id": "b"}]}'),
        ("v26", ".modelkiln/starpilot/journal.json", '{"obsolete": ["models/v26/a/a_driving_tinygrad.pkl"]}'),
        ("v26", ".modelkiln/starpilot/journal.json", '{"obsolete": ["../a.replaced-0.pkl"]}'),
        ("v26", f".modelkiln/starpilot/builds/{V26}", "{"),
    ],
)
def test_a_malformed_file_is_named_and_nothing_changes(site, to, kind, name, text):
    to(kind).publish(a := Made("a", kind))
    (site / name).write_text(text)
    refused(site, f"{site}/{name} is (not a catalog|damaged)", to(kind).publish, *bumped(a))


def test_a_full_destination_is_named_and_stays_as_it_was(site, to):
    with small_disk(site, "size=1700k"):
        to("v26").publish(a := Made("a", "v26", size=1_000_000))
        cause = f"cannot write {site}/models/v26/a/a_driving_tinygrad.*pkl: No space left"
        refused(site, cause, to("v26").publish, *bumped(a, Made("b", "v26")))
        assert not (site / "models/v26/b").exists() and not (site / ".modelkiln/starpilot/staging").exists()


def test_nothing_is_read_again_or_left_behind(site, to, monkeypatch):
    to("v26").publish(a := Made("a", "v26"))
    before = files_in(site)
    (site / f"models/v26/a/a_driving_tinygrad.pkl.{'0' * 32}.tmp").touch()
    monkeypatch.setattr(Files, "sha256", None)
    monkeypatch.setattr(FsspecStore, "_prune", lambda *_: None)
    to("v26").publish(a)
    assert files_in(site) == before


def test_a_query_of_the_base_url_stays_at_the_end(site, to):
    to("own", "https://example.org/site/?key=1").publish(Made("a", "own"))
    (entry,) = read(site / "catalog.json")["models"]
    assert entry["manifest_url"].startswith("https://example.org/site/a/")
    assert entry["manifest_url"].endswith("/manifest.json?key=1")
    refused(site, "no query", to("oob", "https://example.org/?key=1").publish, Made("a", "oob", chunks=2))


def verify(capsys, url, kind):
    capsys.readouterr()
    return CommandParser("verify").run([url, "--format", FORMAT_OF[kind]]), capsys.readouterr().out


@pytest.mark.parametrize("kind", FORMAT_OF)
def test_verify_downloads_every_entry_and_finds_a_damaged_or_missing_file(site, to, capsys, kind):
    with served(site) as base:
        to(kind, base).publish(Made("a", kind), Made("b", kind, chunks=2), Made("c", kind))
        status, output = verify(capsys, base, kind)
        assert (status, output.count("ok  ")) == (0, 4) and "cannot be known" not in output
        (chunk,) = site.rglob("*.chunk02of02")
        chunk.write_bytes(chunk.read_bytes()[::-1] + b"!")
        next(site.rglob("c/**/*.pkl")).unlink()
        status, output = verify(capsys, base, kind)
    assert status == 1 and "ok      a: " in output
    assert "failed  b\n" in output and "hash" in output and "failed  c\n" in output and "HTTP status 404" in output


def test_verify_finds_what_no_car_could_load(site, to, capsys):
    with served(site) as base:
        with pytest.raises(KilnError, match=f"has no {V26} and no {V25}"):
            verify(capsys, base, "v25")
        to("oob", base).publish(Made("a", "oob"), Made("b", "oob"))
        first = read(site / SUNNY)
        to("oob", base).publish(*bumped(Made("a", "oob"), Made("b", "oob")))
        write(site / SUNNY, first | {"bundles": [first["bundles"][0], read(site / SUNNY)["bundles"][1]]})
        assert "a is of another tinygrad than b" in verify(capsys, base, "oob")[1]
        first["bundles"][0] |= {"minimum_selector_version": "21", "generation": "twelve"}
        write(site / "docs/other.json", first)
        status, output = verify(capsys, f"{base}/docs/other.json", "oob")
    assert status == 1 and "selector 21 loads only sptg" in output and "'twelve' as its `generation`" in output


def test_the_command_covers_every_target_and_names_what_is_amiss(kiln, site, monkeypatch, capsys):
    monkeypatch.chdir(kiln.folder)
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))
    entry = TINY | {"exports": {"starpilot": {"catalog": "v26"}}}
    models = {"a": entry, "gone": entry | {"targets": ["car"]}, "big": entry | {"targets": ["egpu"]}}
    settings = {"target": ["car", "egpu"], "targets": {"car": {"extends": "cpu"}, "egpu": {"extends": "cpu"}}}
    kiln.registry(models, **settings)

    def publish(*words, form="starpilot"):
        assert CommandParser("publish").run([str(site), "--format", form, "--allow", "stale", *words]) == 0
        return capsys.readouterr().out

    for name, target in (("a", "car"), ("gone", "car"), ("a", "egpu"), ("big", "egpu")):
        cameras = CAMERAS[: 1 if name == "big" else 2]
        Made(name, "v26", egpu=target == "egpu", cameras=cameras).write(kiln.release(name, target))
    unchecked = {"not_made": {"parity of plan": "its tolerance is too wide"}}
    edit_manifest(kiln.release("gone", "car"), lambda each: each["exports"]["starpilot"]["checks"].update(unchecked))
    cause = (
        r"gone for car: .* plan, .*--allow unchecked\n  big for egpu: cars whose camera is 1344x760 .*--allow camera"
    )
    with pytest.raises(KilnError, match=cause):
        publish()
    assert not site.exists()
    kiln.registry(models, **settings | {"targets": {"car": {"extends": "qcom"}, "egpu": {"extends": "amd-egpu"}}})
    with pytest.raises(KilnError, match="\n  a: it would be listed for the eGPU alone"):
        publish("a", "target=egpu")
    kiln.registry(models, **settings)
    publish("--allow", "camera,unchecked")
    assert downloaders.starpilot_v26(site.as_uri(), commit_of(0)).keys() == {"a", "gone", "big"}
    assert downloaders.starpilot_v26(site.as_uri(), commit_of(0), "amd").keys() == {"a"}
    kiln.registry({name: models[name] for name in ("a", "big")}, **settings)
    assert f"{V26} still lists gone, which the registry does not" in publish("--allow", "camera")
    publish("--allow", "camera", form="modelkiln")
    assert [len(read(site / name)["models"]) for name in ("catalog.json", "catalog_egpu.json")] == [1, 2]
    assert CommandParser("catalog").run([]) == 1 and capsys.readouterr().out.count("wrote    artifacts/") == 4
    shutil.rmtree(kiln.folder / "artifacts")
    assert CommandParser("verify").run([]) == 1
    headings = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert headings == ["[car]", "failed  a", "[egpu]", "failed  a", "failed  big"]


@pytest.mark.parametrize("kind", FORMAT_OF)
def test_a_publish_with_nothing_to_send_writes_nothing_and_keeps_the_rollback(site, to, kind):
    made = [Made("a", kind), Made("a", kind, egpu=True)]
    to(kind).publish(*made)
    to(kind).publish(*bumped(*made))
    before = files_in(site)
    to(kind).publish(*bumped(*made))
    assert files_in(site) == before
    to(kind).roll_back()


def test_v25_remembers_every_size_that_a_parked_car_may_still_have(site, to):
    a = Made("a", "v25")
    for number in range(3):
        to("v25").publish(replace(a, weights=number, size=a.size + number))
    refused(site, "would not download it", to("v25").publish, replace(a, weights=9))
    to("v25").publish(remove=["a"])
    refused(site, "would not download it", to("v25").publish, replace(a, weights=9))


def test_an_imported_starpilot_entry_gains_and_loses_no_key(site, to):
    entries = [
        {"id": "a", "name": "A", "version": "v15", "accelerator_artifacts": {"chestnut": {"execution_device": "AMD"}}},
        {
            "id": "b",
            "name": "B",
            "version": "v15",
            "series": "",
            "community_favorite": False,
            "uses_external_gpu": False,
        },
    ]
    a, b = (
        Made(each.id, "v25", in_git=False, listing=each.keys["catalog"]) for each in importing.read({"models": entries})
    )
    write(site / V25, {"models": entries[:1]})
    to("v25").publish(a, replace(a, egpu=True), b)

    def of_no_file(pairs):
        return {key: value for key, value in pairs if not key.startswith("artifact_")}

    assert json.loads((site / V25).read_text(), object_pairs_hook=of_no_file)["models"] == entries
    for said, wanted in ((True, True), (None, True), (False, False)):
        to("v25").publish(replace(a, listing={"community_favorite": said}))
        assert read(site / V25)["models"][0]["community_favorite"] is wanted


def test_a_bundle_takes_its_keys_into_a_new_catalog_and_shares_no_index(site, to):
    mine, theirs = Made("mine", "oob"), Made("theirs", "oob", listing={"extra": {"index": 0}})
    to("oob").publish(mine, theirs)
    refused(site, "and late would share the index 0", to("oob").publish, replace(theirs, model="late"))
    (catalog := read(site / SUNNY))["bundles"][0] |= {"display_name": "Mine", "overrides": {"lat": ".2"}, "odd": 1}
    write(site / SUNNY, catalog)
    to("oob").publish(*bumped(mine, theirs), catalog="docs/next.json")
    first = read(site / "docs/next.json")["bundles"][0]
    assert [first[key] for key in ("index", "display_name", "overrides", "odd")] == [1, "Mine", {"lat": ".2"}, 1]


def test_an_imported_selector_does_not_undo_a_later_one(site, to):
    made = Made("a", "sptg", listing={"extra": {"minimum_selector_version": "21"}})
    to("sptg").publish(made, selector_version=22)
    refused(site, "published for selector 22, whose cars would lose it", to("sptg").publish, made)


def test_our_catalog_of_a_second_target_is_verified_and_can_be_emptied(site, to, capsys):
    with served(site) as base:
        to("own", base).publish(Made("a", "own"))
        to("own", base).publish(Made("big", "own", egpu=True))
        next(site.rglob("big/**/*.pkl")).unlink()
        assert "failed  big\n" in verify(capsys, base, "own")[1]
        to("own", base).publish(remove=["big"])
        assert verify(capsys, base, "own")[0] == 0


def test_verify_has_no_login_that_a_car_lacks(tmp_path, monkeypatch, capsys):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", str(netrc))
    logins = []
    monkeypatch.setattr(
        downloaders._Quiet, "log_message", lambda self, *_: logins.append(self.headers["Authorization"])
    )
    with served(tmp_path) as base, pytest.raises(KilnError, match="has no"):
        verify(capsys, base, "v26")
    assert set(logins) == {None}


def test_a_v25_file_that_is_listed_by_its_url_comes_back_in_a_rollback(site, to):
    to("v25").publish(a := Made("a", "v25"))
    (catalog := read(site / V25))["models"][0]["artifact_url"] = (
        "https://example.org/Models/v25/a/a_driving_tinygrad.pkl"
    )
    write(site / V25, catalog)
    to("v25").publish(*bumped(a))
    to("v25").roll_back()
    assert read(site / V25) == catalog and (site / "Models/v25/a/a_driving_tinygrad.pkl").read_bytes() == a.content


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_rollback_tidies_up_after_a_publish_that_was_killed_early(site, to, monkeypatch, moves):
    to("v26").publish(a := Made("a", "v26"))
    move = FsspecStore._move

    def killed(store, files):
        for file in files:
            if file[0].endswith(f"-{moves}"):
                patched.setattr(FsspecStore, "_clear", lambda *_: None)
                raise KeyboardInterrupt
            move(store, [file])

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(FsspecStore, "_move", killed)
        to("v26").publish(*bumped(a))
    with contextlib.suppress(KilnError):  # the first kill leaves nothing to roll back
        to("v26").roll_back()
    assert not [*site.rglob("*.replaced-*"), *site.rglob("staging")]
    assert downloaders.starpilot_v26(site.as_uri(), commit_of(0)) == {"a": a.content}


def test_a_rollback_that_was_killed_as_it_tidied_up_can_be_run_again(site, to, monkeypatch):
    to("v26").publish(a := Made("a", "v26"))
    to("v26").publish(*bumped(a))
    with monkeypatch.context() as patched:
        patched.setattr(FsspecStore, "_remove", lambda *_: None)
        to("v26").roll_back()
    assert list(site.rglob("*.replaced-*"))
    to("v26").roll_back()
    assert not list(site.rglob("*.replaced-*"))


@pytest.mark.parametrize("kind", ["v25", "oob"])
def test_only_the_baselines_of_the_catalog_and_of_its_rollback_stay(site, to, kind):
    (second,) = bumped(first := Made("a", kind))
    for number, made in enumerate((first, second, *bumped(second), first, second)):
        assert "no measurements were published" not in to(kind).publish(made)
        assert len([*site.glob(".modelkiln/*/baselines/*/manifest.json")]) == min(number + 1, 2)


def test_a_full_disk_names_the_destination(site, to):
    with small_disk(site, "size=64k"), pytest.raises(KilnError, match=f"cannot write {site}/.*No space left"):
        to("v25").publish(Made("a", "v25", size=1 << 17))


@pytest.mark.parametrize("before", [("_put", 2), ("_put", 3), ("_move", 1), ("_move", 5)])
def test_of_two_publishes_at_once_the_earlier_stops_and_none_that_succeeds_is_lost(site, to, monkeypatch, before):
    """The later has staged its files when the earlier goes on, and both send the new model c."""
    a, b, c, d = (Made(name, "v26") for name in "abcd")
    to("v26").publish(a)
    calls, staged, ended = collections.Counter(), threading.Event(), threading.Event()

    def taking_turns(method):
        def call(store, files):
            is_earlier = threading.current_thread() is threading.main_thread()
            calls[method.__name__] += is_earlier
            if is_earlier and (method.__name__, calls[method.__name__]) == before:
                later.append(pool.submit(to("v26").publish, c, d))
                later[0].add_done_callback(lambda _: staged.set())
                staged.wait()
            elif not is_earlier and method.__name__ == "_move":
                staged.set()
                ended.wait()
            method(store, files)

        return call

    with monkeypatch.context() as patched, ThreadPoolExecutor() as pool:
        for name in ("_put", "_move"):
            patched.setattr(FsspecStore, name, taking_turns(getattr(FsspecStore, name)))
        later = []
        try:
            with pytest.raises(KilnError, match=r"another publish .* has begun meanwhile"):
                to("v26").publish(b, c)
        finally:
            ended.set()
    later[0].result()
    assert downloaders.starpilot_v26(site.as_uri(), commit_of(0)) == {each.model: each.content for each in (a, c, d)}
    to("v26").publish(b, c)
    assert len(downloaders.starpilot_v26(site.as_uri(), commit_of(0))) == 4 and not [*site.rglob("staging")]
