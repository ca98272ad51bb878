"""A quick part of the sweep for false alarms."""

import pytest

from tests.support.devices import needs_mesa


def rows(output):
    lines = (line for line in output.splitlines() if line.startswith("|") and "%" in line)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.slow
def test_honest_builds_pass_with_room_to_spare_with_and_without_optimize(kiln):
    found = rows(kiln.run("bench", "--quick", "alarms").output)
    assert {(row[0], row[1]) for row in found} == {
        (family, target) for family in ("supercombo", "network") for target in ("optimized", "stock")
    }
    assert all(row[4] == "0" and int(row[5].rstrip("%")) < 60 for row in found)


@pytest.mark.slow
@needs_mesa
def test_so_does_a_supercombo_with_textures_though_it_copies_one_to_a_plain_buffer(kiln):
    kiln.registry({"m": {"onnx": {"synthetic": "supercombo"}}})
    assert "validate:m:supercombo" in kiln.run("target=qcom", "cross=true", "validate:m:supercombo").ran
