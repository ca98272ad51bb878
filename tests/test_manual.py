"""The manual's links lead somewhere, it lists the public surface, and its examples work."""

import re
import shlex
import subprocess

import msgspec
import pytest
from PIL import Image

import modelkiln_runtime
from pipeline import cli
from pipeline.commands.table import COMMANDS
from pipeline.registry import schema
from pipeline.registry.load import load
from pipeline.variables import Variables
from stages.protocol.launch import PASSED_THROUGH
from tests.support.kiln import ROOT

PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
MANUAL = "\n".join(PAGES.values())
REFERENCE = PAGES[ROOT / "docs/reference.md"]
PACKAGES = ("modelkiln", "pipeline", "stages", "modelkiln_runtime")
LONG_OPTION = re.compile(r"--[a-z][a-z_-]*")
# Examples that need a network, a device, another machine or the reader's own files. Their options are still checked.
ELSEWHERE = re.compile(
    r"--ref|--url|--rollback|verify http|tcp:|init|target=|tune|mine|/data/|FOLDER|verify demo|bench|tinygrad_repo"
)
IN_THE_WEEK = re.compile(r"artifacts/car|diff --check|\$SITE|\$URL|add --catalog|add new")  # see test_week.py


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


def command_lines():
    return [
        line for block in blocks("sh") for line in block.splitlines() if line.startswith(("doit", "modelkiln", "cp "))
    ]


def test_every_link_leads_to_a_page_and_a_heading():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = (page.parent / name).resolve() if name else page
            assert linked.is_file(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert not anchor or anchor in anchors, f"{page.name} links to {name}#{anchor}"
    assert all(f"docs/{page.name}" in PAGES[ROOT / "README.md"] for page in PAGES if page.parent.name == "docs")


def test_every_page_that_the_code_names_exists():
    sources = [path for folder in (*PACKAGES, "benchmarks", "tests") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert {name for name in named if not (ROOT / name).is_file()} == set()


def test_every_source_file_that_the_manual_names_exists():
    named = re.findall(rf"`((?:{'|'.join(PACKAGES)}|tests)/[\w./]+)`", MANUAL)
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_reference_lists_every_public_name():
    entries = [kind for kind in vars(schema).values() if isinstance(kind, type) and issubclass(kind, schema.Entry)]
    names = {field.encode_name for kind in (*entries, Variables) for field in msgspec.structs.fields(kind)}
    names |= {*modelkiln_runtime.__all__, *COMMANDS, *PASSED_THROUGH}
    code = " ".join(re.findall(r"`+([^`]+)`+", REFERENCE))
    assert {name for name in names if not re.search(rf"\b({name}|{name.upper()})\b", code)} == set()


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"help", "info"}))
def test_the_reference_lists_just_the_options_of(name, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    with pytest.raises(SystemExit):
        cli.main([name, "--help"])
    rows = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    (listed,) = re.findall(rf"^\| `{name}[ `][^|]*\|([^|]*)\|[^|]*\|$", REFERENCE.split("## Registry")[0], re.MULTILINE)
    assert set(LONG_OPTION.findall(listed)) == set(LONG_OPTION.findall(" ".join(rows))) - {"--help"}


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text[:20])
def test_each_registry_example_is_valid(tmp_path, text):
    (tmp_path / "staged/sc2").mkdir(parents=True)
    (tmp_path / "staged/sc2/supercombo.onnx").touch()
    (tmp_path / "models.yaml").write_text(text if "version:" in text[:20] else f"version: 1\n{text}", encoding="utf-8")
    assert load(tmp_path).settings != schema.Root(version=1)


@pytest.mark.slow
def test_the_command_and_python_examples_run_on_the_shipped_registry(lone_kiln, shared_cache):
    kiln = lone_kiln.write("models.yaml", (ROOT / "models.yaml").read_text(encoding="utf-8"))
    kiln.run(MODELKILN_CACHE=str(shared_cache))  # the examples have a cache of their own, which `gc` may trim
    Image.effect_noise((320, 240), 60).save(kiln.folder / "road.png")
    program = "".join(f'{name}() {{ {shlex.join(kiln.command)} "$@"; }}; ' for name in ("doit", "modelkiln"))
    for line in dict.fromkeys(line for line in command_lines() if not IN_THE_WEEK.search(line.partition("  #")[0])):
        if not ELSEWHERE.search(line):
            environment = kiln.environment(GITHUB_STEP_SUMMARY="summary.md")
            done = subprocess.run(["bash", "-c", program + line], cwd=kiln.folder, env=environment, capture_output=True)
            assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"
        elif options := [word for word in shlex.split(line, comments=True) if word.startswith("--")]:
            usage = kiln.run(line.split()[1], "--help").output
            assert all(option in usage for option in options), line
    scripts = [script for script in blocks("python") if "release/demo" in script]
    assert scripts
    assert all(kiln.python(script).startswith("(1, 33, 15)") for script in scripts)
