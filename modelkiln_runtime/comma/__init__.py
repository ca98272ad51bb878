"""Shares a comma device with openpilot. It needs only the standard library, and has run only on imitations.

`state` reads what the device is doing, `power` changes its power settings, and `guard` uses both around our work.
"""
