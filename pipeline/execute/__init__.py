"""Brings stale steps up to date: restores each from a cache if possible, and otherwise runs it."""
