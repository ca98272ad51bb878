"""Random edits, bumps, kills, publishes and rollbacks never leave a car with an entry that it cannot load."""

import json
import random
from dataclasses import replace

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.cache import remote_files
from pipeline.releases.publish import loadable
from pipeline.releases.publish.destinations.fsspec_store import FsspecStore
from stages.forks.starpilot.catalog import StarPilotCatalog
from tests.support import downloaders
from tests.support.fabricated import FORMAT_OF, Made, Publisher

SUNNYPILOTS = ("docs/driving_models_v26.json", "docs/driving_models_chestnut_v32.json")
ROUNDS = 20


class Killed(BaseException):
    pass


class Switch:
    """Looks at the site after every write that a car could see, and can kill a publish after some of its writes."""

    def __init__(self, monkeypatch, look):
        self._look, self._method, self._left = look, None, None
        for method in ("_put", "_move", "_remove"):
            monkeypatch.setattr(FsspecStore, method, self._one_by_one(getattr(FsspecStore, method)))
        monkeypatch.setattr(remote_files, "sync", lambda path: None)

    def kill_after(self, count=None, method=None):
        self._left, self._method = count, method

    def _one_by_one(self, method):
        def guarded(store, files):
            for file in files:
                if self._left == 0:  # as in a dead process, nothing is tidied up either
                    raise Killed
                method(store, [file])
                if method.__name__ == "_move" and not file[1].startswith(".") and ".replaced-" not in file[1]:
                    self._look()
                if method.__name__ == self._method:
                    self._left -= 1

        return guarded


def shown(site, kind):
    """Downloads all that a car with an eGPU is shown. Each downloader asserts that the files are whole."""
    base, found = site.as_uri(), []
    if kind == "v25" and (site / "Models/model_names_v25.json").exists():
        found = [downloaders.starpilot_v25(base, accelerator) for accelerator in (None, "chestnut")]
    if kind == "v26" and (catalog := site / "manifests/model_names_v26.json").exists():
        revision = json.loads(catalog.read_text())["compiler_revision"]
        found = [downloaders.starpilot_v26(base, revision, accelerator) for accelerator in (None, "amd")]
    if kind == "oob":
        found = [downloaders.sunnypilot(base, 20, path) for path in SUNNYPILOTS if (site / path).exists()]
    if kind == "own" and (site / "catalog.json").exists():
        for entry in json.loads((site / "catalog.json").read_text())["models"]:
            (file,) = entry["files"]
            found.append({entry["id"]: b"".join(downloaders.get(each["url"]) for each in file["parts"] or [file])})
    return {(made.model, made.egpu): made for each in found for made in map(Made.read, each.values())}


def play(tmp_path, monkeypatch, kind, seed):
    """Returns what happened in each round."""
    rng, site, log = random.Random(seed), tmp_path / "site", []
    switch = Switch(monkeypatch, lambda: shown(site, kind))
    publisher = Publisher(site, tmp_path, FORMAT_OF[kind], site.as_uri())
    builds = [("a", False), ("b", False), ("c", False), *([] if kind == "own" else [("a", True), ("d", True)])]
    registry = {key: Made(key[0], kind, egpu=key[1], in_git=kind == "v26") for key in builds}
    settled, earlier, on_a_car = {}, None, {}
    for _ in range(ROUNDS):
        for key in rng.sample(builds, rng.randint(0, 2)):
            made = registry[key]
            size = made.size + (rng.random() < 0.75)
            registry[key] = replace(made, weights=made.weights + 1, size=size, chunks=rng.choice((0, 0, 2, 3)))
        if rng.random() < 0.2:
            registry = {
                key: replace(each, tinygrad=each.tinygrad + 1, size=each.size + 1) for key, each in registry.items()
            }
        chosen = builds if rng.random() < 0.5 else rng.sample(builds, 2)
        if ("a", True) in chosen and ("a", False) not in chosen:  # or it would be a model for the eGPU alone
            chosen = [*chosen, ("a", False)]
        removed = [
            name for name in "bc" if (name, False) in settled and (name, False) not in chosen and rng.random() < 0.3
        ]
        is_rollback = earlier is not None and rng.random() < 0.25
        wanted = {key: made for key, made in settled.items() if key[0] not in removed}
        wanted |= {key: Made.read(registry[key].content) for key in chosen}
        wanted = earlier if is_rollback else wanted
        switch.kill_after()
        if rng.random() < 0.5:
            switch.kill_after(rng.randint(1, 10), rng.choice(("_put", "_move", "_move", "_move")))
        visible = shown(site, kind)
        try:
            publisher.roll_back() if is_rollback else publisher.publish(*map(registry.get, chosen), remove=removed)
            log.append("rolled back" if is_rollback else "published")
        except KilnError:
            assert shown(site, kind) == visible
            log.append("refused")
            continue
        except Killed:
            log.append("killed")
            # Two catalogs cannot change at once, so only each by itself is of one tinygrad.
            now = shown(site, kind)
            for side in (False, True) if kind == "oob" else (None,):
                assert len({each.tinygrad for each in now.values() if side in (None, each.egpu)}) <= 1, log
            assert kind == "v26" or now.keys() >= settled.keys() & wanted.keys(), log
            switch.kill_after()
            if now != wanted and not is_rollback and rng.random() < 0.7:  # the next round then publishes something else
                if now != settled and rng.random() < 0.4:
                    publisher.roll_back()
                    assert shown(site, kind) == settled, log
                earlier = None
                continue
            if is_rollback and now != wanted:
                publisher.roll_back()
            elif not is_rollback:
                publisher.publish(*map(registry.get, chosen), remove=[] if now == wanted else removed)
            else:
                publisher.publish()
        assert shown(site, kind) == wanted, log
        assert len({each.tinygrad for each in wanted.values()}) <= 1, log
        assert not [path for path in site.rglob("*") if "staging" in path.parts or path.suffix == ".tmp"], log
        if kind == "v25":  # its cars keep a file that has the listed size, and delete what is not listed
            on_a_car = {
                key: on_a_car[key] if key in on_a_car and on_a_car[key].size == each.size else each
                for key, each in wanted.items()
            }
            assert on_a_car == wanted, log
        if wanted != settled:
            settled, earlier = wanted, None if is_rollback or not settled else settled
    return log


@pytest.mark.parametrize("kind", ["v25", "v26", "oob", "own"])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_rule_holds(tmp_path, monkeypatch, kind, seed):
    assert {"published", "killed"} <= set(play(tmp_path, monkeypatch, kind, seed))


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [("v26", StarPilotCatalog, "interim"), ("v25", loadable, "_check_tinygrad"), ("v25", loadable, "_check_download")],
)
@pytest.mark.slow
def test_it_notices_when_a_safeguard_is_taken_away(tmp_path, monkeypatch, kind, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments: None)
    with pytest.raises(AssertionError):
        play(tmp_path, monkeypatch, kind, 0)
