"""That the benchmarks of step time run. Their figures are not judged here."""

import pytest

from tests.support.devices import needs_mesa
from tests.support.ssh_device import needs_sshd, shortening_on_its_device
from tests.support.trees import released


def test_an_unknown_benchmark_is_refused_with_the_nearest_name(kiln):
    assert "vision" in kiln.fail("bench", "visoin").output


def test_a_benchmark_without_its_data_says_so(kiln):
    assert "skipped: set MODELKILN_TEST_DATA" in kiln.run("bench", "dmonitoring", MODELKILN_TEST_DATA="").output


@pytest.mark.slow
def test_ours_are_timed_beside_their_baselines_and_the_warp_has_the_same_bytes(kiln):
    lines = kiln.run("bench", "--quick", "vision", "warp").output.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    names = [row[0] for row in rows]
    assert {"Stock recipe", "modelkiln, tuned", "onnxruntime, one thread", "One gather per plane"} <= set(names)
    assert rows[names.index("One gather per plane") + 1][::3] == ["modelkiln", "0"]


@pytest.mark.slow
def test_builds_are_timed_beside_the_stock_recipe_and_an_idle_run_beside_doit(kiln):
    lines = kiln.run("bench", "--quick", "build", "warm", "idle").output.splitlines()
    rows = [line.split(" | ") for line in lines if " s CPU, " in line]
    assert len(rows) == 10 and all(float(row[3]) > 0 for row in rows)


@pytest.mark.slow
def test_a_frame_is_timed_beside_the_first_release_and_gives_its_plan(kiln):
    output = kiln.run("bench", "--quick", "frame").output
    if "skipped: " in output:
        pytest.skip("needs the project's history")
    differences = [float(line.split("|")[-2]) for line in output.splitlines() if "fused |" in line]
    assert len(differences) == 4 and max(differences) < 0.02


@pytest.mark.slow
@needs_mesa
def test_a_bump_and_a_cross_compile_are_timed_beside_the_stock_recipe(kiln):
    trees = str(released("0.13.0").parent)
    output = kiln.run("bench", "--quick", "bump", "cross", MODELKILN_TEST_TINYGRADS=trees).output
    rows = [line.split(" | ") for line in output.splitlines() if " s CPU, " in line]
    assert len(rows) == 2 and all(float(row[3]) > 0 for row in rows)


@pytest.mark.slow
def test_a_frame_through_an_export_is_timed_with_the_tensors_that_its_fork_passes(kiln):
    (row,) = [line for line in kiln.run("bench", "--quick", "exports").output.splitlines() if "openpilot |" in line]
    assert row.endswith("| 13 |")


@pytest.mark.slow
def test_no_planted_fault_that_matters_survives(kiln):
    kiln.probes_in_full = True
    output = kiln.run("bench", "--quick", "faults").output
    assert "| acceleration off by 0.05 | 1 | 1 | 1 by parity | 0 |" in output
    assert "of 16 faults survived, 0 of them over 5 tolerances" in output


@pytest.mark.slow
def test_a_fault_is_planted_in_a_copy_of_tinygrad(kiln):
    output = kiln.run("bench", "faults", "--only", "early_reuse").output
    assert "| memory is used again one kernel early | 1 | not measured | 1 by parity | 0 |" in output


@pytest.mark.slow
@needs_sshd
def test_each_step_over_ssh_has_its_bytes_and_its_overhead(kiln):
    output = shortening_on_its_device(kiln).run("bench", "--quick", "ssh").output
    assert output.count("| compile:vision | ") == output.count("Against the same build done locally") == 2
