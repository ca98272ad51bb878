"""What a piece of work costs, counting every process that it starts."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

_RSS_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mib: float  # of its largest process

    def __add__(self, then: Self) -> "Cost":
        return Cost(self.seconds + then.seconds, self.cpu_seconds + then.cpu_seconds, max(self.peak_mib, then.peak_mib))

    def times(self, count: int) -> "Cost":
        return Cost(self.seconds * count, self.cpu_seconds * count, self.peak_mib)

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s ({self.cpu_seconds:.3g} s CPU, {self.peak_mib:.0f} MiB)"


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*(statistics.median(getattr(cost, name) for cost in costs) for name in Cost.__annotations__))


def _call(work: Callable[..., object], arguments: Sequence[Any], keywords: dict[str, Any]) -> Cost:
    start = time.perf_counter()
    work(*arguments, **keywords)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _RSS_BYTES / 2**20)


def measure(work: Callable[..., object], *arguments: Any, **keywords: Any) -> Cost:
    """In a process of its own, because the peak of a process's children cannot be reset."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_call, work, arguments, keywords).result()
