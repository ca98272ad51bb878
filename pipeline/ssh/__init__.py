"""Runs a target's stages on a device that ssh reaches.

`device`, `exchange`, `connection` and `toolchain_lock` run on this machine. `bootstrap`, `agent` and `folder` run on
the device, and `wire` and `transfer` at both ends. All that runs on the device needs only the standard library.
"""
