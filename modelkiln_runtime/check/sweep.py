"""Holds ONNX's common operators against NumPy, on values from 0 to thousands and with attributes that are no defaults.

A rare scene may bring a trained network other values than any sample does, or than its twin has.
"""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Context, Tensor

from ..format.interface import TensorSpec
from ..run.samples import Array
from .small_graphs import Attribute, node, onnx_file

# These reach past where exp overflows or underflows, in either type, and past where float16's square does.
_SIZES = (0, 1e-4, 0.03, 0.5, 3, 15, 60, 100, 200, 400, 5000)
_ROW = (np.arange(17) - 7) / 8
_TOLERANCES = {"float32": 0.002, "float16": 0.02}  # of the value's size, plus as much of 1, so that rounding passes
_EPSILON = 1e-3  # Keras's default, and a hundred times ONNX's
_ROWS = np.array([[size * each for size in _SIZES for each in (_ROW, _ROW / 8 - 1, 1 - _ROW / 8)]])
_SMALL_ROWS = 3 * _SIZES.index(15)
_ACROSS, _DOWN = _ROW + 0.3, np.linspace(-1, 2, _ROWS.shape[1])  # weights for each column, and for each row
_ANGLES = -500.0, 500.0  # a GPU's own sine is vague further out
_TIES = _ROW / 2  # one of the rows. A delay such as 0.5 s can lie exactly on a threshold.
_INDICES = np.arange(_ROWS.size).reshape(_ROWS.shape)
_TABLE = 2.0 + _INDICES.ravel() % 29
_INT32 = 6  # ONNX's number for that type
_LAST = np.array([2], np.int64)
# These pads put zeros ahead of each row, so that its largest value is in its last block.
_AHEAD = np.array([0, 0, 15 * len(_ROW), 0, 0, 0], np.int64)


@dataclass(frozen=True)
class _Case:
    right: Callable[..., Any]  # it takes the swept values, and then the others
    others: tuple[Any, ...] = ()  # the operator's further inputs; floats among them take the swept type
    attributes: Mapping[str, Attribute] = field(default_factory=dict)  # those of the first node
    # Where a rewrite may join several operators: each one's name, output and inputs. The others are w0, w1 and so on.
    nodes: tuple[tuple[str, ...], ...] = ()
    indexes: bool = False  # it is given each row of a table in place of the swept values
    offset: float = 0  # added to the swept values in float32; float16 would lose them


def _case(right: Callable[..., Any], *others: Any, **attributes: Attribute) -> _Case:
    return _Case(right, others, attributes)


def _after(first: str, operator: str, right: Callable[..., Any], *others: Any) -> _Case:
    given = (f"w{number}" for number in range(len(others)))
    return _Case(right, others, nodes=((first, "a", "x", *given), (operator, "y", "a")))


def _gate(operator: str, right: Callable[..., Any]) -> _Case:
    """As in a written-out SiLU."""
    return _Case(right, nodes=((operator, "a", "x"), ("Mul", "y", "x", "a")))


def _lookup(*nodes: tuple[str, ...]) -> _Case:
    def right(x: Array, table: Array, _: Array) -> Any:
        return table[x.astype(int)]

    return _Case(right, (_TABLE, [_ROWS.ndim]), {"to": _INT32}, (("Cast", "a", "x"), *nodes), indexes=True)


def _reduction(right: Callable[..., Any]) -> _Case:
    return _case(lambda x, _: right(x, axis=2), _LAST, keepdims=0)


def _log_softmax(x: Array, axis: int) -> Any:
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def _standard(x: Array) -> Any:
    return (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + _EPSILON)


def _batch_norm(x: Array, gain: Array, bias: Array, mean: Array, variance: Array) -> Any:
    return ((x.T - mean[:, None]) / np.sqrt(variance[:, None] + _EPSILON) * gain[:, None] + bias[:, None]).T


