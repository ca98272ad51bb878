version: 1
target: cpu
cameras: [64x48]
targets:
  here: {extends: cpu, cross: true, arch: "x86_64,x86-64-v3"}

models:
  combo:
    onnx: {supercombo: staged/combo/supercombo.onnx}
    model_size: 16x8
    behavior_version: v15
    catalog: {name: Combo, series: Tests, released: 2026-01-02, generation: 12, overrides: {lat: .1}}
    exports:
      sunnypilot: {}
      openpilot: {layout: supercombo}
      iq_egpu: {format: 3}
  split:
    onnx: {vision: staged/echo/vision.onnx, policy: staged/echo/policy.onnx}
    model_size: 16x8
    behavior_version: v15
    catalog: {generation: 12}
    exports:
      sunnypilot: {container: sptg}
      openpilot: {layout: warp_history}
  state:
    onnx: staged/state
    model_size: 16x8
    exports:
      openpilot: {layout: generic}
      iq_egpu: {format: 5}
  ring:
    onnx: {vision: staged/echo/vision.onnx, policy: staged/echo/policy.onnx}
    model_size: 16x8
    exports:
      openpilot: {layout: ring}
  v25:
    onnx: staged/real
    model_size: 16x8
    behavior_version: v15
    exports: [starpilot]
  v26:
    onnx: staged/real
    model_size: 16x8
    behavior_version: v15
    catalog: {name: Newer, series: Tests, released: 2026-01-02}
    exports:
      starpilot: {catalog: v26, compiler_revision: 0123456789abcdef0123456789abcdef01234567}
  crossed:
    onnx: {network: staged/conv.onnx}
    on_demand: true
