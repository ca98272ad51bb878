"""Gives an outline random weights under which every channel is live.

It runs the samples through the graph node by node. Each weight is set when it is first read, so that what its node
gives has a deviation of 1 in every channel, and a small mean. Then each activation and gate opens on some samples,
and shuts on another.
"""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.run.samples import Array
from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.onnx_io.shape_analysis import varying_values
from stages.reference import cores, rewriting
from stages.reference.branches import COMPARISONS, MOST_COMPARED

_WEIGHTS_FILE = "weights.bin"
_INLINE_BYTES, _ALIGNMENT = 1024, 64
_RESHAPES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# A rectifier that cuts off half of its values amplifies rounding errors by a fifth, and thirty in a row drown the
# outputs. So what it reads has this mean, at which it cuts off one in fifteen.
_RAISED = 1.5
_DIP = 0.5  # that mean is lowered until some sample is this far below 0, or a kernel could leave the channel uncut
_RECTIFIERS = ("Clip", "Elu", "Gelu", "HardSwish", "LeakyRelu", "Mul", "Relu")  # Mul ends a written-out Gelu or SiLU
# One channel in so many peaks at this value in an activation: past Relu6's limit, and where float16's exp overflows.
_PEAK, _PEAK_EVERY = 16, 16
_ACTIVATIONS = {*_RECTIFIERS, "HardSigmoid", "Mish", "Sigmoid", "Softplus", "Tanh"} - {"Mul"}
# One term would be lost in the noise of a wide sum. So each input leads one output, and the terms that lead an output
# weigh this much more than all its others. A fault in one unit then stays in a few values, and is not spread thin.
_LEAD, _FEWEST_LED = 2.0, 16
# A head's narrow layers may end in one value, and a unit's many paths to that could cancel. So one path leads further.
_NARROW, _NARROW_LEAD = 64, 8.0
# Where a channel has so few values, its terms may nearly cancel in all of them, and scaling it up would amplify its
# noise. So its weights are drawn several times, and those that vary most are kept.
_FEW_VALUES, _TRIES = 16, 2
# A gate that swings fully amplifies rounding errors, and an EfficientNet's twenty in a row drown the outputs. So only
# the last few do. What the others read has this deviation, and the mean that a rectifier's input has.
_SWINGING_GATES, _GENTLE = 3, 0.5
_NEGATIVE = 0.25  # the share of gains that are, as some trained ones are
# A residual stream grows, and would drown its later branches. So a branch gets this share of the stream's deviation,
# up to a limit that keeps the stream's squares within float16.
_BRANCH, _LOUDEST = 0.5, 10
_CENTRE = 2.0  # in a grouped convolution, the centre of a window weighs about this much more than all the rest
# What a layer gives to a comparison has a deviation of twice the threshold, within these limits, so that it turns.
_COMPARED = 8, 64
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_JITTER = 0.1  # deviations; a bias is never quite 0, or a kernel could drop it unseen
_FLATTEST = 0.01  # a channel is scaled as if it varied by at least this share of its input's size
_FEWEST_BALANCED = 4  # a sum of fewer terms would lose too much by being balanced
_LARGEST_HELD = 1 << 18  # elements; a larger weight waits on disk


def write_live(outline: onnx.ModelProto, samples: Sequence[Mapping[str, Array]], folder: Path) -> None:
    """Fills the outline, and writes it into a new folder."""
    weights = _Calibration(outline, samples).run()
    folder.mkdir(parents=True)
    with (folder / _WEIGHTS_FILE).open("wb") as file:
        for tensor in (each for each in outline.graph.initializer if each.name in weights):
            data = weights.pop(tensor.name).astype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).tobytes()
            if len(data) <= _INLINE_BYTES:
                tensor.raw_data = data
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", _WEIGHTS_FILE), ("offset", file.tell()), ("length", file.write(data))):
                tensor.external_data.add(key=key, value=str(value))
    (folder / MODEL_NAME).write_bytes(outline.SerializeToString())


