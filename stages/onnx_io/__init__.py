"""Reads ONNX files, and leaves their large weights on disk."""
