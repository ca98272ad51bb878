"""A source ONNX file, run by onnxruntime in float32: as it stands, or with the rounding errors of a precision."""

import copy
import math
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import states_among
from modelkiln_runtime.run.samples import Array
from stages.onnx_io import onnx_graph
from stages.reference import definitions, noise, opsets, overflow, rewriting
from stages.reference.noise import Jumps, Rounding
from stages.reference.rewriting import HALVES, Declared

_NODE_NAME, _NAMED_NODE = "modelkiln node {}", re.compile(r"modelkiln node (\d+)")
_IN_THE_SOURCE = re.compile(
    r"^.ONNXRuntimeError. : \d+ : \w+ : |\S+\.(cc|h):\d+ [^(]*\([^)]*\)( const)?( .with [^]]*.)? "
)


@dataclass(frozen=True)
class Peak:
    """The largest size that a tensor reached in one run."""

    reference: "Reference"
    value: str
    size: float
    is_half: bool  # the file declares it as float16
    is_in_a_norm: bool  # it is part of a sum of squares, which a build keeps in float32


@dataclass(frozen=True)
class Noise:
    """What is added to a run."""

    rounding: Rounding
    shake: float = 0  # see `Roundings.insert`, for this and the next
    large: frozenset[str] | None = None
    overflowing: frozenset[str] = frozenset()  # with Rounding.EXACT, the values that get float16's range
    peaks: list[Peak] = field(default_factory=list, compare=False)  # Rounding.WATCHED adds those that reach LARGE


@dataclass(frozen=True)
class Traits:
    """What decides which noisy runs a model needs, and how many it can afford."""

    half: bool  # it holds or computes float16 values
    single: bool  # it computes float32 values
    jumps: Jumps
    clamps: bool  # an output is held between limits
    size: int  # the number of its weights and input values
    wide_states: frozenset[str]  # the states that it declares as float32, and their successors


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # `widen` relies on the graph's own order
    options.intra_op_num_threads = 1  # results could depend on this number, so runs go side by side instead
    options.enable_mem_pattern = options.enable_mem_reuse = False  # they double each run's memory, and gain no time
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")  # prepacking would copy the weights
    return options


