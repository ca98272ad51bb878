"""What decides whether a step is stale: its key, and the receipt of its last run."""
