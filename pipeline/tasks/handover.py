"""The dodo.py of an older project imports `hand_over` from here."""

from modelkiln import hand_over

__all__ = ["hand_over"]
