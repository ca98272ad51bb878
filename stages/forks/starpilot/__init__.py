"""StarPilot: its bundle, its catalogs v25 and v26, and what it rejects."""
