"""What the release 1e73973 exported, published and passed must keep working. Never make these files anew.

tests/format_1_published holds a registry with its staged files, and these:
- sites/<format>: what `publish` wrote. Our own site has whole releases, with most of the exports.
- releases: the two releases from which StarPilot's site was published.
- cross: a cross-build for x86-64 that has passed `verify`, and the pass that was kept for it.
"""

import json
import re
import shutil

import pytest

from modelkiln_runtime.format import export_manifest
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.verify import file_problems
from pipeline.commands.parser import CommandParser
from stages.protocol.release import pass_file
from tests.support import downloaders
from tests.support.kiln import ROOT
from tests.support.sharing import files_in
from tests.support.shipping import REVISION
from tests.test_format_1_project import on_x86

STORED = ROOT / "tests/format_1_published"
CROSSED = STORED / "cross/release/crossed"
RELEASES = {path.parent.name: path for path in STORED.glob("sites/modelkiln/*/*")}
RELEASES |= {path.name: path for path in STORED.glob("releases/*")}
EXPORTS = sorted(path for release in RELEASES.values() for path in release.glob("*/*.manifest.json"))
# The words with which each site was published, and one of its entries.
PUBLISHED = [
    ("modelkiln", "combo split state ring", "ring"),
    ("starpilot", "v25 v26", "v25"),
    ("starpilot", "v25 v26", "v26"),
    ("sunnypilot", "combo", "combo"),
    ("sunnypilot", "split --catalog docs/sptg.json", "split"),
]
BASE_URLS = {"starpilot": "https://example.org/buckets/me/site/resolve"}  # its v25 has the layout of a bucket


@pytest.fixture
def publish(kiln, monkeypatch, capsys):
    """Publishes over a copy of a stored site, from the project as its user left it."""
    for name, release in RELEASES.items():
        shutil.copytree(release, kiln.release(name))
    for folder in ("staged", "sites"):
        shutil.copytree(STORED / folder, kiln.folder / folder)
    shutil.copy(STORED / "models.yaml", kiln.folder)
    monkeypatch.chdir(kiln.folder)
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))

    def run(form, words, base_url=None):
        base_url = base_url or BASE_URLS.get(form, "https://example.org/site")
        always = f"--format {form} --base-url {base_url} --allow stale,synthetic,device"
        assert CommandParser("publish").run(f"sites/{form} {words} {always}".split()) == 0
        return capsys.readouterr().out

    return run


def test_each_release_and_each_export_opens_whole():
    assert (len(RELEASES), len(EXPORTS)) == (6, 10)
    for path in (*RELEASES.values(), CROSSED, *EXPORTS):
        written = json.loads((path if path.is_file() else path / "manifest.json").read_text())
        with export_manifest.opened(path) as opened:
            assert file_problems(opened, written["files"]) == {}
            assert opened.manifest.exports.keys() == written["exports"].keys()


@on_x86
@pytest.mark.slow
def test_each_still_passes_its_selftests(kiln):
    """They run under the tinygrad that made them, which is 0.14.0."""
    script = """
        import pathlib, sys
        from modelkiln_runtime.verify import verify
        for path in sys.argv[1:]:
            verdict = verify(pathlib.Path(path))
            assert verdict.selftests and not verdict.problems, verdict.report(path)
    """
    kiln.python(script, *RELEASES.values(), *EXPORTS, DEV="CPU")


@pytest.mark.parametrize(("form", "words", "entry"), PUBLISHED)
def test_publishing_over_a_site_changes_only_what_is_asked(kiln, publish, form, words, entry):
    site, before = kiln.folder / "sites" / form, files_in(STORED / "sites" / form)
    assert "is up to date" in publish(form, words)
    assert _for_cars(site) == before
    publish(form, f"{words} --remove {entry}")  # which writes that entry afresh
    assert _for_cars(site).keys() == before.keys()
    for name, content in _for_cars(site).items():
        assert _said(content) == _said(before[name]), name


def _for_cars(site):
    return {name: content for name, content in files_in(site).items() if not name.startswith(".modelkiln/")}


def test_a_stored_v25_catalog_stays_up_to_date_beside_the_layout_of_other_hosts(kiln, publish):
    site = kiln.folder / "sites/starpilot"
    publish("starpilot", "v25", "https://example.org/site")
    assert _said((site / "Models/model_names_v25.json").read_bytes()) == _said(
        (site / "manifests/model_names_v25.json").read_bytes()
    )
    publish("starpilot", "v26 --remove v25", "https://example.org/site")
    assert [json.loads(path.read_text())["models"] for path in site.glob("[mM]*/*_v25.json")] == [[], []]


def _said(content):
    """Leaves out the time, and the keys that StarPilot's entries then had also where the registry did not set them."""
    unsaid = rb'"build_time"|"(series|released)": ""|"(community_favorite|uses_external_gpu)": false'
    return [line for line in content.splitlines() if not re.search(unsaid, line)]


def test_starpilots_downloaders_get_the_stored_files():
    files = {name: (RELEASES[name] / f"starpilot/{name}_driving_tinygrad.pkl").read_bytes() for name in ("v25", "v26")}
    with downloaders.served(STORED / "sites/starpilot") as base:
        assert downloaders.starpilot_v25(base, is_bucket=True) | downloaders.starpilot_v26(base, REVISION) == files


def test_the_pass_is_found_for_its_release_and_lets_it_be_published(kiln, publish):
    with Release(CROSSED) as release:
        kept = json.loads((STORED / pass_file("cross/passes", release.manifest)).read_text())
    assert kept == json.loads((CROSSED / "measurements.json").read_text())["on_device"]
    shutil.copytree(CROSSED, kiln.release("crossed", "here"))
    shutil.rmtree(kiln.folder / "sites/modelkiln")
    assert "is published" in publish("modelkiln", "crossed target=here")


@on_x86
def test_the_cross_build_loads_by_its_pass(kiln):
    script = "import sys, modelkiln_runtime; print(modelkiln_runtime.load(sys.argv[1]).name)"
    assert kiln.python(script, CROSSED, DEV="CPU") == "crossed\n"
