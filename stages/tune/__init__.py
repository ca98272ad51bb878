"""Searches the options of kernels on the device, and keeps the winners in a file."""
