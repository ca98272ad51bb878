"""Formats from other packages."""

import pickle

import pytest

from tests.support.kiln import TINY

FORMAT = """
    from dataclasses import dataclass

    from stages.export.format import Jit, Pickle, PickleExport


    @dataclass(frozen=True)
    class Mine(PickleExport):
        note: str = "none"

        def units(self, components, warps):
            return components

        def files(self, subject):
            from .constants import ABI

            return {"mine.pkl": Pickle({"run": Jit("network")}), "about.pkl": Pickle({"abi": ABI, "note": self.note})}
"""


@pytest.fixture
def offering(kiln):
    """As pip leaves a package."""
    kiln.write("site/my_fork/__init__.py", "").write("site/my_fork/kiln/format.py", FORMAT)
    kiln.write("site/my_fork/kiln/constants.py", "ABI = 1").write("site/my_fork/car.py", "")
    kiln.write("site/my_fork-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: my-fork\nVersion: 1\n")
    points = {"mine": "my_fork.kiln.format:Mine", "absent": "my_fork.nothing", "odd": "my_fork.kiln.constants:ABI"}
    lines = "".join(f"{name} = {value}\n" for name, value in points.items())
    kiln.write("site/my_fork-1.dist-info/entry_points.txt", f"[modelkiln.formats]\n{lines}")
    kiln.env = {"PYTHONPATH": f"{kiln.code}:{kiln.folder / 'site'}", "PYTHONDONTWRITEBYTECODE": "1"}
    return kiln


def test_a_package_s_format_is_released_and_just_the_code_that_it_imports_is_in_the_keys(offering):
    kiln = offering.registry({"m": TINY | {"exports": {"mine": {"note": "hello"}}}})
    kiln.run()
    about = kiln.release("m") / "mine/about.pkl"
    assert pickle.loads(about.read_bytes()) == {"abi": 1, "note": "hello"}
    assert "parity" in kiln.manifest("m")["exports"]["mine"]["units"]["network"]["checks"]["passed"]
    assert not kiln.write("site/my_fork/car.py", "SPEED = 1").run().ran
    assert "bundle:m:mine" in kiln.write("site/my_fork/kiln/constants.py", "ABI = 2").run().ran
    assert pickle.loads(about.read_bytes())["abi"] == 2


def test_a_format_that_cannot_be_used_is_named(offering):
    for name, message in (("absent", "does not load"), ("odd", "is no subclass"), ("mien", "mine")):
        assert message in offering.registry({"m": TINY | {"exports": name}}).fail("list").output
    assert '"mine"' in offering.run("schema").output


def test_an_installed_library_is_in_the_key_by_its_version_and_any_other_module_by_its_files(offering):
    kiln = offering.write("site/my_fork/kiln/constants.py", "import json, yaml\nfrom loose import inner\nABI = 1")
    kiln.write("site/loose/__init__.py", "").write("site/loose/inner.py", "def unused():\n    from . import broken")
    kiln.write("site/loose/broken.py", "print 'old'").write("site/loose/unrelated.py", "")
    script = "from pipeline.registry import formats; p = formats.plugin_of('mine'); print(*p.libraries, *p.others)"
    assert kiln.python(script).split() == ["PyYAML", "loose/__init__.py", "loose/broken.py", "loose/inner.py"]
