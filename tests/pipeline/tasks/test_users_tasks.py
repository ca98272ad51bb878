"""doit stays doit: a project's own tasks, modules and configuration, under both of the program's names."""

import json
import signal
import sys
import textwrap

import pytest

from modelkiln_runtime.files import locked
from pipeline.plan.paths import Paths
from pipeline.plan.plan import Shard
from tests.support.kiln import TINY, Kiln

PROGRAMS = {"modelkiln": ["-P", "-m", "modelkiln"], "doit": ["-m", "doit"]}  # the latter looks in the folder first
NOTE = """
def note(text):
    with open("notes", "a") as file:
        print(text, file=file)
"""
UPLOAD = '''
def task_upload():
    """send the manifest away"""
    manifest = "artifacts/cpu/release/m/manifest.json"
    actions = [f"cp {manifest} sent.json", (note, ["uploaded"])]
    return {"actions": actions, "file_dep": [manifest], "targets": ["sent.json"], "clean": True}
'''


def project(kiln, below="", above="", program="modelkiln"):
    kiln.run("init")
    written = (kiln.folder / "dodo.py").read_text()
    kiln.write("dodo.py", NOTE + textwrap.dedent(above) + written + textwrap.dedent(below))
    return using(kiln.registry({"m": TINY, "n": TINY, "rare": TINY | {"on_demand": True}}), program)


def using(kiln, program):
    kiln.command = [sys.executable, *PROGRAMS[program]]
    return kiln


def notes(kiln):
    """Those made since the last look."""
    path = kiln.folder / "notes"
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


def task(name, **keys):
    return f"\ndef task_{name}():\n    return {{'actions': [(note, ['{name}'])], **{keys!r}}}\n"


@pytest.mark.parametrize("program", PROGRAMS)
def test_tasks_above_and_below_the_call_are_listed_and_run_and_the_file_runs_once(kiln, program):
    project(kiln)
    kiln.write("dodo.py", "from modelkiln import hand_over\nhand_over()\n")
    written = (kiln.folder / "dodo.py").read_text()
    kiln.write("dodo.py", f"{NOTE}note('read')\n{task('above')}{written}{task('below', task_dep=['fetch:m'])}")
    assert {"above", "below", "release"} <= set(using(kiln, program).run("list", "-q").output.split())
    assert notes(kiln) == ["read"]
    assert kiln.run("below", "above").ran == {"fetch:m:network"}
    assert notes(kiln) == ["read", "below", "above"]


@pytest.mark.slow
def test_an_upload_follows_its_release_and_is_cleaned_and_forgotten_as_doit_would(kiln):
    project(kiln, UPLOAD, program="doit")
    assert "fetch:m:network" in kiln.run("upload", "--dry-run").output
    assert "release:m" in kiln.run("upload").ran
    assert not kiln.release("n").exists()
    assert (notes(kiln), (kiln.folder / "sent.json").exists()) == (["uploaded"], True)
    assert (kiln.run("sent.json").ran, notes(kiln)) == (set(), [])
    assert "U upload" in kiln.run("list", "-s").output
    assert "up-to-date" in kiln.run("info", "upload").output
    assert "send the manifest away" in kiln.run("help", "upload").output

    kiln.registry({"m": TINY | {"behavior_version": "v2"}}).run("upload")
    assert (notes(kiln), json.loads((kiln.folder / "sent.json").read_text())) == (["uploaded"], kiln.manifest("m"))
    assert json.loads(kiln.run("forget", "upload", "--json").output)["forgotten"] == ["upload"]
    assert (kiln.run("upload").ran, notes(kiln)) == (set(), ["uploaded"])

    kiln.run("clean", "-n")
    kiln.run("clean", "selftest")
    assert (kiln.folder / "sent.json").exists()
    kiln.run("clean", "upload")
    assert ((kiln.folder / "sent.json").exists(), kiln.release("m").exists()) == (False, True)
    kiln.run("ignore", "upload")
    kiln.run("upload")
    assert notes(kiln) == []
    assert "cleaned release:m" in kiln.run("clean", "-c", "upload").output


