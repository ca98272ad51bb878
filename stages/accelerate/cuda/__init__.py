"""Our own CUDA kernels for a network's layers, which tinygrad launches as custom kernels.

`tape` records the ONNX operators of one call. `layers` recognises those that have a kernel here, and `groups` gives
each the `elementwise` operators that follow it. `fusing` runs the tape again, while `memory` tracks where each value
lies and leaves the other operators to tinygrad. `product`, `attention`, `window` and `rows` write the kernels' source,
and `program` hands it to tinygrad.
"""
