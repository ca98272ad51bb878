"""Decides what to run. Never imports tinygrad, onnx or numpy."""
