"""The doit.cfg of an older project names its commands here."""

from modelkiln.overrides import __getattr__

__all__ = ["__getattr__"]
