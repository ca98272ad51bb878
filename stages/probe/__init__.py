"""Finds out which capabilities work under a toolchain, by building a small network with them."""
