"""Captures and pickles one TinyJit."""