class _Calibration:
    def __init__(self, outline: onnx.ModelProto, samples: Sequence[Mapping[str, Array]]) -> None:
        self._model, self._random = copy.deepcopy(outline), np.random.default_rng(0)
        graph, self._spill = self._model.graph, tempfile.TemporaryFile()  # noqa: SIM115  # it goes with this object
        self._weights = {each.name: self._drawn(each) for each in graph.initializer if not each.HasField("raw_data")}
        kept = {
            each.name: _wide(numpy_helper.to_array(each)) for each in graph.initializer if each.HasField("raw_data")
        }
        self._constants = kept | self._weights
        self._unset = {name: name for name in self._weights}  # each weight or view of one, until that weight is set
        self._varying = {
            value.name: [_wide(np.asarray(each[value.name], onnx_graph.dtype_of(value))) for each in samples]
            for value in graph.input
        }
        del graph.initializer[:]
        onnx_graph.rename_contiguous(self._model, "Identity")
        rewriting.widen(graph)
        self._rectified, self._activated = set[str](), set[str]()
        self._streams: dict[str, str] = {}  # for the end of a residual branch, the value that it is added to
        self._gentle = set(_gates(graph)[:-_SWINGING_GATES])
        self._compared = _compared(outline.graph, kept)
        varying = varying_values(graph)
        for node in reversed(graph.node):
            given = [name for name in node.input if name in varying]
            if node.op_type == "Add" and len(given) == 2:
                self._streams.update(zip(given, given[::-1], strict=True))
            elif given and node.op_type in (*_RESHAPES, "Add", "Transpose") and node.output[0] in self._streams:
                self._streams[given[0]] = self._streams[node.output[0]]
            passes_on = node.op_type in (*_RESHAPES, "Add") and node.output[0] in self._rectified
            self._rectified.update(node.input if passes_on or node.op_type in _RECTIFIERS else ())
            passes_on = node.op_type in (*_RESHAPES, "Add") and len(given) == 1 and node.output[0] in self._activated
            is_gate = node.op_type == "Mul" and len(given) == 2
            self._activated.update(node.input if passes_on or is_gate or node.op_type in _ACTIVATIONS else ())

    def run(self) -> dict[str, Array]:
        nodes = self._model.graph.node
        last_read = {name: index for index, node in enumerate(nodes) for name in node.input}
        for index, node in enumerate(nodes):
            if self._varying.keys().isdisjoint(node.input):
                self._fold(node)
            else:
                if self._unset.keys() & node.input:
                    self._set_weights(node)
                self._varying.update(zip(node.output, self._results(node), strict=True))
            for name in node.input:
                if last_read[name] == index:
                    self._varying.pop(name, None)
        return self._weights

    def _drawn(self, tensor: TensorProto) -> Array:
        """This serves where no rule sets a weight. A vector may be a gain or a variance, so it is positive."""
        shape, dtype = tuple(tensor.dims), np.dtype("f8" if tensor.data_type == TensorProto.DOUBLE else "f4")
        values: Array = np.empty(shape, dtype)
        if values.size > _LARGEST_HELD:
            values = np.memmap(self._spill, dtype, "r+", self._spill.seek(0, 2), shape)
        self._random.random(dtype=dtype.type, out=values)
        if values.size == max(shape):
            values += 0.5
        else:
            values -= 0.5
            values *= math.sqrt(12 / max(shape[-2:]))
        return values

    def _fold(self, node: NodeProto) -> None:
        """A view of a weight shares its memory, so that setting the view sets the weight."""
        if not node.input or node.input[0] not in self._unset or node.op_type not in (*_RESHAPES, "Transpose"):
            self._constants.update(zip(node.output, (each[0] for each in self._results(node)), strict=True))
            self._settle(node)
            return
        weight = self._constants[node.input[0]]
        if node.op_type == "Transpose":
            view = weight.transpose(_attribute(node, "perm") or None)
        else:
            result = self._results(node)[0][0]
            view = weight.reshape(result.shape).astype(result.dtype, copy=False)
        self._constants[node.output[0]] = view
        if np.may_share_memory(view, weight):
            self._unset[node.output[0]] = self._unset[node.input[0]]

    def _settle(self, node: NodeProto) -> None:
        """A weight that has been read stays as it is."""
        if read := {self._unset[name] for name in node.input if name in self._unset}:
            self._unset = {name: weight for name, weight in self._unset.items() if weight not in read}

    def _results(self, node: NodeProto) -> list[list[Array]]:
        """Returns each output's value in each sample."""
        names = [*dict.fromkeys(filter(None, node.input))]
        count = max((len(self._varying[name]) for name in names if name in self._varying), default=1)
        feeds = [
            {name: self._varying[name][at] if name in self._varying else self._constants[name] for name in names}
            for at in range(count)
        ]
        if node.op_type == "Identity":
            return [[feed[names[0]] for feed in feeds]]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
        try:
            types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in feeds[0].items()}
            inputs = [helper.make_tensor_value_info(name, code, None) for name, code in types.items()]
            graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
            model = helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            dense = ({name: np.asarray(x, order="C") for name, x in feed.items()} for feed in feeds)
            runs = [cores.begun(partial(session.run, None, feed), sum(map(np.size, feed.values()))) for feed in dense]
            results = [run() for run in runs]
        except Exception as error:  # onnxruntime's errors share no base class
            raise KilnError(f"onnxruntime cannot run its {node.op_type} alone ({first_line(error)})") from None
        return [list(each) for each in zip(*results, strict=True)]

    def _set_weights(self, node: NodeProto) -> None:
        own = {place: self._constants[name] for place, name in enumerate(node.input) if name in self._unset}
        given = _stacked(next(self._varying[name] for name in node.input if name in self._varying))
        if node.op_type in _WEIGHTED:
            self._set_layer(node, own, given)
        elif node.op_type in ("Add", "Sub", "Mul", "Div"):
            ((place, weight),) = own.items()
            mean, deviation = _moments(given, weight.shape)
            if node.op_type in ("Add", "Sub"):
                offset = self._placed(node, given, mean, deviation)[1]
                weight[...] = (-mean if node.op_type == "Add" else mean) + deviation * offset
            elif node.op_type == "Mul" or place == 1:
                gain = self._signs(weight.shape) / deviation if node.op_type == "Mul" else deviation
                weight[...] = gain * (1 + self._jitter(weight.shape))
        elif node.op_type.endswith("Normalization"):
            values = {1: own[1] * self._signs(own[1].shape)} if 1 in own else {}
            values |= {2: self._offset(node, own[2].shape)} if 2 in own else {}
            if node.op_type == "BatchNormalization":
                mean, deviation = _moments(given, shape := _channels(given, 1))
                signs = self._signs(shape)
                gain, offset = self._placed(node, signs * given, signs * mean, deviation)
                values = {1: signs * gain * (1 + self._jitter(shape)), 2: gain * offset, 3: mean, 4: deviation**2}
            for place in values.keys() & own.keys():
                own[place][...] = values[place].reshape(own[place].shape)
        stream = self._varying.get(self._streams.get(node.output[0], ""))
        if stream and node.op_type in ("Conv", "Gemm", "MatMul", "Mul"):
            for weight in own.values():
                weight *= np.clip(_BRANCH * np.nan_to_num(np.std(stream)), 1, _LOUDEST)
        self._settle(node)

    def _set_layer(self, node: NodeProto, own: Mapping[int, Array], given: Array) -> None:
        place, bias, groups = min(own), own.get(2), _attribute(node, "group") or 1
        weight, is_convolution = own[place], "Conv" in node.op_type
        if place == 2 or (weight.ndim != 2 and not is_convolution) or (node.op_type == "ConvTranspose" and groups > 1):
            return
        is_flipped = bool(_attribute(node, "transB" if place else "transA"))
        inputs_first = node.op_type == "ConvTranspose" if is_convolution else is_flipped != bool(place)
        rows, axis = weight.swapaxes(0, 1) if inputs_first else weight, 1 if is_convolution else place - 2
        if given.ndim - 1 < -axis:
            return
        if bias is not None:
            bias[...] = 0
        is_dense = rows[0].size == rows.shape[1] >= _FEWEST_LED and groups == 1
        leads = self._leads(*rows.shape[:2]) if is_dense else None
        fits = given.shape[1:][axis] == rows.shape[1] * groups
        means, spreads = _moments(given, _channels(given, axis))

        def draw() -> tuple[Array, Array, Array]:
            """Fills the rows. Returns what the node then gives, and each channel's mean and deviation."""
            self._fill(rows, groups, leads)
            if fits and groups == 1:  # a channel that peaks must not drown the others
                rows[...] /= np.maximum(1, spreads / np.median(spreads)).reshape(-1, *[1] * (rows.ndim - 2))
            if fits and bias is None and rows[0].size >= _FEWEST_BALANCED:
                _balance(rows, means.reshape(groups, 1, -1, 1))
            result = _stacked(self._results(node)[0])
            return result, *_moments(result, _channels(result, axis), _size(given))

        result, mean, deviation = draw()
        for _ in range(_TRIES - 1 if result.size <= _FEW_VALUES * len(rows) else 0):
            earlier, kept = (result, mean, deviation), np.array(rows)
            worse = (later := draw())[2] < deviation
            rows[worse.ravel()] = kept[worse.ravel()]
            result, mean, deviation = (np.where(worse, *each) for each in zip(earlier, later, strict=True))
        gain, offset = self._placed(node, result, mean, deviation)
        rows *= (gain / deviation).reshape(-1, *[1] * (rows.ndim - 1))
        if bias is not None:
            centred = (gain * (offset - mean / deviation)).ravel()
            bias[...] = centred.reshape(bias.shape) if bias.size == mean.size else self._offset(node, bias.shape)

    def _leads(self, outputs: int, inputs: int) -> tuple[Array, Array]:
        """The rows and the columns of the terms that lead. Every row and every column has some."""
        turns = np.arange(max(outputs, inputs))
        return turns % outputs, self._random.permutation(inputs)[turns % inputs]

    def _fill(self, rows: Array, groups: int, leads: tuple[Array, Array] | None) -> None:
        drawn = self._random.random(rows.shape, np.float32) - 0.5
        rows[...] = (2 * drawn + np.copysign(np.float32(0.5), drawn)) / math.sqrt(rows[0].size)  # no term is near 0
        if leads:
            lead = _NARROW_LEAD if rows.ndim == 2 and max(rows.shape) <= _NARROW else _LEAD
            rows[leads] = np.sign(rows[leads]) * lead * math.sqrt(len(rows) / len(leads[0]))
        elif groups > 1:  # a filter on few channels could cancel the picture, and leave only errors to scale up
            rows[(..., *(side // 2 for side in rows.shape[2:]))] *= _CENTRE * math.sqrt(rows[0, 0].size)

    def _placed(self, node: NodeProto, samples: Array, mean: Array, deviation: Array) -> tuple[Array, Array]:
        """The offset that each channel gets once it has a mean of 0 and a deviation of 1, and the gain after that."""
        gain, offset = np.ones(shape := mean.shape), self._offset(node, mean.shape)
        if node.output[0] in self._compared:
            return gain * self._compared[node.output[0]], self._jitter(shape)
        if node.output[0] in self._gentle and node.op_type != "Sub":
            return gain * _GENTLE, self._jitter(shape) + _RAISED / _GENTLE
        if node.output[0] in self._activated and node.op_type != "Sub":
            values, axes = _by_channel(samples, shape)
            least, most = ((end.reshape(shape) - mean) / deviation for end in (values.min(axes), values.max(axes)))
            offset = np.minimum(offset, np.maximum(-least - _DIP, self._jitter(shape)))
            peaks = np.arange(gain.size).reshape(shape) % _PEAK_EVERY == 1
            gain = np.where(peaks, _PEAK / np.maximum(most + offset, 1), gain)
        return gain, offset

    def _offset(self, node: NodeProto, shape: tuple[int, ...]) -> Array:
        return self._jitter(shape) + _RAISED * (node.output[0] in self._rectified and node.op_type != "Sub")

    def _jitter(self, shape: tuple[int, ...]) -> Array:
        return self._random.uniform(-_JITTER, _JITTER, shape)

    def _signs(self, shape: tuple[int, ...]) -> Array:
        return np.where(self._random.random(shape) < _NEGATIVE, -1, 1)


def _gates(graph: onnx.GraphProto) -> list[str]:
    """The values whose only use is to open a gate on another value. That leaves out the input of a SiLU."""
    reads = Counter(name for node in graph.node for name in node.input)
    factors = {name for node in graph.node if node.op_type == "Mul" for name in node.input}
    sigmoids = (node for node in graph.node if node.op_type.endswith("Sigmoid") and node.output[0] in factors)
    return [node.input[0] for node in sigmoids if reads[node.input[0]] == 1]


def _compared(graph: onnx.GraphProto, constants: Mapping[str, Array]) -> dict[str, float]:
    """The deviation for each value that flows, through no further layer, into a comparison with a threshold."""
    deviations: dict[str, float] = {}
    sides = {each.name: each.type.tensor_type.shape.dim for each in (*graph.value_info, *graph.output)}
    few = {name for name, each in sides.items() if math.prod(side.dim_value for side in each) <= MOST_COMPARED}
    for node in reversed(graph.node):
        is_branch = node.op_type in COMPARISONS and node.output[0] in few
        thresholds = [float(np.abs(constants[x]).max(initial=0)) for x in node.input if is_branch and x in constants]
        wanted = [float(np.clip(2 * each, *_COMPARED)) for each in thresholds if 0 < each <= _COMPARED[1]]
        wanted += [deviations[name] for name in node.output if name in deviations and node.op_type not in _WEIGHTED]
        for name in node.input if wanted else ():
            deviations[name] = max(deviations.get(name, 0), *wanted)
    return deviations


def _balance(rows: Array, means: Array) -> None:
    """Makes each row blind to the mean of its inputs, which centres a layer that has no bias."""
    grouped = rows.reshape(len(means), -1, rows.shape[1], rows[0, 0].size)
    lengths = np.square(means).sum((2, 3), keepdims=True) * grouped.shape[3]
    shares = (grouped * means).sum((2, 3), keepdims=True) / np.where(lengths > 0, lengths, 1)
    rows[...] = (grouped - shares * means).reshape(rows.shape)


def _channels(samples: Array, axis: int) -> tuple[int, ...]:
    """The shape of a tensor that has one value for each place along an axis of a sample."""
    return tuple(side if at == axis % (samples.ndim - 1) else 1 for at, side in enumerate(samples.shape[1:]))


def _by_channel(samples: Array, shape: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
    """The samples as a tensor of this shape is broadcast against them, and the axes that one of its elements spans."""
    full = np.broadcast_shapes(samples.shape[1:], shape)
    sides = (1,) * (len(full) - len(shape)) + shape
    padded = samples.reshape(len(samples), *[1] * (len(full) + 1 - samples.ndim), *samples.shape[1:])
    spread = np.broadcast_to(padded, (len(samples), *full))
    return spread, (0, *(at + 1 for at, side in enumerate(sides) if side == 1))


def _moments(samples: Array, shape: tuple[int, ...], size: float | None = None) -> tuple[Array, Array]:
    """The mean and the deviation of all values that each element of a tensor of this shape is broadcast against."""
    spread, axes = _by_channel(samples, shape)
    least = _FLATTEST * (size or _size(samples))
    return spread.mean(axes, np.float64).reshape(shape), np.maximum(spread.std(axes), least).reshape(shape)


def _stacked(samples: Sequence[Array]) -> Array:
    """With finite numbers in place of any others. Looking for those first is many times quicker."""
    stacked = np.stack(samples)
    return stacked if np.isfinite(stacked).all() else np.nan_to_num(stacked)


def _size(values: Array) -> float:
    return float(np.abs(values).mean()) or 1.0


def _wide(values: Array) -> Array:
    return values.astype(np.float32) if values.dtype.name in ("float16", "bfloat16") else values


def _attribute(node: NodeProto, name: str) -> Any:
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), None)
