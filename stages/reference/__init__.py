"""Computes what the compiled units are checked against. Nothing here shares logic with what it checks."""
