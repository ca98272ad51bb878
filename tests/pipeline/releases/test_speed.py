"""The check for a slower frame, on stored releases whose figures are written here."""

import json
from dataclasses import asdict, replace

import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.times import BusyTimes, Times
from pipeline.releases.diff import compare
from pipeline.releases.reader import ReleaseReader
from pipeline.releases.report.inspection import by_layer
from stages.protocol.inspection import Layer
from stages.protocol.validate import Launch
from tests.support.fabricated import Made, Publisher

KERNELS = [Launch(f"r_{number}", 10**8, 10**6, 2, 2.0) for number in range(10)]


def times(fastest_ms, noise_ms=0.2, yardstick_ms=0.2, host="a phone"):
    return Times(30, 40, 50, 30, fastest_ms, noise_ms, yardstick_ms, 60, host)


def busy(typical_ms, noise_ms=0.5, yardstick_ms=0.2):
    """No frame of these ran undisturbed."""
    return replace(times(90, noise_ms=60), busy=BusyTimes(typical_ms, noise_ms, yardstick_ms))


def grown(**figures):
    return [*KERNELS[:3], replace(KERNELS[3], name="r_other_options", **figures), *KERNELS[4:]]


def measure(folder, frame, launches):
    """Gives the export these figures. The first launch is its warp's."""
    measured = json.loads((path := folder / "measurements.json").read_text())
    units, launches = measured["exports"]["starpilot"], list(map(asdict, launches))
    units["model"] |= {"frames": {"64x48": asdict(frame)} if frame else {}, "launches": launches[1:]}
    units["warp_64x48"]["launches"] = launches[:1]
    path.write_text(json.dumps(measured))
    return ReleaseReader.read(folder)


@pytest.fixture
def bump(tmp_path):
    def compared(old_frame, new_frame, launches=KERNELS, old_launches=KERNELS, **changes):
        old = Made("m", "v26").write(tmp_path / "old").folder
        new = Made("m", "v26", **{"tinygrad": 1} | changes).write(tmp_path / "new").folder
        return compare(measure(old, old_frame, old_launches), measure(new, new_frame, launches))

    return compared


def test_a_slower_frame_names_the_kernel_that_grew_though_its_name_changed(bump):
    (problem,) = bump(times(20), times(25), grown(ms=7.0)).slower
    assert problem.startswith("starpilot at 64x48 is slower: 20 ms \u2192 25 ms at its fastest, or 25% more")
    assert "(most in r_other_options from 2 ms to 7 ms)" in problem
    assert "no single kernel" in bump(times(20), times(25)).slower[0]


@pytest.mark.parametrize(
    "new, changes, is_doubtful",
    [
        (times(21.7), {}, False),
        (times(21.9), {}, True),  # the old one may have been faster, by its noise
        (times(15), {}, False),
        (times(25, noise_ms=6), {}, True),
        (times(25, yardstick_ms=0.24), {}, True),
        (times(25, host="a laptop"), {}, False),
        (times(25), {"weights": 1}, False),
        (times(25), {"egpu": True}, False),
        (times(25), {"tinygrad": 0}, False),  # the very same files
    ],
)
def test_a_time_that_proves_nothing_raises_no_alarm(bump, new, changes, is_doubtful):
    comparison = bump(times(20), new, **changes)
    assert (comparison.slower, bool(comparison.doubts)) == ([], is_doubtful)


@pytest.mark.parametrize(
    "launches, said",
    [
        ([*KERNELS, Launch("E_1", 1, 1, 0), Launch("E_2", 1, 1, 0)], "its kernels went from 10 to 12"),
        (grown(operations=3 * 10**8), "its arithmetic went from 1 GFLOP to 1.2 GFLOP (most in r_other_options"),
        (grown(bytes_moved=3 * 10**6), "its bytes moved went from 9.5 MiB to 11.4 MiB (most in r_other_options"),
        (grown(gated_reads=5), "its gated texture reads went from 20 to 23 (most in r_other_options from 2 to 5)"),
    ],
)
def test_counts_decide_unless_times_can(bump, launches, said):
    assert said in bump(None, None, launches).slower[0]
    assert said in bump(times(20), times(25, noise_ms=6), launches).slower[0]
    assert bump(times(20), times(20), launches).slower == []


@pytest.mark.parametrize("old_arch, is_judged", [("QCOM", True), ("a630,other=1", True), ("a740", False)])
def test_a_bump_from_a_tinygrad_that_names_no_architecture_is_judged(tmp_path, old_arch, is_judged):
    def release(tinygrad, arch, frame):
        made = measure(Made("m", "v26", tinygrad=tinygrad).write(tmp_path / arch).folder, frame, KERNELS)
        toolchain = replace(made.manifest.toolchain, device="QCOM", arch=arch)
        return replace(made, manifest=replace(made.manifest, toolchain=toolchain))

    assert bool(compare(release(0, old_arch, times(20)), release(1, "a630", times(25))).slower) == is_judged


def test_two_busy_machines_are_compared_by_processor_time(bump):
    (problem,) = bump(busy(20), busy(25), grown(ms=7.0)).slower
    assert "20 ms \u2192 25 ms of processor time, or 25% more (most in r_other_options" in problem
    for new, is_doubtful in ((busy(21.9), False), (busy(25, noise_ms=5), True), (busy(25, yardstick_ms=0.24), True)):
        comparison = bump(busy(20), new)
        assert (comparison.slower, bool(comparison.doubts)) == ([], is_doubtful)


def test_a_busier_machine_explains_some_more_processor_time(bump):
    assert bump(busy(20), replace(busy(25), mean_ms=300)).slower == []


def test_an_old_time_from_a_busy_machine_hides_no_slower_frame(bump):
    assert "its arithmetic went" in bump(busy(20), times(60), grown(operations=2 * 10**9)).slower[0]
    assert bump(busy(20), times(60)).doubts and not bump(busy(20), times(20)).doubts


def test_a_kernel_without_estimates_is_not_taken_for_one_without_work(bump):
    assert bump(times(20), None, KERNELS, grown(operations=None, bytes_moved=None)).slower == []


def test_a_release_from_before_frames_were_timed_still_shows_a_far_slower_one(bump):
    def kernel(ms):
        return [Launch("E_1", ms=0), Launch("r_1", ms=ms)]

    assert "now its kernels alone take 900 ms" in bump(None, times(901), kernel(900), []).slower[0]
    assert bump(None, times(901), kernel(0.001), []).slower == []


def test_publish_refuses_a_slower_bump_unless_it_is_allowed(tmp_path):
    publisher = Publisher(tmp_path / "site", tmp_path / "scratch", "starpilot")
    old, new = Made("m", "v26"), Made("m", "v26", tinygrad=1)
    measure(publisher.release(old).folder, times(20), KERNELS)
    measure(publisher.release(new).folder, times(25), grown(ms=7.0))
    publisher.publish(old)
    with pytest.raises(KilnError, match=r"is slower: .*r_other_options.*--allow slower"):
        publisher.publish(new, allow=["moved"])
    assert "is slower" in publisher.publish(new, allow=["slower"])


def test_a_kernel_goes_to_the_layer_of_its_largest_weight_or_after_the_last_one():
    layers = {"1": Layer("Conv stem", 900), "2": Layer("Mul scale", 8)}
    found = by_layer(
        [replace(each, ms=ms) for each, ms in zip(KERNELS[:4], (1, 8, 4, 2), strict=True)],
        [[7], [2, 1], [7], []],
        layers,
    )
    named = [(each.name, each.ms) for each in found]
    assert named == [("Conv stem", 8), ("after Conv stem", 6), ("before the first layer", 1)]
