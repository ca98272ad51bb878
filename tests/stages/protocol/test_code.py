"""What the fingerprint of our code sees, on a made-up package."""

import ast
import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelkiln_runtime.errors import KilnError
from stages.protocol import code
from tests.support.kiln import ROOT

SOURCES = {
    "__init__": "",
    "entry": """
from . import shared
from stages.shared import Params as Mine

def run(params: Mine):
    from stages.lazy import later
    if params.cross:
        from stages.emulate import fake
    return shared.used(), later, getattr(shared, "by_name"), f"{params!r:>{8}} and {{'é'}}" "more"
""",
    "shared": """
import atexit, os
import onnx
import onnxruntime
from dataclasses import dataclass
LIMIT = "limit"
OTHER = "other constant"
os.environ["A"] = "effect"
HANDLE = print("call")

@dataclass
class Params:
    inner: "Quoted | None" = "params"
class Quoted:
    value = "quoted"
@dataclass
class OtherParams:
    value: str = "other params"
@atexit.register
def registered():
    return "decorated"
def used():
    "docstring"
    return _helper()  # comment
def _helper():
    return LIMIT, onnx, "indirect"
def by_name():
    return "looked up"
def unused():
    from stages import never
    return OTHER, onnxruntime, "dead"
""",
    "lazy": "later = 'imported late'",
    "never": "print('not imported')",
    "emulate/__init__": "",
    "emulate/fake": "print('emulated')",
}
SEEN = ["limit", "effect", "call", "params", "quoted", "decorated", "indirect", "looked up", "imported late", "more"]
UNSEEN = ["other constant", "other params", "docstring", "comment", "dead", "not imported", "emulated"]


@pytest.fixture
def reach(tmp_path, monkeypatch):
    monkeypatch.setattr(code, "ROOT", str(tmp_path))

    def after(text="", cross=False):
        for name, source in SOURCES.items():
            (path := tmp_path / f"stages/{name}.py").parent.mkdir(parents=True, exist_ok=True)
            for old in (f'"{text}"', f"'{text}'", f"# {text}") if text else ():
                source = source.replace(old, f"{old[:-1]}!{old[-1]}")
            path.write_text(source, encoding="utf-8")
        return code.reachable_code(code.source_files(), ["stages.entry"], cross)

    return after


@pytest.mark.parametrize("text", SEEN + UNSEEN)
def test_an_edit_counts_just_where_it_can_run(reach, text):
    before, files = reach(), code.source_files()
    assert (reach(text) != before) == (text in SEEN)
    assert code.source_files() != files


def test_code_for_cross_building_counts_in_a_cross_build(reach):
    assert reach("emulated", cross=True) != reach(cross=True)


def test_a_library_counts_only_where_code_that_can_run_uses_it(reach):
    versions = {"python": "3.11", "numpy": "2.3.4", "onnx": "1.2.3", "onnxruntime": "1.2.3"}
    assert reach().libraries(versions, on_device=False) == {"python": "3.11", "numpy": "2.3.4", "onnx": "1.2.3"}
    assert reach().libraries(versions, on_device=True)["numpy"] == "2.3"


def test_a_file_that_changes_between_its_hash_and_its_parse_is_refused(reach, tmp_path):
    reach()
    files = code.source_files() | {"stages/lazy.py": "0" * 64}
    with pytest.raises(KilnError, match=r"lazy\.py was changed"):
        code.reachable_code(files, ["stages.entry"], cross=False)


def test_threads_that_parse_during_a_collection_disturb_no_fingerprint():
    def hand_over(*_):  # as any finalizer may
        time.sleep(0)
        ast.literal_eval("1")

    def fingerprint(file):
        return code.reachable_code(files, [code.module_name(file)], cross=False)

    files = code.source_files(["modelkiln_runtime"])
    alone = list(map(fingerprint, files))
    code._statements.cache_clear()
    gc.callbacks.append(hand_over)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(fingerprint, files)) == alone
    finally:
        gc.callbacks.remove(hand_over)
    assert gc.isenabled()


WHOLE = """
import sys
from stages.protocol import code
for code.ROOT in sys.argv[1:]:
    files = code.source_files()
    print(code.reachable_code(files, map(code.module_name, files), True))
"""


@pytest.mark.parametrize("version", sorted({"3.11", "3.12", "3.13"} - {"{}.{}".format(*sys.version_info)}))
def test_another_python_finds_the_same_fingerprints(reach, tmp_path, version):
    def found_by(python):
        return subprocess.run(["env", python, "-B", "-c", WHOLE, ROOT, tmp_path], cwd=ROOT, capture_output=True)

    reach()
    if (theirs := found_by(f"python{version}")).returncode == 127:
        pytest.skip(f"needs python{version}")
    assert theirs.stdout.count(b"Code(") == 2 and theirs.stdout == found_by(sys.executable).stdout, theirs.stderr
