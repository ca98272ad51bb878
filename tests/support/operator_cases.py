"""The onnx package's own test of each operator, as a network: the first operand is its input, the rest weights."""

import warnings
from collections import defaultdict

import numpy as np
from onnx import TensorProto, numpy_helper


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def operator_cases(stride):
    """By name: the model, an input, and its right outputs. Each operator gives its first case, and one per `stride`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases  # which works out every case as it is imported

        collected = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in collected:
        if "expanded" not in case.name:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return dict(as_network(case) for cases in by_operator.values() for case in cases[::stride])


def as_network(case):
    graph, (operands, results) = case.model.graph, case.data_sets[0]
    inputs = dict(zip((value.name for value in graph.input), map(_array, operands), strict=False))
    for value in list(graph.input)[1:]:
        if value.type.HasField("tensor_type"):
            graph.initializer.append(numpy_helper.from_array(np.asarray(inputs.pop(value.name)), value.name))
            graph.input.remove(value)
    outputs = dict(zip((value.name for value in graph.output), map(_array, results), strict=True))
    return case.name.removeprefix("test_"), (case.model, inputs, outputs)
