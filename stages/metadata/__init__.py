"""Reads what a model takes and gives, and refuses in seconds what could not be built."""
