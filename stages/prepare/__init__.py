"""ONNX-to-ONNX rewrites that make a model fast under tinygrad. None looks at a weight's values to decide anything."""
