"""Lets work run beside openpilot only while the car is off and no recording is at risk."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import power, state
from .state import DeviceNeeded

_CHECK_S = 0.1
_IMPORT_FOLDER = str(Path(__file__).absolute().parents[__name__.count(".")])


class Guard:
    """It does nothing on a machine without openpilot. Its methods may be called from many threads."""

    def __init__(self, machine: str = state.THIS_MACHINE, import_folder: str = _IMPORT_FOLDER) -> None:
        """Messages call the device `machine`. A new process can import this package from `import_folder`."""
        self._machine, self._import_folder = machine, import_folder
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._is_watching = False
        self._power: subprocess.Popen[bytes] | None = None
        self._written: list[Sequence[str]] = []  # the folders of each piece of work that is running
        self.objection: DeviceNeeded | None = None  # why `stop` was called
        self._said: set[str] = set()

    @contextlib.contextmanager
    def watching(self, folders: Sequence[str], stop: Callable[[], None], say: Callable[[str], None]) -> Iterator[None]:
        """Surrounds work that writes to `folders`, and raises DeviceNeeded if that may not start or go on.

        `stop` must end all work for good. Another thread calls it, also between two pieces of work, since an idle
        process still holds memory that a drive needs.
        """
        if not state.has_openpilot():
            yield
            return
        self._check(folders)
        with self._lock:
            self._start(stop, say)
            self._written.append(folders)
        try:
            yield
        except Exception:
            if self.objection:
                raise self.objection from None
            raise
        finally:
            self._written.remove(folders)

    def close(self) -> None:
        """Returns once the power settings are put back."""
        with self._lock:
            self._closed.set()
            if process := self._power:
                self._power = None
                process.communicate()
                power.put_back()  # in case that process was killed

    def _check(self, folders: Sequence[str]) -> None:
        state.check_parked(self._machine)
        state.check_room(folders, lambda: 0, self._machine)

    def _start(self, stop: Callable[[], None], say: Callable[[str], None]) -> None:
        if self._closed.is_set():
            return
        if not self._is_watching:
            self._is_watching = True
            threading.Thread(target=self._watch, args=(stop,), daemon=True).start()
        if not state.is_comma_device():
            return
        if not self._power or self._power.poll() is not None:
            self._power = self._start_power_process()
        for text in self._shortfalls():
            if text not in self._said:
                self._said.add(text)
                say(text)

    def _start_power_process(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [sys.executable, "-B", "-P", "-m", power.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": self._import_folder},
            start_new_session=True,
        )
        assert process.stdout
        process.stdout.read()
        return process

    def _shortfalls(self) -> Iterator[str]:
        if not ((cores := state.fast_cores()) and state.move_to(cores)):
            yield (
                f"cannot use the fast cores of {self._machine}, so steps are slower and no time limit is checked: "
                "let its user run sudo without a password, or keep its screen on"
            )
        if not power.is_kept_on():
            yield (
                f"{self._machine} may power itself off if it is in a car: modelkiln prevents that only while it "
                f"can set DisablePowerDown and reads at least {power.LOWEST_MILLIVOLTS / 1000:g} V from the battery"
            )

    def _watch(self, stop: Callable[[], None]) -> None:
        while not self._closed.wait(_CHECK_S):
            try:
                self._check([folder for folders in list(self._written) for folder in folders])
            except DeviceNeeded as objection:
                self.objection = objection
                stop()
                return
            except OSError:  # a step has just removed its folder
                continue
