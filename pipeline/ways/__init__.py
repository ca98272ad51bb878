"""The ways in which a step is served: restored from a cache, run here, or run on a cluster."""
