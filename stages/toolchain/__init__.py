"""How a stage opens the target's tinygrad, its ONNX reader and its devices."""