def test_a_failed_build_stops_the_task_that_needs_it_and_a_failed_task_fails_the_run(kiln):
    tasks = task("upload", task_dep=["release:bad"]) + task("other") + task("broken", actions=["exit 1"])
    project(kiln, tasks).registry({"bad": {"onnx": "nowhere"}})
    result = kiln.fail("upload", "other")
    assert (result.status, notes(kiln)) == (1, [])
    assert "cannot take a model from the folder nowhere" in result.output
    assert (kiln.fail("upload", "other", "--continue").status, notes(kiln)) == (1, ["other"])
    assert kiln.fail("broken").status == 1


@pytest.mark.slow
def test_a_task_may_come_before_a_build_and_patterns_pass_over_what_is_on_demand(kiln):
    both = task("both", task_dep=["first", "fetch:*"])
    project(kiln, task("first", actions=["test ! -e artifacts/cpu/build"]) + both)
    assert kiln.run("both").ran == {"fetch:m:network", "fetch:n:network"}
    assert kiln.run("-n", "2", "b*th", "all=true", "--single").ran == set()
    kiln.write("dodo.py", (kiln.folder / "dodo.py").read_text().replace("test ! -e", "test -e"))
    assert kiln.run("-n", "2", "b*th", "all=true").ran == {"fetch:rare:network"}


@pytest.mark.parametrize("program", PROGRAMS)
def test_variables_and_arguments_reach_a_task(kiln, program):
    tasks = """
        from doit import get_var

        def task_greet():
            def greet(loud, words):
                note(f"{get_var('who')} {get_var('target')} {loud} {words}")
            loud = {"name": "loud", "long": "loud", "short": "n", "type": bool, "default": False}
            return {"actions": [greet], "params": [loud], "pos_arg": "words", "task_dep": ["fetch:m"]}
    """
    project(kiln, tasks, program=program).registry({"m": TINY}, targets={"other": {"extends": "cpu"}})
    kiln.run("-n", "1", "greet", "who=you", "-n", "a", "target=other", "b")
    assert notes(kiln) == ["you other True ['a', 'b']"]
    assert (kiln.build("m", "other").exists(), kiln.build("m").exists()) == (True, False)
    assert "did you mean target?" in kiln.fail("greet", "traget=other").output
    assert "--quiet not recognized" in kiln.fail("greet", "--quiet").output


def test_only_the_configuration_makes_a_task_run_unasked(kiln):
    project(kiln, task("mine", actions=["echo spoken"])).registry({"m": TINY})
    assert "mine" not in kiln.run().output
    assert not list(kiln.folder.glob(".doit*"))
    with (kiln.folder / "dodo.py").open("a") as dodo:
        dodo.write("DOIT_CONFIG = {'default_tasks': ['mine'], 'verbosity': 2, 'backend': 'json', 'dep_file': 'db'}\n")
    assert "spoken" in kiln.run().output.splitlines()
    assert "mine" in json.loads((kiln.folder / "db").read_text())
    assert "spoken" not in kiln.run("-v", "0").output
    kiln.run("status", "--check")


def test_tasks_made_after_a_build_are_run(kiln):
    tasks = """
        import os
        from doit import create_after

        @create_after("fetch:m")
        def task_each():
            for name in os.listdir("artifacts/cpu/build"):
                yield {"name": name, "actions": [(note, [name])], "task_dep": [f"metadata:{name}:network"]}
    """
    assert project(kiln, tasks).run("each").ran == {"fetch:m:network", "metadata:m:network"}
    assert notes(kiln) == ["m"]