class Reference:
    """Runs a source model in onnxruntime.

    Creating one refuses a graph that it cannot load, but reads no weights yet. Several threads may call it at once.
    """

    def __init__(self, folder: Path, flat: onnx.ModelProto | None = None) -> None:
        self.folder, source = folder, flat or onnx_graph.read_flat(folder)
        self._dtypes = {value.name: onnx_graph.dtype_of(value) for value in onnx_graph.inputs(source.graph)}
        self._outputs = [value.name for value in source.graph.output]
        self._numbered: list[str] = []  # each node's first result
        self._model, self.declared = self._loadable(source)
        self.avoids_faults = rewriting.avoid_faults(self.graph, self.declared)
        rewriting.widen(self.graph)
        overflow.keep_where_tested(self.graph, self.declared)
        self._noisy: dict[Noise, onnxruntime.InferenceSession] = {}
        self._watched: list[str] = []  # the values whose peaks follow the outputs of a watched run
        self._loading = threading.Lock()

    def _loadable(self, source: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Declared]]:
        """onnxruntime's own kernels come first, since they owe nothing to the definitions that a build may use too."""
        try:
            return self._first_loadable(opsets.equals(source))
        except KilnError as refusal:
            source = onnx_graph.read_flat(self.folder)  # the first one has been moved to another opset
            with suppress(Exception):  # onnx's errors share no base class
                return self._first_loadable(opsets.equals(definitions.written_out(source, opsets.newest_taken(source))))
            raise refusal from None

    def _first_loadable(self, models: Iterator[onnx.ModelProto]) -> tuple[onnx.ModelProto, dict[str, Declared]]:
        onnx_graph.rename_contiguous(model := next(models), "Identity")
        for node in onnx_graph.nodes(model.graph):  # numbered names let us trace onnxruntime's errors to a node
            node.name = _NODE_NAME.format(len(self._numbered))
            self._numbered.append(node.output[0])
        try:
            return model, self._declared_tensors(model)
        except KilnError as refusal:
            with suppress(KilnError, StopIteration):
                return self._first_loadable(models)
            raise refusal from None

    @property
    def graph(self) -> onnx.GraphProto:
        return self._model.graph

    @cached_property
    def _exact(self) -> onnxruntime.InferenceSession:
        return self._widened_session(self._copy())

    def __call__(self, inputs: Mapping[str, Array], added: Noise | None = None, draw: int = 0) -> dict[str, Array]:
        """Runs the model, with rounding errors if `added` is given. Each `draw` gives different errors."""
        with self._loading:
            session = self._with(added) if added else self._exact
        rounds = added and added.rounding not in (Rounding.WATCHED, Rounding.EXACT)
        feed = self._feed(inputs) | (noise.factors(draw) if rounds else {})
        if rounds and added and added.rounding is not Rounding.NONE:
            # Rounding a noisy state once more would often give the exact run's value back, and so a floor of zero.
            states = states_among(self._dtypes, self._outputs)
            feed |= {name: np.asarray(inputs[name], feed[name].dtype) for name in states}
        results = self._run(session, feed)
        if added and added.rounding is Rounding.WATCHED:
            for name, size in zip(self._watched, map(float, results[len(self._outputs) :]), strict=True):
                if size >= noise.LARGE:
                    is_half = self.declared[name].type == TensorProto.FLOAT16
                    added.peaks.append(Peak(self, name, size, is_half, name in self._in_norms))
        return dict(zip(self._outputs, results, strict=False))

    def altered(
        self, change: Callable[[onnx.GraphProto, set[str]], None]
    ) -> Callable[[Mapping[str, Array], Mapping[str, Array], Sequence[str]], list[Array]]:
        """Changes a copy of the graph, given the names of its float32 values, and returns a function that runs it.

        That takes a sample, the inputs that the change added, and the names of the wanted outputs.
        """
        model, narrow = self._copy(), (TensorProto.FLOAT, *HALVES)
        change(model.graph, {name for name, each in self.declared.items() if each.type in narrow})
        session = self._widened_session(model)
        return lambda inputs, added, wanted: self._run(session, {**self._feed(inputs), **added}, wanted)

    def _run(
        self, session: onnxruntime.InferenceSession, feed: Mapping[str, Array], wanted: Sequence[str] | None = None
    ) -> list[Array]:
        try:
            return list(session.run(wanted, feed))
        except Exception as error:  # onnxruntime's errors share no base class
            subject, cause = self._explained(error)
            raise KilnError(
                f"onnxruntime cannot run {subject} (are its `input_shapes` and `input_ranges` right?): {cause}"
            ) from None

    def as_declared(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return {name: np.asarray(inputs[name], dtype) for name, dtype in self._dtypes.items()}

    def _feed(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        feed = self.as_declared(inputs)
        return feed | {name: feed[name].astype(np.float32) for name in feed if self.declared[name].type in HALVES}

    def writer_of(self, value: str) -> str:
        """Describes the node that writes a value, as in "the Log that gives y"."""
        return next((f"the {onnx_graph.describe(node)}" for node in self._file_nodes if value in node.output), value)

    @cached_property
    def _file_nodes(self) -> list[onnx.NodeProto]:
        return list(onnx_graph.nodes(onnx_graph.read_flat(self.folder).graph))

    def origins(self, overflowing: Collection[str]) -> list[str]:
        """Those of the values at which an overflow begins."""
        return list(overflow.origins(self.graph, overflowing, self._roundings.may_overflow))

    @property
    def largest_integer(self) -> int | None:
        """If the graph turns integers into floats, the limit up to which its narrowest floats hold every one."""
        return (1 << 11 if self.traits.half else 1 << 24) if self._roundings.casts_integers else None

    def origin_of_nan(self, inputs: Mapping[str, Array], output: str) -> str:
        """The node at which the values that lead to this output cease to be finite."""
        model = self._copy()
        reads = {name: node.input for node in model.graph.node for name in node.output}
        inner = [name for name in reads if name in self.declared and name not in self._outputs]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        results = zip((*self._outputs, *inner), self._session(model).run(None, self._feed(inputs)), strict=True)
        floats = ((name, each) for name, each in results if isinstance(each, np.ndarray) and each.dtype.kind == "f")
        wrong = {name for name, each in floats if name in reads and not np.isfinite(each).all()}
        while earlier := [name for name in reads.get(output, ()) if name in wrong]:
            output = earlier[0]
        return self.writer_of(output)

    @cached_property
    def traits(self) -> Traits:
        held = (*self.graph.initializer,)
        inputs = (self.declared[name].shape for name in self._dtypes)
        return Traits(
            half=any(each.type in HALVES for each in self.declared.values()),
            single=TensorProto.FLOAT in self._roundings.types,
            clamps=bool(self._roundings.clamps),
            jumps=self._roundings.jumps,
            size=sum(math.prod(side or 1 for side in shape) for shape in (*inputs, *(each.dims for each in held))),
            wide_states=self._roundings.wide_states,
        )

    @cached_property
    def _roundings(self) -> noise.Roundings:
        return noise.Roundings(self.graph, self.declared)

    @cached_property
    def _in_norms(self) -> set[str]:
        return overflow.in_norms(self.graph)

    def _with(self, added: Noise) -> onnxruntime.InferenceSession:
        if added not in self._noisy:
            self._noisy.clear()  # each session has its own working memory
            model = self._copy()
            if added.rounding is Rounding.WATCHED:
                self._watched = overflow.watch(model.graph, self._roundings.may_overflow)
            elif added.rounding is Rounding.EXACT:
                overflow.let_overflow(model.graph, added.overflowing)
            else:
                self._roundings.insert(model.graph, added.rounding, added.shake, added.large, onnx_graph.opset(model))
            self._noisy[added] = self._widened_session(model)
        return self._noisy[added]

    def _copy(self) -> onnx.ModelProto:
        return copy.deepcopy(self._model)

    def _declared_tensors(self, source: onnx.ModelProto) -> dict[str, Declared]:
        """Returns each tensor's type and shape.

        onnxruntime is asked, since it knows more operators than onnx's inference.
        """
        model = copy.deepcopy(source)
        graph = model.graph
        inner = [name for node in graph.node for name in node.output if name and name not in self._outputs]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        declared = {each.name: Declared(each.data_type, tuple(each.dims)) for each in graph.initializer}
        kinds = rewriting.disguise_bfloat16(graph)
        session = self._session(model)
        for value in (*session.get_inputs(), *session.get_outputs()):
            kind = getattr(TensorProto, value.type.removeprefix("tensor(")[:-1].upper(), TensorProto.UNDEFINED)
            declared[value.name] = Declared(
                kinds.get(kind, kind), tuple(each if isinstance(each, int) else None for each in value.shape)
            )
        return declared

    def _widened_session(self, model: onnx.ModelProto) -> onnxruntime.InferenceSession:
        if all(each.type != TensorProto.DOUBLE for each in self.declared.values()):
            rewriting.spell_out_sigmoids(model.graph)
        return self._session(model)

    def _session(self, model: onnx.ModelProto) -> onnxruntime.InferenceSession:
        options = session_options()
        folder = os.fsencode(self.folder)  # the folder's name need not be UTF-8
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        except Exception as error:
            subject, cause = self._explained(error)
            advice = "export the model without that node" if _NAMED_NODE.search(str(error)) else "export it again"
            raise KilnError(
                f"onnxruntime cannot load {subject}, so nothing could validate it ({cause}): {advice}"
            ) from None

    def _explained(self, error: Exception) -> tuple[str, str]:
        """Returns the node that an error is about, and its message without the location in onnxruntime's source."""
        subject, cause = "the ONNX file", _IN_THE_SOURCE.sub("", " ".join(str(error).split()))
        if named := _NAMED_NODE.search(cause):
            result = self._numbered[int(named[1])]
            subject, cause = self.writer_of(result), cause.replace(named[0], result)
        return subject, cause.removesuffix(".")
