"""Shows a build as it goes on: as plain lines, live on a terminal, or as JSON lines."""
