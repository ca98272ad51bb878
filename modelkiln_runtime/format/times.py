"""How long a frame took, and how far that figure can be trusted. A release stores these in measurements.json."""

from dataclasses import dataclass

from ..errors import KilnError

NO_CAMERA = "no camera"  # stands for the camera where a frame is one call of a network
SLOWER = 1.1
_CROWDING = 0.1  # even processor time grows with the wait for a core, by about this power of it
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
        """Gives the old and the new time and what they are, if it is over 10% slower.

        Neither the noise of both nor a slower processor may explain that.
        """
        if (now := self.busy) and (then := old.busy):
            waits = (self.mean_ms / now.typical_ms) / (old.mean_ms / then.typical_ms)
            expected = then.typical_ms * max(1, now.yardstick_ms / then.yardstick_ms) * max(1, waits) ** _CROWDING
            if now.typical_ms > expected * SLOWER + max(then.noise_ms + now.noise_ms, _LEAST_MS):
                return then.typical_ms, now.typical_ms, "of processor time"
        expected = old.fastest_ms * max(1, self.yardstick_ms / old.yardstick_ms)
        if self.fastest_ms > max(expected * SLOWER, expected + max(self.noise_ms, old.noise_ms, _LEAST_MS)):
            return old.fastest_ms, self.fastest_ms, "at its fastest"
        return None


def camera_name(camera: tuple[int, int]) -> str:
    return f"{camera[0]}x{camera[1]}"
