"""The errors that are shown to people as they are, with no traceback, and words for the others."""

import errno

DISK_FULL = "the disk is full: free some space, and run again"


class KilnError(Exception):
    """Says what is wrong, where, and what to do."""


class ReleaseError(KilnError):
    """A release, or a file of one, cannot be trusted or cannot run here."""


class WrongValues(KilnError):
    """A model's outputs differ from its reference's, or are not finite."""


class InputError(KilnError, ValueError):
    """A caller passed a frame, matrix or input that the model cannot take."""


def first_line(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def full_disk(error: BaseException) -> str | None:
    """What to tell the user, if that is the cause."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return DISK_FULL if is_full else None
