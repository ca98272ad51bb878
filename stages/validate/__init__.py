"""Loads a unit from its file, in a new process, and checks it against an independent reference."""
