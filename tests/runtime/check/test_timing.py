"""What a timed frame does, and what is made of the times. The clock here is a made-up one."""

import itertools
from types import SimpleNamespace

import pytest

from modelkiln_runtime.check import timing
from modelkiln_runtime.errors import KilnError
from pipeline.plan.units import frame_limit
from pipeline.registry.load import load
from pipeline.target.target import Target


@pytest.fixture
def measured(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now))
    monkeypatch.setattr(timing, "_waited_ms", lambda threads: 0)

    def measure(*times_ms):
        times = itertools.cycle(times_ms)
        return timing.measure(lambda: setattr(clock, "now", clock.now + next(times) / 1e3), 2, 40)

    return measure


def test_the_limit_forgives_one_late_frame_in_twenty_and_not_two(measured):
    times = measured(*[10] * 19, 90)
    assert (times.frames, times.mean_ms, times.p95_ms, times.worst_ms) == pytest.approx((60, 14, 10, 90))
    times.hold(50, "1344x760")
    with pytest.raises(KilnError, match=r"frame_ms: a frame from the 1344x760 camera .* 95th percentile 90 ms"):
        measured(*[10] * 18, 90, 90).hold(50, "1344x760")


def test_a_busy_machine_is_timed_for_longer_and_its_noise_is_recorded(measured):
    times = measured(2, *range(3, 30))
    assert times.frames == 400 and times.fastest_ms == pytest.approx(2) and times.noise_ms > 0.4


@pytest.mark.parametrize("wait_ms, threads, expected_ms", [(30, 1, 10), (0, 1, None), (30, 2, None)])
def test_a_busy_machine_gives_the_processor_time_of_a_lone_thread(monkeypatch, wait_ms, threads, expected_ms):
    spent = SimpleNamespace(running=0.0, waiting=0.0)
    clocks = dict.fromkeys(("perf_counter", "monotonic"), lambda: spent.running + spent.waiting)
    clocks |= {"thread_time": lambda: spent.running, "process_time": lambda: threads * spent.running}
    monkeypatch.setattr(timing, "time", SimpleNamespace(**clocks))
    monkeypatch.setattr(timing, "_waited_ms", lambda threads: spent.waiting * 1e3)

    def frame():
        spent.running, spent.waiting = spent.running + 0.01, spent.waiting + wait_ms / 1e3

    busy = timing.measure(frame, 0.3, 5, is_on_cpu=True).busy
    assert (busy and busy.typical_ms) == pytest.approx(expected_ms)


def test_frames_that_all_waited_for_a_core_are_noisy_though_they_agree():
    assert timing.noise_ms([(30, 0)] * 60) == 0
    assert timing.noise_ms([(60, 30)] * 60) == 30


@pytest.mark.parametrize(
    "target, family, limits, limit_ms",
    [
        ("qcom", "split", None, 50),
        ("amd-egpu", "supercombo", None, 50),
        ("qcom", "dmonitoring", None, 50),
        ("qcom", "split", {"frame_ms": 80}, 80),
        ("qcom", "network", None, None),
        ("cuda", "split", None, None),
    ],
)
def test_what_runs_in_a_car_has_a_limit_by_default(kiln, target, family, limits, limit_ms):
    registry = load(kiln.registry({"m": {"onnx": {"synthetic": family}, "limits": limits}}).folder)
    assert frame_limit(registry.models["m"], Target.of(registry, target)) == limit_ms
