"""ONNX operators, grouped by how tinygrad fuses them."""

ACTIVATIONS = frozenset(
    {
        "Elu",
        "Erf",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "LeakyRelu",
        "Mish",
        "Relu",
        "Selu",
        "Sigmoid",
        "Softplus",
        "Tanh",
    }
)

# These join the kernel of what they read, or of what reads them.
ELEMENTWISE = ACTIVATIONS | {
    *("Abs", "Add", "BatchNormalization", "Cast", "Clip", "Div", "Dropout", "Exp", "Identity", "Log", "Max", "Min"),
    *("Mul", "Neg", "Pow", "PRelu", "Reciprocal", "Sqrt", "Sub", "Sum", "Where"),
}

# These compute nothing: they only change how a reader indexes their first input.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
VIEWS = RESHAPES | {"Identity", "Slice", "Split", "Transpose"}

POOLS = frozenset({"AveragePool", "MaxPool"})
PRODUCTS = frozenset({"Gemm", "MatMul"})
