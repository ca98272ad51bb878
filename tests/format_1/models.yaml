version: 1
cameras: [64x48]
models:
  echo:
    onnx: staged/echo
    model_size: 16x8
    behavior_version: v15
    limits: {kernels: 130}
