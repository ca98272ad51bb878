"""Loads a unit from its file, in a new process, and holds it against an independent reference."""
