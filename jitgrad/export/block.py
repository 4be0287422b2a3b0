"""An ONNX graph under construction. A value is its name, and the names are shared with all the graphs around it."""

import collections
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jitgrad.graph.symbolic import Symbolic


def digest(array: Any) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def type_of(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declared(name: str, shape: Sequence[Any] | None, dtype: np.dtype) -> onnx.ValueInfoProto:
    """A length is a number, a name, or else unknown. With no shape it is a sequence of vectors."""
    if shape is None:
        return helper.make_tensor_sequence_value_info(name, type_of(dtype), [None])
    lengths = [None if type(x) is Symbolic else x if x is None or type(x) is str else int(x) for x in shape]
    return helper.make_tensor_value_info(name, type_of(dtype), lengths)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


class Namespace:
    """The names of one model, and its arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._counts, self._taken = collections.Counter[str](), set[str]()
        self._known: dict[Hashable, str] = {}

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def initializer(self, array: Any, name: str = "constant", key: Hashable = None) -> str:
        """Arrays with one key, which by default is their contents, are stored once."""
        array = np.asarray(array)
        if (key := key or (array.dtype, array.shape, digest(array))) not in self._known:
            self._known[key] = self.new(name)
            self.arrays[self._known[key]] = array
        return self._known[key]


class Block:
    def __init__(self, names: Namespace, outer: "Block | None" = None) -> None:
        self.names = names
        self._nodes: list[onnx.NodeProto] = []
        self._kept: collections.ChainMap[Hashable, Any] = outer._kept.new_child() if outer else collections.ChainMap()

    def once(self, key: Hashable, make: Callable[[], str]) -> str:
        """A value that this block, or one around it, may have made already."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def add(self, kind: str, inputs: Iterable[Any], outputs: Sequence[str], name: str = "", **attributes: Any) -> None:
        """An input that is no name is a constant."""
        names = [x if type(x) is str else self.names.initializer(x) for x in inputs]
        self._nodes.append(helper.make_node(kind, names, outputs, self.names.new(name or f"{kind}_node"), **attributes))

    def several(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [self.names.new(kind.lower()) for _ in range(count)]
        self.add(kind, inputs, outputs, **attributes)
        return outputs

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def cast(self, x: str, source: Any, target: Any) -> str:
        return x if source == target else self("Cast", x, to=type_of(target))

    def graph(
        self, name: str, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> tuple[onnx.GraphProto, set[str]]:
        """The graph of the nodes that the outputs need, and the names that those read."""
        needed, nodes = {x.name for x in outputs}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(_reads(node))
        return helper.make_graph(nodes[::-1], name, inputs, outputs), needed

    def subgraph(
        self, inputs: Sequence[onnx.ValueInfoProto], results: Sequence[str], like: Iterable[tuple[Any, np.dtype]]
    ) -> onnx.GraphProto:
        """`like` has the shape and the dtype of each result."""
        outputs = [declared(self("Identity", x), *output) for x, output in zip(results, like, strict=True)]
        return self.graph(self.names.new("body"), inputs, outputs)[0]
