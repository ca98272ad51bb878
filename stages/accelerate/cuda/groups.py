"""Divides a tape into groups of calls that one kernel each computes: a layer, and the elementwise calls after it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stages.accelerate.cuda import attention, product, views
from stages.accelerate.cuda.elementwise import Chain, formula
from stages.accelerate.cuda.kernel import Kernel
from stages.accelerate.cuda.layers import Layer, in_chunks, is_along_rows, layer_of, suits_our_kernels
from stages.accelerate.cuda.memory import Memory
from stages.accelerate.cuda.tape import Call, Value
from stages.accelerate.cuda.views import View

_LONGEST_CHAIN = 48
_REARRANGING = views.RESHAPES | {"Transpose"}


@dataclass(frozen=True)
class Group:
    layer: Layer
    calls: Sequence[Call]  # the layer's, then those that follow. Only the last one's result is read elsewhere.
    places: dict[Value, View]  # where each of their results would lie among the kernel's

    @property
    def result(self) -> Value:
        return self.calls[-1].outputs[0]

    def chain(self, memory: Memory) -> Chain:
        """What the kernel does to each of the layer's results. This stores any operand that is not yet in memory."""
        chain, first = Chain(), self.places[self.calls[0].outputs[0]]
        for text, value, shape in self.layer.steps:
            chain.add(text.format(chain.last, chain.read(_operand(memory, value, first, shape), first)))
        names = {self.calls[0].outputs[0]: chain.last}
        for call in self.calls if formula(self.calls[0]) else self.calls[1:]:
            place, terms = self.places[result := call.outputs[0]], []
            for number, value in enumerate(call.values):
                is_per_channel = call.operator == "BatchNormalization" and number > 0
                shape = (*value.shape, *[1] * (len(place.shape) - 2)) if is_per_channel else value.shape
                terms.append(names.get(value) or chain.read(_operand(memory, value, place, shape), place))
            names[result] = chain.add((formula(call) or "{0}").format(*terms))
        return chain


def _operand(memory: Memory, value: Value, results: View, shape: Sequence[int]) -> View | float:
    """The value as a constant, or as a view of this shape. If it has to be stored, it is laid out like `results`."""
    if value.number is not None:
        return value.number
    view = memory.stored(value, results.order if len(value.shape) == len(results.shape) else None).reshaped(shape)
    assert view, "only axes of length 1 are added"
    return view


def grouped(calls: Sequence[Call]) -> tuple[dict[Call, Group], set[Call]]:
    """Gives each group by its last call, and all the calls that the groups compute."""
    groups: dict[Call, Group] = {}
    taken: set[Call] = set()
    attentions: dict[Call, Layer] = {}
    for attending, before in filter(None, map(_attention, reversed(calls))):
        if taken.isdisjoint([*before, attending.call]):  # one attention's last product may be the next one's first
            attentions[attending.call] = attending
            taken.update(before)
    for call in reversed(calls):  # where two layers meet, the later one takes in the sum
        if call not in taken and (layer := attentions.get(call) or layer_of(call)):
            group = _extended(layer, taken)
            groups[group.calls[-1]] = group
            taken.update(group.calls)
    _group_the_elementwise(calls, groups, taken)
    return groups, taken


def _group_the_elementwise(calls: Sequence[Call], groups: dict[Call, Group], taken: set[Call]) -> None:
    """Adds the runs of elementwise calls that lead from one stored value to another, such as a gate on an image."""
    stored: dict[Value, View] = {}  # a forecast of what `Memory` will hold, which only decides what is worth a kernel
    for call in calls:
        result, sources = call.outputs[0], [stored[value] for value in call.values if value in stored]
        source = next((each for each in sources if each.shape == result.shape), None)
        if source and call not in taken and formula(call) and suits_our_kernels(call):
            group = _extended(Layer(call, source.order, lambda kernel, _: kernel.only_finish()), taken)
            if any(each.operator == "Contiguous" for each in group.calls):
                groups[group.calls[-1]] = group
                taken.update(group.calls)
        if call in groups:
            stored[result] = groups[call].places[result]
        elif call.operator == "Contiguous" and not sources:
            stored[result] = View.dense(None, result.type, result.shape)
        elif call.operator in _REARRANGING and sources and (view := next(iter(views.through(call, sources[0])), None)):
            stored[result] = view


