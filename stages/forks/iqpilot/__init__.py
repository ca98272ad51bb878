"""IQ.Pilot: its warps, and its models for an external GPU."""