_erf = np.vectorize(math.erf)
_CASES = {  # a title's first word is the operator
    "Relu": _case(lambda x: x.clip(0)),
    "LeakyRelu": _case(lambda x: np.maximum(x, 0.2 * x), alpha=0.2),
    "PRelu": _case(lambda x, slope: np.where(x > 0, x, slope * x), _ACROSS),
    "Clip": _case(np.clip, -1.5, 6.0),
    "Elu": _case(lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)), alpha=0.7),
    "Selu": _case(lambda x: 1.3 * np.where(x > 0, x, 0.7 * np.expm1(x)), alpha=0.7, gamma=1.3),
    "Celu": _case(lambda x: np.where(x > 0, x, 0.7 * np.expm1(x / 0.7)), alpha=0.7),
    "Sigmoid": _case(lambda x: 1 / (1 + np.exp(-x))),
    "Sigmoid as a gate": _gate("Sigmoid", lambda x: x / (1 + np.exp(-x))),
    "HardSigmoid": _case(lambda x: (0.15 * x + 0.4).clip(0, 1), alpha=0.15, beta=0.4),
    "HardSigmoid as a gate": _gate("HardSigmoid", lambda x: x * (0.2 * x + 0.5).clip(0, 1)),
    "HardSwish": _case(lambda x: x * (x / 6 + 0.5).clip(0, 1)),
    "Tanh": _case(np.tanh),
    "Softplus": _case(lambda x: np.logaddexp(x, 0)),
    "Softsign": _case(lambda x: x / (1 + abs(x))),
    "Mish": _case(lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "Gelu": _case(lambda x: x / 2 * (1 + _erf(x / math.sqrt(2)))),
    "Gelu by tanh": _case(lambda x: x / 2 * (1 + np.tanh(0.79788 * x + 0.035677 * x**3)), approximate="tanh"),
    "Erf": _case(_erf),
    "Exp": _case(np.exp),
    "Exp of a difference": _after("Sub", "Exp", lambda x, most: np.exp(x - most), _ROWS.max(2, keepdims=True)),
    "Sin": _after("Clip", "Sin", lambda x, *ends: np.sin(x.clip(*ends)), *_ANGLES),
    "Cos": _after("Clip", "Cos", lambda x, *ends: np.cos(x.clip(*ends)), *_ANGLES),
    "Atan": _case(np.arctan),
    "Log": _case(np.log),
    "Sqrt": _case(np.sqrt),
    "Reciprocal": _case(np.reciprocal),
    "Abs": _case(np.abs),
    "Neg": _case(np.negative),
    "Pow": _case(np.power, 3.0),
    "Add": _case(np.add, _ACROSS),
    "Sub": _case(np.subtract, _ACROSS),
    "Mul": _case(np.multiply, _ACROSS),
    "Div": _case(np.divide, _ACROSS),
    "Max": _case(np.maximum, _ACROSS),
    "Min": _case(np.minimum, _ACROSS),
    "Round": _case(np.rint),
    "Floor": _case(np.floor),
    "Ceil": _case(np.ceil),
    "Sign": _case(np.sign),
    "Cast to integers": _case(np.trunc, to=_INT32),
    "Mod": _case(np.fmod, 2.0, fmod=1),
    "Equal": _case(np.equal, _TIES),
    "Greater": _case(np.greater, _TIES),
    "GreaterOrEqual": _case(np.greater_equal, _TIES),
    "Less": _case(np.less, _TIES),
    "LessOrEqual": _case(np.less_equal, _TIES),
    "Where with an infinite side": _Case(
        lambda x, zero: np.where(x > zero, x, np.exp(x)),
        (0.0,),
        nodes=(("Greater", "a", "x", "w0"), ("Exp", "b", "x"), ("Where", "y", "a", "x", "b")),
    ),
    "Where as a limit": _Case(
        lambda x, most, other: np.where(x > most, other, x),
        (2.0, -1.0),
        nodes=(("Greater", "a", "x", "w0"), ("Where", "y", "a", "w1", "x")),
    ),
    "Gather": _lookup(("Gather", "y", "w0", "a")),
    "GatherND": _lookup(("Unsqueeze", "b", "a", "w1"), ("GatherND", "y", "w0", "b")),
    "ArgMax": _case(lambda x: x.argmax(2), axis=2, keepdims=0),
    "ArgMin": _case(lambda x: x.argmin(2), axis=2, keepdims=0),
    "Softmax": _case(lambda x: np.exp(_log_softmax(x, 2))),
    "Softmax of long rows": _after(
        "Pad", "Softmax", lambda x, _: np.exp(_log_softmax(np.pad(x, _AHEAD.reshape(2, -1).T), 2)), _AHEAD
    ),
    "LogSoftmax": _case(lambda x: _log_softmax(x, 1), axis=1),
    "ReduceSum": _reduction(np.sum),
    "ReduceMean": _reduction(np.mean),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceL2": _reduction(np.linalg.norm),
    "GlobalAveragePool": _case(lambda x: x.mean(2, keepdims=True)),
    "GlobalMaxPool": _case(lambda x: x.max(2, keepdims=True)),
    "LayerNormalization": _case(lambda x, gain, bias: _standard(x) * gain + bias, _ACROSS, _ROW, epsilon=_EPSILON),
    "LayerNormalization of steady values": _Case(
        lambda x, gain, bias: _standard(x) * gain + bias, (_ACROSS, _ROW), {"epsilon": _EPSILON}, offset=30
    ),
    "InstanceNormalization": _case(
        lambda x, gain, bias: _standard(x) * gain[:, None] + bias[:, None], _DOWN, 1 - _DOWN, epsilon=_EPSILON
    ),
    "GroupNormalization": _case(
        lambda x, gain, bias: _standard(x.reshape(1, len(_SIZES), -1)).reshape(x.shape) * gain[:, None] + bias[:, None],
        *(_DOWN, 1 - _DOWN),
        num_groups=len(_SIZES),
        epsilon=_EPSILON,
    ),
    "RMSNormalization": _case(
        lambda x, gain: x / np.sqrt((x * x).mean(2, keepdims=True) + _EPSILON) * gain, _ACROSS, epsilon=_EPSILON
    ),
    "BatchNormalization": _case(_batch_norm, _DOWN, 1 - _DOWN, _DOWN / 50, (_DOWN / 10) ** 2, epsilon=_EPSILON),
}
NAMES = {dtype: tuple(f"{case} in {dtype}" for case in _CASES) for dtype in _TOLERANCES}


