"""Loads and runs a modelkiln release. Needs only numpy and tinygrad."""
