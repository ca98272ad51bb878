"""Who may use tinygrad's device: one thread at a time, and no process that was forked after it was opened.

Units loaded from equal files share their buffers, and tinygrad itself is not thread-safe. Its buffers, queues and
signals are shared mappings, so whatever a forked child ran, a model that it loaded itself too, would change its
parent's results.
"""

import os
import sys
import threading

from .errors import ReleaseError

_STATELESS_DEVICES = ("NPY", "PYTHON", "DISK")


class _DeviceLock:
    def __init__(self) -> None:
        self._lock, self._inherited = threading.RLock(), False
        self.guards_opencl = False  # true once OpenCL has been opened without tinygrad

    def __enter__(self) -> None:
        if self._inherited:
            raise ReleaseError(
                "this process was forked from one that had opened a device, and shares that one's buffers: "
                "fork before loading, or use multiprocessing's `spawn`"
            )
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        devices = getattr(sys.modules.get("tinygrad.device"), "Device", None)
        opened: set[str] = getattr(devices, "_opened_devices", set())
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:  # a thread that is gone here was at work, perhaps opening the device
            self._inherited = True
        if self.guards_opencl or any(not name.startswith(_STATELESS_DEVICES) for name in opened):
            self._inherited = True
            opened.clear()  # or this process would shut the parent's device down as it exits


LOCK = _DeviceLock()
os.register_at_fork(after_in_child=LOCK.after_fork)
