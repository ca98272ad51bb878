"""The checks that a build and a device both make, with only NumPy and tinygrad."""
