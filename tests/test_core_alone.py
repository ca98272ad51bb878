"""The core needs no wing, and only tinygrad's public names."""

import ast
import shlex
import shutil
import sys

import pytest

from stages.protocol.code import PACKAGES, WINGS
from tests.support import public_names, renamed_tree
from tests.support.devices import needs_opencl
from tests.support.exporting import echo_entry
from tests.support.kiln import ROOT, SHORT_PROBE, TINY
from tests.support.layouts import SPTG, openpilot
from tests.support.ssh_device import Device, bare_python
from tests.test_layers import imports_of

# Each kind of target gets some of the exports, so that every format and every layout is built once.
EXPORTS = {
    "python": [
        ("supercombo", openpilot("supercombo") | {"iq_egpu": {"format": 3}, "starpilot": {"container": "arena"}}),
        ("dmonitoring", openpilot("generic") | {"dmonitoring": {}}),
    ],
    "ssh": [
        ("stateful", openpilot("generic") | {"iq_egpu": {"format": 5}, "sunnypilot": {}}),
        ("supercombo", openpilot("bare") | {"iq_egpu": {}, "iq_warp": {}}),
    ],
    "opencl": [("split", openpilot("ring") | {"sunnypilot": {}}), ("split", openpilot("warp_history"))],
}
NEED_A_WING = {"sptg": SPTG, "retargeting": openpilot("generic", retargetable=True)}

# A frame gives the same outputs as an array and as a tensor, and another frame gives others.
DRIVES = """
    import logging, sys
    sys.path.insert(0, sys.argv[1])
    import numpy as np
    from tinygrad import Tensor
    from modelkiln_runtime import load, nv12_layout
    logging.basicConfig(level="INFO", stream=sys.stdout)
    for folder in sys.argv[2:]:
        model, matrix = load(folder), np.diag([0.2, 0.2, 1])
        frames = np.random.default_rng(0).integers(0, 256, (2, nv12_layout(128, 64).size), np.uint8)
        given = {name: np.ones(spec.shape, spec.dtype) for name, spec in model._given.items()}
        def outputs(frame):
            model.reset()
            pictures = (frame, matrix) if model.family == "dmonitoring" else (frame, frame, matrix, matrix)
            return [raw.tolist() for raw in model.raw_step(*pictures, **given).values()]
        assert outputs(frames[0]) == outputs(Tensor(frames[0])) != outputs(frames[1])
"""


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    return renamed_tree.renamed(tmp_path_factory.mktemp("renamed"))


@pytest.fixture(params=["no wings", "renamed tinygrad"])
def core_only(request, kiln, tmp_path):
    """Sets `kiln` up, and gives what its target needs."""
    if request.param == "renamed tinygrad":
        return {"tinygrad": str(request.getfixturevalue("renamed"))}
    kiln.own_code(tmp_path / "code")
    for wing in WINGS:
        shutil.rmtree(kiln.code / wing.replace(".", "/"))
    return {}


def _target(kind, kiln, folder):
    if kind == "opencl":
        return {"extends": "opencl"}
    if kind == "python":
        command = shlex.join(["env", f"PYTHONPATH={SHORT_PROBE}", sys.executable])
        kiln.write("other-python", f'#!/bin/sh\nexec {command} "$@"\n')
        (python := kiln.folder / "other-python").chmod(0o755)
        return {"extends": "cpu", "python": str(python)}
    device = Device(folder, bare_python(folder / "python", "numpy"), has_sshd=False)
    kiln.env |= device.env
    return {"extends": "cpu", "ssh": device.ssh}


