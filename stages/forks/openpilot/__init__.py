"""openpilot itself, in each layout that it has had, and the forks that load the same files."""
