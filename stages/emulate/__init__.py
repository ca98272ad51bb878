"""Building for hardware that is not here: stand-in devices, and the host emulators that run their kernels."""
