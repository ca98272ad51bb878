"""Building for hardware that is not here: stand-in devices, and the host twins that run their kernels."""
