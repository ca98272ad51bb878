"""Writes out the operators that onnxruntime lacks, as ONNX defines them, so that it can still run the model."""

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, inliner

from stages.onnx_io import onnx_graph
from stages.reference.rewriting import NodeRewriter

_WITHOUT_KERNELS = ("FlexAttention", "SwiGLU", "Swish")  # onnxruntime takes their opsets, and still cannot run them
_RECURRENT = ("GRU", "LSTM", "RNN")
_TINY = 1e-8  # below this, Log1p and Expm1 differ from their input by less than float64 would lose in adding 1


def written_out(model: onnx.ModelProto, newest_opset: int) -> onnx.ModelProto:
    """Operators that changed after `newest_opset` give way to their function, where ONNX has one."""
    own = onnx_graph.opset(model)
    lacking = {
        (node.domain, node.op_type)
        for node in onnx_graph.nodes(model.graph)
        if node.op_type in _WITHOUT_KERNELS or onnx_graph.since(node.op_type, own) > newest_opset
    }
    if lacking:
        typed = onnx.shape_inference.infer_shapes(model)  # a function may depend on its inputs' types
        weights = typed.graph.initializer
        typed.graph.value_info.extend(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in weights)
        lacking.add(("", "Swish"))  # SwiGLU's function has one
        model = inliner.inline_selected_functions(typed, sorted(lacking), inline_schema_functions=True)
        del model.graph.value_info[:]
    _write_out_the_rest(model.graph)
    return model


def _write_out_the_rest(graph: GraphProto, prefix: str = "defined") -> None:
    writer = NodeRewriter(graph, prefix)
    for node in writer.nodes:
        for body in (each.g for each in node.attribute if each.HasField("g")):
            _write_out_the_rest(body, writer.name())
        if node.op_type in ("Expm1", "Log1p"):
            _in_float64(writer, node)
        elif node.op_type in _RECURRENT and any(each.name == "layout" and each.i for each in node.attribute):
            _with_time_first(writer, node)
        else:
            writer.keep(node)


def _in_float64(writer: NodeRewriter, node: NodeProto) -> None:
    """The sum of one value is where a noisy run rounds the input, as it does that of any such function."""
    value, one = writer.add("Cast", writer.add("Sum", node.input[0]), to=TensorProto.DOUBLE), writer.constant(1.0)
    if node.op_type == "Log1p":
        plain = writer.add("Log", writer.add("Add", value, one))
    else:
        plain = writer.add("Sub", writer.add("Exp", value), one)
    is_tiny = writer.add("Less", writer.add("Abs", value), writer.constant(_TINY))
    writer.add("CastLike", writer.add("Where", is_tiny, value, plain), node.input[0], output=node.output[0])


def _with_time_first(writer: NodeRewriter, node: NodeProto) -> None:
    onnx_graph.arrange(node.attribute, [each for each in node.attribute if each.name != "layout"])
    for place, name in enumerate(node.input):
        if name and place in (0, 5, 6):  # the sequence, and the first states
            node.input[place] = writer.add("Transpose", name, perm=[1, 0, 2])
    wanted = list(node.output)
    node.output[:] = [writer.name() for _ in wanted]
    writer.keep(node)
    for place, (own, name) in enumerate(zip(node.output, wanted, strict=True)):
        if name:
            writer.add("Transpose", own, perm=[1, 0, 2] if place else [2, 0, 1, 3], output=name)
