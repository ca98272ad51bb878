"""The checks that a device makes for itself, with only NumPy and tinygrad."""
