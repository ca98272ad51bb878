"""How long a frame took, and how far that figure can be trusted. A release stores these in measurements.json."""

from dataclasses import dataclass

from ..errors import KilnError

NO_CAMERA = "no camera"  # stands for the camera where a frame is one call of a network
SLOWER = 1.1
_LEAST_MS = 0.05  # two processes differ by so much, even on a quiet machine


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

    def __str__(self) -> str:
        return f"mean {self.mean_ms:.3g} ms, 95th percentile {self.p95_ms:.3g} ms, worst {self.worst_ms:.3g} ms"

    def hold(self, limit_ms: float | None, camera: str) -> None:
        if limit_ms and self.p95_ms > limit_ms:
            source = "" if camera == NO_CAMERA else f" from the {camera} camera"
            raise KilnError(
                f"frame_ms: a frame{source} takes too long for the limit of {limit_ms:g} ms ({self}). "
                "`tune` may speed it up. To release it as it is, raise `limits.frame_ms`"
            )

    def is_slower_than(self, old: "Times") -> bool:
        """Whether it is over 10% slower, by more than the noise of both and a slower processor can explain."""
        expected = old.fastest_ms * max(1, self.yardstick_ms / old.yardstick_ms)
        return self.fastest_ms > max(expected * SLOWER, expected + max(self.noise_ms, old.noise_ms, _LEAST_MS))


def camera_name(camera: tuple[int, int]) -> str:
    return f"{camera[0]}x{camera[1]}"
