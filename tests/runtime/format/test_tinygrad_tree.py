"""What is read from a tinygrad's source: its age, its ONNX reader, and how it spells its settings."""

import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.tinygrad_tree import Tree
from modelkiln_runtime.format.toolchain import fingerprint, tinygrad_files
from tests.support.trees import released

CPU = "CPU:CLANG:x86_64,x86-64-v3"
EGPU = "USB+AMD:LLVM:gfx1200;QCOM:IR3"
APART = {"DEV": "AMD", "AMD_IFACE": "USB", "AMD_LLVM": "1", "QCOM_IR3": "1"}


def sketch(folder, files):
    """Only the lines by which a tree is told."""
    for name, text in files.items():
        (path := folder / "tinygrad" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return Tree(folder / "tinygrad")


@pytest.mark.parametrize(
    ("version", "given", "told"),
    [
        ("0.11.0", {"DEV": CPU}, {"DEV": "CPU"}),
        ("0.11.0", {"DEV": "CL", "IMAGE": "1"}, {"DEV": "GPU", "IMAGE": "2"}),
        ("0.11.0", {"DEV": "CUDA:PTX"}, {"DEV": "CUDA", "PTX": "1"}),
        ("0.12.0", {"DEV": EGPU}, APART),
        ("0.12.0", {"DEV": "QCOM", "IMAGE": "1"}, {"DEV": "QCOM", "IMAGE": "2"}),
        ("0.12.0", {"DEV": "QCOM", "IMAGE": "0"}, {"DEV": "QCOM", "IMAGE": "0"}),
        ("0.13.0", {"DEV": CPU}, {"DEV": "CPU:CLANGJIT:x86_64,x86-64-v3"}),
        ("0.13.0", {"DEV": EGPU, "IMAGE": "1"}, {"DEV": EGPU, "IMAGE": "1"}),
        ("0.14.0", {"DEV": f"CUDA;{CPU}"}, {"DEV": f"CUDA;{CPU}"}),
    ],
)
def test_a_release_is_told_its_settings_in_its_own_way(version, given, told):
    assert Tree(released(version) / "tinygrad").settings(given) == told


@pytest.mark.parametrize(
    ("parts", "given", "told"),
    [
        ("renderer", EGPU, {"DEV": "AMD:LLVM", "AMD_IFACE": "USB", "QCOM_CC": "IR3"}),
        ("renderer arch", EGPU, {"DEV": "AMD:LLVM:gfx1200", "AMD_IFACE": "USB", "QCOM_CC": "IR3"}),
        ("renderer arch interface", "PCI:1+AMD", {"DEV": "PCI+AMD", "HCQ_VISIBLE_DEVICES": "1"}),
        ("renderer arch interface", CPU, {"DEV": "CPU:CLANG"}),  # it would ignore the architecture
    ],
)
def test_in_april_2026_dev_holds_only_some_parts(tmp_path, parts, given, told):
    fields = "".join(f"  {part}: str\n" for part in parts.split())
    helpers = f"class Target:\n{fields}\nclass Other:\n  indices: str\n  _value = Target()\n"
    tree = sketch(tmp_path, {"helpers.py": helpers, "runtime/support/compiler_cpu.py": "'-march=native'"})
    assert tree.settings({"DEV": given}) == told


def test_a_tree_with_no_known_sign_is_taken_for_a_new_one(tmp_path):
    given = {"DEV": f"{EGPU};{CPU}"}
    assert sketch(tmp_path, {"nn/onnx.py": ""}).settings(given) == given | {"HCQ_RUNTIME_DEV": CPU}


def test_a_renderer_that_would_be_ignored_is_refused():
    with pytest.raises(KilnError, match="too old to have the renderer LLVM for CPU"):
        Tree(released("0.11.0") / "tinygrad").settings({"DEV": "CPU:LLVM"})


def test_a_reader_outside_the_package_is_needed_and_is_in_the_fingerprint(tmp_path):
    tree = sketch(tmp_path, {"codegen/opt/__init__.py": "", "frontend/onnx.py": "from extra.onnx import OnnxRunner"})
    assert f"lacks its ONNX reader, {tmp_path}/extra/onnx.py" in tree.build_problem
    (tmp_path / "extra").mkdir()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/tinygrad").symlink_to(tree.package)  # as in openpilot's own folder
    prints = set()
    for text in ("one", "other"):
        (tmp_path / "extra/onnx.py").write_text(text)
        prints |= {fingerprint(tinygrad_files(str(each))) for each in (tree.package, tmp_path / "linked/tinygrad")}
    assert len(prints) == 2
    assert tree.build_problem is None
