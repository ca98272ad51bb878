"""Our own CUDA kernels for a network's layers, which tinygrad launches as custom kernels.

`tape` records the ONNX operators of one call. `fusing` runs them again: `layers` recognises those that have a kernel
here, each kernel takes in the `elementwise` operators that follow it, and tinygrad computes the rest. `product`,
`attention`, `window` and `rows` write the kernels' source, and `program` hands it to tinygrad.
"""
