"""How many cores and how much memory this machine has for stages."""

import contextlib
import os
from pathlib import Path


def cores() -> int:
    with contextlib.suppress(ValueError):
        return max(1, int(os.environ.get("MODELKILN_CORES", "")))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    if chosen := os.environ.get("MODELKILN_MEMORY_MIB", "").strip():
        with contextlib.suppress(ValueError):
            return int(chosen) << 20
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, IndexError):
        limits.append(int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10)
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
