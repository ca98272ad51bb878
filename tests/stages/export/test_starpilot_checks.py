"""What StarPilot's manager or runner would reject is named before anything compiles."""

import re
import subprocess
from pathlib import Path

import pytest
import tinygrad

from modelkiln_runtime.errors import KilnError
from pipeline.registry.load import load
from stages.protocol.release import SplitRule
from tests.support.shipping import KEYS, REVISION, V26, write_supercombo

GOOD = KEYS | {"onnx": "supercombo.onnx", "exports": V26}


def said(result, model):
    return "\n".join(re.findall(rf"^.*metadata:{re.escape(model)}:export_starpilot.*", result.output, re.MULTILINE))


def test_v26_refuses_what_any_other_export_is_warned_of(lone_kiln):
    write_supercombo(lone_kiln.folder / "supercombo.onnx")
    old = {"onnx": {"synthetic": "supercombo_20hz"}, "model_size": "512x256"}
    faults = {
        "v0.11.1": ({}, "an id has only lower-case"),
        "long": ({"catalog": {"name": "n" * 129}}, "`name` must be one line"),
        "format": ({"catalog": {"artifact_format": "plain"}}, "`artifact_format` must be tinygrad_single_v1"),
        "version": ({"behavior_version": "v17"}, "from v8 to v16"),
        "action": (old, "needs the slices action"),
    }
    models = {name: GOOD | keys for name, (keys, _) in faults.items()}
    models |= {f"{name}-25": entry | {"exports": ["starpilot"]} for name, entry in models.items()}
    result = lone_kiln.registry(models | {"good": GOOD}).fail("--continue", "metadata")
    assert result.failed == {f"metadata:{name}:export_starpilot" for name in faults}
    for name, (_, cause) in faults.items():
        assert cause in said(result, name)
        assert re.search(f"StarPilot would reject it: .*{cause}", said(result, f"{name}-25"))
    assert "cannot be checked" in said(result, "good") and "reject" not in said(result, "good")


def test_the_compiler_revision_is_held_against_the_tinygrad(lone_kiln):
    write_supercombo(lone_kiln.folder / "supercombo.onnx")
    (tree := lone_kiln.folder / "tree/tinygrad").mkdir(parents=True)
    for path in Path(tinygrad.__file__).parent.iterdir():
        (tree / path.name).symlink_to(path)
    unstated = GOOD | {"exports": {"starpilot": {"catalog": "v26"}}}
    lone_kiln.registry({"m": GOOD, "unstated": unstated}, targets={"cpu": {"tinygrad": "tree"}})
    lone_kiln.write("tree/TINYGRAD_COMMIT", f"{REVISION}\r\n")
    assert "note" not in lone_kiln.run("metadata").output

    git = ["git", "-C", tree.parent, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    result = lone_kiln.fail("--continue", "metadata")
    assert f"is {REVISION}, but the target's tinygrad is" in said(result, "m") and "edits" not in result.output
    lone_kiln.write("tree/tinygrad/patch.py", "")
    assert "the tinygrad has edits" in said(lone_kiln.run("metadata:unstated"), "unstated")


def test_v26_is_cut_into_chunks_whatever_the_registry_prefers(kiln):
    kiln.registry({"m": GOOD}, split={"scheme": "parts", "part_mib": 95})
    assert load(kiln.folder).models["m"].export_splits["starpilot"] == SplitRule("chunks", 100 << 20, 45 << 20)
    kiln.registry({"m": GOOD | {"exports": {"starpilot": V26["starpilot"] | {"split": {"scheme": "parts"}}}}})
    with pytest.raises(KilnError, match="downloads only chunks"):
        load(kiln.folder)