@pytest.mark.parametrize(
    ("tasks", "typed", "words"),
    [
        (task("up", task_dep=["release:mm"]), "up", "up needs release:mm, but no task matches"),
        (task("upload"), "uplaod", "did you mean upload?"),
        (task("release"), "release", "rename yours"),
        (task("release"), "list", "rename yours"),
        (task("status"), "list", "this is a command name"),
        (task("up", files=[]), "up", "invalid field: 'files'"),
        (task("up"), "ignore release:m", "on_demand: true"),
    ],
    ids=lambda text: text[:12].strip(),
)
def test_a_slip_is_one_line_and_runs_nothing(kiln, tasks, typed, words):
    result = project(kiln, tasks).fail(*typed.split())
    assert words in result.output
    assert (result.status, len(result.output.splitlines()), notes(kiln)) == (2, 1, [])


def test_a_dodo_that_does_not_hand_over_is_never_run(kiln):
    kiln.registry({"m": TINY}).write("dodo.py", "raise SystemExit('it ran')").run("fetch")


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_project_may_have_its_own_pipeline_and_stages(kiln, program):
    tasks = """
        def task_mine():
            def late():
                import stages
                note(f"{pipeline.WHOSE} {stages.WHOSE}")
            return {"actions": [late], "task_dep": ["fetch:m"]}
    """
    project(kiln, tasks, above="import pipeline\n", program=program)
    kiln.write("pipeline.py", "WHOSE = 'my pipeline'").write("stages/__init__.py", "WHOSE = 'my stages'")
    assert (kiln.run("mine").ran, notes(kiln)) == ({"fetch:m:network"}, ["my pipeline my stages"])
    assert kiln.run("metadata:m").ran == {"metadata:m:network", "metadata:m:family"}
    assert "mine" in kiln.run("list").output
    assert "status" in kiln.run("--help").output


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("modelkiln", "-C inner mine"),
        ("modelkiln", "mine -Cinner/artifacts -C .."),
        ("doit", "-C inner mine"),
        ("doit", "-f inner/dodo.py -n 1 mine"),
    ],
)
def test_it_runs_as_if_started_in_another_folder(kiln, program, words):
    inner = project(Kiln(kiln.folder / "inner", kiln.cache), task("mine", task_dep=["fetch:m"]))
    project(kiln, program=program).run(*words.split())
    assert (notes(inner), inner.build("m").exists(), kiln.build("m").exists()) == (["mine"], True, False)


def test_a_folder_that_is_not_there_is_refused(kiln):
    assert "cannot run in nowhere: No such file" in kiln.fail("-C", "nowhere", "init").output
    assert "-C takes a folder" in kiln.fail("init", "-C").output
    assert not list(kiln.folder.iterdir())


def test_completion_offers_them(kiln):
    assert project(kiln, task("upload")).run("tabcompletion", "--line=doit upl").output.split() == ["upload"]


def test_stopping_the_run_stops_its_build(kiln):
    project(kiln, task("upload", task_dep=["fetch:m"]))
    with locked(Paths(kiln.folder, "cpu").lock), kiln.start("upload") as process:
        assert any("waiting" in line for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        process.stdout.read()  # which ends only once the build has too
    assert (process.returncode, notes(kiln), kiln.build("m").exists()) == (130, [], False)


def test_a_task_runs_only_in_a_shard_that_has_all_the_models_that_it_needs(kiln):
    shard = Shard(1 if Shard(1, 2).has("m") else 2, 2)
    other = next(name for name in "abcdef" if not shard.has(name))
    tasks = (
        task("one", task_dep=["fetch:m"])
        + task("far", task_dep=[f"fetch:{other}"])
        + task("both", task_dep=["one", "far"])
    )
    project(kiln, tasks).registry({"m": TINY, other: TINY})
    result = kiln.run("both", f"shard={shard.number}/2")
    assert (result.ran, notes(kiln)) == ({"fetch:m:network"}, ["one"])
    assert f"skipped far: it needs {other}" in result.output
