"""Our own kernels and options for NVIDIA GPUs."""
