"""Models with real interfaces and made-up weights."""