def _entry(kiln, family, exports):
    if family == "dmonitoring" or "iq_warp" in exports:  # these take no pictures as small as an echo model's
        return {"onnx": {"synthetic": family}, "cameras": ["128x64"], "exports": exports}
    return echo_entry(kiln, family, exports, cameras=["128x64"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["python", "ssh", pytest.param("opencl", marks=needs_opencl)])
def test_exports_are_released_and_run(kiln, core_only, kind, tmp_path, plain_tinygrad):
    models = {f"m{number}": _entry(kiln, *each) for number, each in enumerate(EXPORTS[kind])}
    target = _target(kind, kiln, tmp_path / "target") | core_only
    kiln.registry(models, target="car", targets={"car": target}).run()
    for name, entry in models.items():
        manifest = kiln.manifest(name, "car")
        assert manifest["exports"].keys() == entry["exports"].keys()
        assert not {*manifest["capabilities"]} & {"relinking", "kernel cache", "sptg", "thneed"}
    assert kiln.run("verify", "--require-device").output.count("selftest") == len(models)
    releases = [kiln.release(name, "car") for name in models]
    env = plain_tinygrad | ({"DEV": "CL"} if kind == "opencl" else {})
    said = kiln.python(DRIVES, core_only.get("tinygrad", "nowhere"), *releases, **env)
    assert "running without reading tensors in place" in said


@pytest.mark.slow
def test_an_export_that_needs_a_wing_is_refused_before_any_compile(kiln, core_only):
    models = {name: _entry(kiln, "stateful", exports) for name, exports in NEED_A_WING.items()}
    result = kiln.registry(models, targets={"cpu": core_only}).fail("export", "--continue")
    assert result.failed == {f"metadata:{name}:capabilities" for name in models}
    assert all(f"needs the capability `{name}`" in result.output for name in models)
    assert not [task for task in result.ran if task.startswith("compile")]


@pytest.mark.slow
@needs_opencl
def test_thneed_is_refused_too(kiln, core_only):
    kiln.registry({"m": TINY | {"exports": ["thneed"]}}, target="opencl", targets={"opencl": core_only})
    result = kiln.fail("export")
    assert result.failed == {"metadata:m:capabilities"} and "needs the capability `thneed`" in result.output


@pytest.mark.slow
def test_a_feature_that_needs_the_fast_folder_says_so(kiln, core_only, plain_tinygrad):
    script = """
        import io, pathlib, sys
        sys.path.insert(0, sys.argv[1])
        from modelkiln_runtime import ReleaseError, verify
        from modelkiln_runtime.format import containers
        nowhere = pathlib.Path("nowhere")
        for use in (lambda: containers.load(io.BytesIO(), "sptg"), lambda: verify.write_tuned_copy(nowhere, nowhere)):
            try:
                use()
            except ReleaseError as error:
                print(error)
    """
    said = kiln.python(script, core_only.get("tinygrad", "nowhere"), **plain_tinygrad)
    if core_only:  # the sptg reader meets private names only after a file's header
        assert "--tune needs private names" in said
    else:
        assert said.count("needs the folder modelkiln_runtime/fast") == 2


# Trees from before April 2026 no longer change, so their private names are safe.
FOR_OLDER_TREES = "modelkiln_runtime/run/older_trees.py"


def core_files():
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    outside = (*(wing.replace(".", "/") for wing in WINGS), FOR_OLDER_TREES)
    return [path for path in files if not path.relative_to(ROOT).as_posix().startswith(outside)]


def private_uses(path, root=ROOT):
    """Finds imports, and attributes that are reached from an imported name or from a tensor's `uop` or `dtype`.

    The source does not tell what other objects are. The builds under the renamed tree cover those.
    """
    found, tree = set(), ast.parse(path.read_bytes())
    for name in imports_of(path, root):
        module, _, last = name.rpartition(".")
        is_member = name not in renamed_tree.modules() and module in public_names.MODULES
        is_public = last in public_names.NAMES if is_member else name in public_names.MODULES
        found |= {name} if name.partition(".")[0] == "tinygrad" and not is_public else set()
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    theirs = {alias.name for node in imports if str(node.module).startswith("tinygrad") for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in renamed_tree.private_names():
            owners = {getattr(each, "id", None) or getattr(each, "attr", None) for each in _chain(node.value)}
            found |= {ast.unparse(node)} if owners & {*theirs, "tinygrad", "uop", "captured", "dtype"} else set()
    return found


def _chain(node):
    yield node
    if isinstance(node, ast.Attribute | ast.Subscript):
        yield from _chain(node.value)


def test_the_core_names_nothing_private():
    assert {str(path.relative_to(ROOT)): uses for path in core_files() if (uses := private_uses(path))} == {}


def test_a_private_name_is_found(tmp_path):
    source = "from tinygrad import Device, Tensor\nfrom tinygrad.engine import realize\n"
    (file := tmp_path / "stage.py").write_text(source + "Device['CPU'].allocator, x.uop.base, x.uop.buffer")
    assert private_uses(file, tmp_path) == {"tinygrad.engine.realize", "Device['CPU'].allocator", "x.uop.base"}
