"""The commands. Each is a function with `@command` that returns the exit status, and has a row in table.py."""