def problems(names: Sequence[str], device: str, tries_large_values: bool = True) -> dict[str, str]:
    """Gives the problem of each name that tinygrad can run, or an empty text where it has none."""
    try:
        return _together(names, device, tries_large_values)
    except Exception:  # one that does not compile must not leave the others untried, and has spoilt their tensors
        found: dict[str, str] = {}
        for name in names:
            with contextlib.suppress(Exception):
                found |= _together([name], device, tries_large_values)
        if not found:
            raise
        return found


def _together(names: Iterable[str], device: str, tries_large_values: bool) -> dict[str, str]:
    from ..run.onnx_reader import onnx

    rows = {dtype: _ROWS.astype(dtype) for dtype in _TOLERANCES}
    given = {dtype: Tensor(values, device=device).realize() for dtype, values in rows.items()}
    results, rights = {}, {}
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"), Context(NOOPT=1, BEAM=0):
        for name in names:
            title, _, dtype = name.partition(" in ")
            x, case, file = rows[dtype], _CASES[title], Path(folder, f"{name}.onnx")
            if case.offset and tries_large_values and dtype == "float32":
                x = x + np.float32(case.offset)
            x = _INDICES.astype(dtype) if case.indexes else x
            others = [each.astype(dtype) if each.dtype.kind == "f" else each for each in map(np.array, case.others)]
            rights[name] = case.right(*(each.astype(np.float64) for each in (x, *others))).astype(np.float64)
            weights = {f"w{number}": each for number, each in enumerate(others)}
            (operator, output, *inputs), *later = case.nodes or [(title.split()[0], "y", "x", *weights)]
            nodes = [node(operator, output, *inputs, **case.attributes), *(node(*each) for each in later)]
            file.write_bytes(onnx_file(nodes, weights, *(TensorSpec(each.shape, dtype) for each in (x, rights[name]))))
            with contextlib.suppress(Exception):  # no model can have an operator that its tinygrad cannot take
                swept = given[dtype] if x is rows[dtype] else Tensor(x, device=device).realize()
                results[name] = onnx.OnnxRunner(file)({"x": swept})["y"].cast(dtype)
        judged = np.s_[:, : None if tries_large_values else _SMALL_ROWS]
        return {name: _problem(name, found[judged], rights[name][judged]) for name, found in _read(results).items()}


def _read(results: Mapping[str, Tensor]) -> dict[str, Array]:
    """Results of one shape share a kernel, which takes much less time to compile than one for each."""
    found: dict[str, Array] = {}
    for kind in dict.fromkeys((each.shape, each.dtype) for each in results.values()):
        alike = {name: each for name, each in results.items() if (each.shape, each.dtype) == kind}
        found.update(zip(alike, Tensor.stack(*alike.values()).numpy(), strict=True))
    return found


def _problem(name: str, found: Array, right: Array) -> str:
    title, _, dtype = name.partition(" in ")
    is_off = ~np.isclose(found, right, _TOLERANCES[dtype], _TOLERANCES[dtype]) & (abs(right) < np.finfo(dtype).max / 2)
    for at in map(tuple, np.argwhere(is_off)):
        near = (_INDICES if _CASES[title].indexes else _ROWS)[at[:2]][at[2] % len(_ROW) if at[2:] else 0]
        return f"parity: near {near:.4g}, {name} gives {found[at]:.4g}, and not {right[at]:.4g}"
    return ""
