"""Every benchmark: the function that takes a Bench and prints its figures, and what it measures."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    module: str
    function: str
    purpose: str


BENCHMARKS = {
    "vision": Benchmark("step_time", "vision", "one step of the full-size vision stand-in"),
    "policy": Benchmark("step_time", "policy", "one step of the full-size policy stand-in, a transformer"),
    "dmonitoring": Benchmark("step_time", "dmonitoring", "one step of the real dmonitoring_0.8.9.onnx"),
    "warp": Benchmark("step_time", "warp", "one driving warp of two 1928x1208 frames"),
    "timm": Benchmark("cuda_time", "timm", "one step of timm's networks on CUDA, up to a ViT-L, beside PyTorch"),
    "pins": Benchmark("cuda_time", "pins", "one step of full-size vision on CUDA, under each of several tinygrads"),
    "gpu-build": Benchmark("build_time", "on_a_gpu", "a GPU's cold compile beside stock, and its relinks beside cpu's"),
    "bump": Benchmark("bump", "bump", "exporting 16 full-size models again, after tinygrad 0.12.0 gave way to 0.13.0"),
    "cross": Benchmark("bump", "cross", "a cold cross-compile of the full-size vision stand-in for qcom"),
    "build": Benchmark("build_time", "build", "building full-size split models, and restoring one from the cache"),
    "warm": Benchmark("build_time", "warm", "compiling 3 and 12 full-size split models with only the core"),
    "idle": Benchmark("build_time", "idle", "a run with nothing to do"),
    "runtime": Benchmark("runtime_work", "runtime", "what the runtime adds to a step, outside the JITs"),
    "frame": Benchmark("runtime_frame", "frame", "a whole frame of a full-size split model, beside the first release"),
    "exports": Benchmark("export_frames", "exports", "a frame through each export, called as its fork calls it"),
    "faults": Benchmark("faults", "faults", "planted faults that validation lets through"),
    "slowdown": Benchmark("slowdown", "slowdown", "a planted slowdown of 25%, and 50 honest rebuilds"),
    "cluster": Benchmark("sharing", "cluster", "what a cluster adds to a step, and an estimate for 100 models"),
    "ssh": Benchmark("over_ssh", "ssh", "the bytes and time that building over SSH adds to a local build"),
    "size": Benchmark("scale", "size", "time and memory of each stage, up to a 1.8 GB supercombo"),
    "alarms": Benchmark("false_alarms", "synthetic", "false alarms of validation: every family, with 20 seeds"),
    "alarms-full": Benchmark("false_alarms", "full_size", "the same for a full-size split model"),
    "alarms-real": Benchmark("false_alarms", "real", "the same for real driver monitoring, a ResNet-18 and a ViT"),
    "alarms-minilm": Benchmark("false_alarms", "minilm", "the same for MiniLM, which it downloads"),
    "count": Benchmark("scale", "count", "releasing 10 and 100 small models"),
}
