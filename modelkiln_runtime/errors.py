"""The errors that are shown to people as they are, with no traceback."""


class KilnError(Exception):
    """Says what is wrong, where, and what to do."""


class ReleaseError(KilnError):
    """A release, or a file of one, cannot be trusted or cannot run here."""


class InputError(KilnError, ValueError):
    """A caller passed a frame, matrix or input that the model cannot take."""
