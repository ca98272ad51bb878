"""Runs a target's stages on a device that ssh reaches.

`device`, `exchange`, `connection` and `memory` run on this machine. `bootstrap`, `agent` and `folder` run on the
device, and `wire` and `transfer` at both ends; those, and all that they import, need only the standard library.
"""