def _place_after(call: Call, places: dict[Value, View]) -> View | None:
    """Where the call's result would lie, if the kernel can compute it from the element that it has in hand."""
    inside = [places[value] for value in call.values if value in places]
    if call.operator in _REARRANGING and len(call.values) == 1:
        return views.through(call, inside[0])[0]
    if not formula(call) or (call.operator == "BatchNormalization" and any(map(places.get, call.values[1:]))):
        return None
    shape = call.outputs[0].shape
    is_alike = all(
        each.shape == shape and each.broadcast(shape).strides == inside[0].broadcast(shape).strides for each in inside
    )
    return inside[0] if is_alike else None


def _extended(layer: Layer, taken: set[Call]) -> Group:
    """The layer with the longest run of calls after it whose results, but for the last, nothing else needs."""
    first = layer.call.outputs[0]
    places = {first: View.dense(None, first.type, first.shape, layer.order)}
    calls, waiting, length = [layer.call], set(first.readers), 1
    while waiting and len(calls) < _LONGEST_CHAIN and not calls[-1].outputs[0].is_output:
        call = min(waiting, key=lambda each: each.position)
        if call in taken or not (place := _place_after(call, places)):
            break
        calls.append(call)
        waiting.remove(call)
        length = length if waiting else len(calls)  # a group may end only where no earlier result is still wanted
        result = call.outputs[0]
        places[result] = replace(place, type=result.type)
        waiting.update(result.readers)
    return Group(layer, calls[:length], places)


def _only_reader(value: Value) -> Call | None:
    return value.readers[0] if len(value.readers) == 1 and not value.is_output else None


def _only_stores_or_casts(call: Call) -> bool:
    """Attention skips such a call after its softmax, whose results stay in registers."""
    return call.operator == "Contiguous" or (call.operator == "Cast" and formula(call) is not None)


def _unscaled(value: Value, peeled: list[Call]) -> tuple[Value, list[tuple[str, Value, Sequence[int]]]]:
    """Exporters scale the queries or the keys. The kernel scales the scores instead, which saves storing those.

    The calls that it so takes over are added to `peeled`.
    """
    calls, inner = [], value
    while (call := inner.call) and _only_reader(inner) and call.operator == "Contiguous":
        calls.append(call)
        inner = call.inputs[0]
    if call and _only_reader(inner) and call.operator in ("Div", "Mul") and (text := formula(call)):
        source, scale = call.inputs
        if math.prod(scale.shape) == 1 and (source.shape, source.type) == (value.shape, value.type):
            peeled += [*calls, call]
            return source, [(text, scale, ())]
    return value, []


def _attention(first: Call) -> tuple[Layer, list[Call]] | None:
    """Matches a product, elementwise calls, a softmax and a second product. Gives the layer, and its earlier calls."""
    if first.operator != "MatMul" or not suits_our_kernels(first) or first.outputs[0].type != "half":
        return None
    before: list[Call] = []
    (queries, query_steps), (keys, key_steps) = (_unscaled(each, before) for each in first.inputs)
    shape = first.outputs[0].shape
    scoring = _extended(Layer(first, range(len(shape)), lambda *_: None, query_steps + key_steps), set())
    place, softmax = scoring.places[scoring.result], _only_reader(scoring.result)
    if not softmax or softmax.operator != "Softmax" or not is_along_rows(softmax):
        return None
    before, shares = [*before, *scoring.calls, softmax], softmax.outputs[0]
    while (last := _only_reader(shares)) and _only_stores_or_casts(last):
        before.append(last)
        shares = last.outputs[0]
    if not last or last.operator != "MatMul" or last.inputs[0] is not shares or not suits_our_kernels(last):
        return None
    values, batch, rank = last.inputs[1], shape[:-2], len(shape)
    is_plain = rank > 1 and (place.shape, place.strides) == (shape, View.dense(None, "", shape).strides)
    if not is_plain or values.type != "half" or math.prod(batch) > product.MOST_BATCHES:
        return None
    if any(len(each.shape) != rank or each.shape[:-2] != batch for each in (queries, keys, values)):
        return None
    if any(depth % 8 or depth > attention.DEEPEST for depth in (queries.shape[-1], values.shape[-1])):
        return None

    def write(kernel: Kernel, memory: Memory) -> None:
        straight, turned = range(rank), [*range(rank - 2), rank - 1, rank - 2]
        orders = (queries, straight), (keys, turned), (values, straight)
        operands = [in_chunks(memory, value, value.shape, order) for value, order in orders]
        attention.write(kernel, operands[0], operands[1], operands[2], scoring.chain(memory))

    order = [*range(rank - 3), rank - 2, rank - 3, rank - 1] if batch else [0, 1]
    return Layer(last, order, write), before
