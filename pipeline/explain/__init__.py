"""What is stale and why, and what a build would do. Nothing here runs a step."""
