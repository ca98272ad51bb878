"""How long a frame took, and how far that figure can be trusted. A release stores these in measurements.json."""

from dataclasses import dataclass

from ..errors import KilnError

NO_CAMERA = "no camera"  # stands for the camera where a frame is one call of a network
SLOWER = 1.1
_LEAST_MS = 0.05  # two processes differ by so much, even on a quiet machine


@dataclass(frozen=True)
class BusyTimes:
    """A frame's processor time on a busy machine, where hardly any frame runs undisturbed.

    That time leaves out the waits for a core. It is taken with emptied caches, so other work changes it little.
    """

    typical_ms: float
    noise_ms: float
    yardstick_ms: float  # this one shows how quickly the memory answered too


@dataclass(frozen=True)
class Times:
    """The first three figures are what a car would see. The next ones serve to compare two builds."""

    mean_ms: float
    p95_ms: float
    worst_ms: float
    median_ms: float
    fastest_ms: float  # other work on the machine only ever adds time, so this is the steadiest figure
    noise_ms: float  # how much of `fastest_ms` may still be due to such work
    yardstick_ms: float  # the time of a fixed piece of Python between the frames, which shows the processor's speed
    frames: int
    host: str  # the processor's name
    busy: BusyTimes | None = None  # it is there only if the machine was busy, and one thread did all of the work

    def __str__(self) -> str:
        return f"mean {self.mean_ms:.3g} ms, 95th percentile {self.p95_ms:.3g} ms, worst {self.worst_ms:.3g} ms"

    def hold(self, limit_ms: float | None, camera: str) -> None:
        if limit_ms and self.p95_ms > limit_ms:
            source = "" if camera == NO_CAMERA else f" from the {camera} camera"
            raise KilnError(
                f"frame_ms: a frame{source} takes too long for the limit of {limit_ms:g} ms ({self}). "
                "`tune` may speed it up. To release it as it is, raise `limits.frame_ms`"
            )

    def slowdown(self, old: "Times") -> tuple[float, float, str] | None:
        """Gives the old and the new time and what they are, if the new one is slower beyond doubt."""
        if self.busy and old.busy:
            then, now = old.busy, self.busy
            speed = now.yardstick_ms / then.yardstick_ms
            if _is_slower(then.typical_ms, now.typical_ms, then.noise_ms + now.noise_ms, speed):
                return then.typical_ms, now.typical_ms, "of processor time"
        speed = self.yardstick_ms / old.yardstick_ms
        if _is_slower(old.fastest_ms, self.fastest_ms, max(self.noise_ms, old.noise_ms), speed):
            return old.fastest_ms, self.fastest_ms, "at its fastest"
        return None


def _is_slower(old_ms: float, new_ms: float, noise_ms: float, yardsticks: float) -> bool:
    """Whether it is over 10% slower, by more than noise and a slower processor can explain."""
    expected = old_ms * max(1, yardsticks)
    return new_ms > max(expected * SLOWER, expected + max(noise_ms, _LEAST_MS))


def camera_name(camera: tuple[int, int]) -> str:
    return f"{camera[0]}x{camera[1]}"
