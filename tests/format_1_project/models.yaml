version: 1
target: cpu
cameras: [64x48]

models:
  echo:
    onnx: {vision: staged/echo/vision.onnx, policy: staged/echo/policy.onnx}
    model_size: 16x8
    behavior_version: v15
    exports: [starpilot]
  v26:
    onnx: {supercombo: staged/combo/supercombo.onnx}
    model_size: 16x8
    behavior_version: v15
    exports:
      starpilot: {catalog: v26, compiler_revision: 0123456789abcdef0123456789abcdef01234567}
      iq_egpu: {format: 2}
  iq1:
    onnx: {supercombo: staged/combo/supercombo.onnx}
    model_size: 16x8
    exports: {iq_egpu: {format: 1}}
  iqwarp:
    onnx: {vision: staged/wide/vision.onnx, policy: staged/wide/policy.onnx}
    exports: [iq_warp]
  dm:
    onnx: {dmonitoring: staged/dm.onnx}
    model_size: 12x8
    exports: [dmonitoring]
  conv:
    onnx: {network: staged/conv.onnx}
    exports: [thneed]
    on_demand: true
  crossed:
    onnx: {network: staged/conv.onnx}
    on_demand: true
