"""ONNX-to-ONNX rewrites that make a model right and fast under tinygrad. None decides by a weight's values."""
