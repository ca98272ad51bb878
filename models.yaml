version: 1
target: cpu
cameras: [1928x1208, 1344x760]

models:
  # Real interfaces with made-up weights. They build offline, and must never steer anything.
  demo:
    onnx: {synthetic: split, seed: 1}
  demo_supercombo:
    onnx: {synthetic: supercombo, seed: 2}
    fused: true
  demo_multi_policy:
    onnx: {synthetic: multi_policy, seed: 3}
  demo_dmonitoring:
    onnx: {synthetic: dmonitoring, seed: 4}

  # openpilot's own models, © Comma.ai, Inc. They are built when named: doit release:sc2
  sc2:  # "South Carolina"
    on_demand: true
    onnx:
      vision:
        url: https://github.com/commaai/openpilot/raw/e4a4b4b1adf2d19fedab4d195faa382b061fa754/selfdrive/modeld/models/driving_vision.onnx
        mirrors: [https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects/1dc66bc06f250b577653ccbeaa2c6521b3d46749f601d0a1a366419e929ca438]
        sha256: 1dc66bc06f250b577653ccbeaa2c6521b3d46749f601d0a1a366419e929ca438
        size: 46271942
      policy:
        url: https://github.com/commaai/openpilot/raw/e4a4b4b1adf2d19fedab4d195faa382b061fa754/selfdrive/modeld/models/driving_policy.onnx
        mirrors: [https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects/66f406ee179d984a4d8c93e38da479dcd1893127308dd3a7c322a7481a6b51b2]
        sha256: 66f406ee179d984a4d8c93e38da479dcd1893127308dd3a7c322a7481a6b51b2
        size: 13926324
  v0.11.1:
    on_demand: true
    onnx:
      vision:
        url: https://github.com/commaai/openpilot/raw/v0.11.1/selfdrive/modeld/models/driving_vision.onnx
        mirrors: [https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects/ee29ee5bce84d1ce23e9ff381280de9b4e4d96d2934cd751740354884e112c66]
        sha256: ee29ee5bce84d1ce23e9ff381280de9b4e4d96d2934cd751740354884e112c66
        size: 46877473
      policy:
        url: https://github.com/commaai/openpilot/raw/v0.11.1/selfdrive/modeld/models/driving_policy.onnx
        mirrors: [https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects/78477124cbf3ffe30fa951ebada8410b43c4242c6054584d656f1d329b067e15]
        sha256: 78477124cbf3ffe30fa951ebada8410b43c4242c6054584d656f1d329b067e15
        size: 14060847
  v0.11.1_dmonitoring:
    on_demand: true
    onnx:
      dmonitoring:
        url: https://github.com/commaai/openpilot/raw/v0.11.1/selfdrive/modeld/models/dmonitoring_model.onnx
        mirrors: [https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects/3e7b31dfbc0a5234f1baf196513b77fc6af12204b8a8ffe8ee0417e48352f316]
        sha256: 3e7b31dfbc0a5234f1baf196513b77fc6af12204b8a8ffe8ee0417e48352f316
        size: 7494962
