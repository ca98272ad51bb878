"""Runs a release's units on this machine, frame by frame."""
