"""Finds where a deep graph can be handed to tinygrad in sections, and still get the same kernels.

For each value that it stores, tinygrad's scheduler walks all that lies behind it, so its time and memory grow with the
square of a graph's depth. A section may end where all that later nodes read would be stored in any case.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from onnx import GraphProto, NodeProto

from stages.onnx_io.shape_analysis import varying_values
from stages.prepare.operators import ELEMENTWISE, PRODUCTS, VIEWS
from stages.protocol.compile import SectionEnd

SHORTEST_SECTION = 32  # products
_PRODUCTS = PRODUCTS | {"Conv"}


def section_ends(
    graph: GraphProto, weights: Collection[str], shaping: Collection[str], textures: bool
) -> Iterator[SectionEnd]:
    """The graph is sorted and has no subgraphs. `shaping` names the values that tinygrad reads as plain numbers."""
    flow, live, spent, products = _Flow(graph, textures), set[str](), list[str](), 0
    begin, end = defaultdict(set), defaultdict(set)
    for name, (first, last) in flow.spans().items():
        begin[first].add(name)
        end[last].add(name)
    given = {"", *weights, *(each.name for each in (*graph.input, *graph.initializer))}
    shared = {"", *shaping, *(tensor.name for tensor in graph.initializer), *filter(flow.is_read_in_place, weights)}
    left = sum(node.op_type in _PRODUCTS for _, node in flow.nodes)
    for position, node in flow.nodes:
        live |= begin[position] - shared  # any section can read those, at no cost
        live -= end[position]
        spent += sorted(end[position] - given)
        products += node.op_type in _PRODUCTS
        if not SHORTEST_SECTION <= products <= left - SHORTEST_SECTION / 2:
            continue
        # A product stores its operands as textures itself, and its result can wait for the next section.
        stored = live - {node.output[0]} if textures and node.op_type in _PRODUCTS else live
        if all(map(flow.is_stored, stored)):
            yield SectionEnd(node.output[0], tuple(sorted(stored)), tuple(spent))
            spent, products, left = [], 0, left - products


class _Flow:
    """Knows the nodes from the first products on. Others, such as an input's cast, count where those read them."""

    def __init__(self, graph: GraphProto, textures: bool) -> None:
        self._graph, self._textures = graph, textures
        self._outputs = {value.name for value in graph.output}
        varying = varying_values(graph)
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._writers: dict[str, NodeProto] = {}
        self.nodes: list[tuple[int, NodeProto]] = []
        for position, node in enumerate(graph.node):
            for name in set(node.input):
                self._readers[name].append(node)
            follows = node.op_type in _PRODUCTS or any(name in self._writers for name in node.input)
            if follows and node.output[0] in varying:
                self._writers.update(dict.fromkeys(node.output, node))
                self.nodes.append((position, node))
        self._with_product = set[str]()  # the values whose kernel would also hold a product
        for _, node in self.nodes:
            fused = (name in self._with_product and len(self._readers[name]) == 1 for name in node.input)
            if node.op_type in _PRODUCTS or (node.op_type in ELEMENTWISE and any(fused)):
                self._with_product.add(node.output[0])

    def spans(self) -> dict[str, tuple[int, int]]:
        """For each value, the positions of the first and the last of those nodes that write or need it."""
        needs: dict[str, list[int]] = defaultdict(list, {name: [len(self._graph.node)] for name in self._outputs})
        for position, node in reversed(list(enumerate(self._graph.node))):
            later = [] if node.output[0] in self._writers else [each for name in node.output for each in needs[name]]
            positions = later or [position]
            for name in (*node.input, *node.output):
                needs[name] += min(positions), max(positions)
        return {name: (min(at), max(at)) for name, at in needs.items()}

    def is_read_in_place(self, weight: str) -> bool:
        """Otherwise each section that needs the weight might make its own copy or texture."""
        return not self._textures and all(node.output[0] in self._writers for node in self._readers[weight])

    def is_stored(self, name: str) -> bool:
        """Whether tinygrad writes the value to memory, as it is, in the whole graph too."""
        if name in self._outputs or name not in self._writers:
            return False
        if (writer := self._writers[name]).op_type in VIEWS:
            return self._is_view_of_a_store(writer)
        if writer.op_type == "Contiguous":
            return True
        readers = {node.op_type for node in self._readers[name]}
        if name not in self._with_product or readers & {"Contiguous", *VIEWS, *(_PRODUCTS if self._textures else ())}:
            return False  # such a reader's own copy may be the only one
        return bool(readers & _PRODUCTS) or (len(self._readers[name]) > 1 and not readers <= ELEMENTWISE)

    def _is_view_of_a_store(self, node: NodeProto | None) -> bool:
        while node and node.op_type in VIEWS:
            node = self._writers.get(node.input[0])
        return node is not None and node.op_type == "Contiguous"
