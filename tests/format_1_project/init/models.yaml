version: 1
target: cpu
cameras: [1928x1208, 1344x760]

models:
  demo:                                # a real interface with made-up weights
    onnx: {synthetic: split, seed: 1}

  # mine:
  #   onnx: staged/mine                # a folder with driving_vision.onnx and driving_policy.onnx
