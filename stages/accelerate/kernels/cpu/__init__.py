"""Our own kernels for CPUs, which work on register tiles of vectors."""
