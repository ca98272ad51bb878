"""What a user stored with format version 1 must open for ever. Never make these files anew: add others."""

import shutil

import pytest

from modelkiln_runtime.format.release import Release
from modelkiln_runtime.run import host
from stages.protocol.tuning_file import read_entries
from tests.support.kiln import ROOT

STORED = ROOT / "tests/format_1"
DRIVE = """
    import sys
    import numpy as np
    from modelkiln_runtime import load, nv12_layout

    model = load(sys.argv[1])
    for number in range(1, 10):
        frame = np.full(nv12_layout(64, 48).size, number, np.uint8)
        outputs = model.step(frame, frame, np.eye(3), np.eye(3), traffic_convention=[1, 0])
    print(outputs["echo_img"].tolist(), outputs["echo_features_buffer"][0, -4:].tolist())
"""


def test_its_registry_and_tuning_file_are_read(kiln):
    shutil.copytree(STORED, kiln.folder, dirs_exist_ok=True)
    assert "compile:echo:warp_64x48" in kiln.run("list", "--all").output
    assert read_entries(STORED / "tuning.txt", "cpu") == {"e0d81511990545c5": "tinygrad", "e04091cebbc3203d": "default"}


def test_its_release_opens_whole(kiln):
    with Release(STORED / "release") as release:
        manifest = release.manifest
        assert [problem for name in manifest.files for problem in release.problems(name)] == []
    assert (manifest.family, manifest.behavior_version, manifest.cameras) == ("split", "v15", ((64, 48),))
    assert set(manifest.units) == {"vision", "policy", "warp_64x48"}
    assert "same" in kiln.run("diff", STORED / "release", STORED / "release").output


@pytest.mark.skipif(host.machine() != "x86_64", reason="it holds x86-64 code")
def test_its_release_runs_under_the_tinygrad_that_made_it(kiln):
    """That is 0.14.0. When the pin moves, run this under that version."""
    assert kiln.python(DRIVE, STORED / "release") == "[[5.0, 9.0]] [0.0, 1.0, 5.0, 9.0]\n"
