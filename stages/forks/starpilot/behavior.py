"""What StarPilot's `behavior_version` means. Everything else passes it on as text."""

VERSIONS = [f"v{number}" for number in range(8, 17)]
WITH_ACTION = ("v14", "v15", "v16")
# `action` usually holds a sideways acceleration. In these versions it holds the curvature times this number.
ACTION_DIVISORS: dict[str | None, float] = {"v14": 100.0}


def ignored_slices(version: str | None) -> tuple[str, ...]:
    """Names the slices by which this version does not steer, even if the model has them."""
    if version not in VERSIONS or version in WITH_ACTION:
        return ()
    return ("action",) if version == "v9" else ("action", "desired_curvature")
