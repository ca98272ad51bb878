"""Brings a model's ONNX files in, from a disk or a server, and checks them."""
