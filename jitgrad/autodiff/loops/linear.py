"""The part of a loop that carries gradients or tangents, each with its mask beside it if it needs one."""

from collections.abc import Callable, Collection, Mapping

from jitgrad.autodiff.backward import Gradient
from jitgrad.autodiff.loops.replay import Found
from jitgrad.graph import build, masks
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape
from jitgrad.trace import bodies

Given = dict[int, Node]
Step = Callable[[Given, Given], tuple[Found, Found]]  # from the state and the rows, the next state and rows to stack


def value_of(part: Node | None, like: Node) -> Node:
    return Gradient.of(part).plain() if part else build.zeros(like)


def has_mask(part: Node | None) -> bool:
    return bool(part and Gradient.of(part).mask)


def mask_of(part: Node | None, like: Node, shape: Shape | None = None) -> Node:
    """The mask of a gradient that may be absent, or have none."""
    mask = (part and Gradient.of(part).mask) or masks.uniform(part is not None, len(like.shape))
    return build.broadcast(mask, mask.shape if shape is None else shape)


def joined(values: Mapping[int, Node], selected: Mapping[int, Node]) -> Given:
    """Values that are zero outside their masks, as gradients."""
    return {i: Gradient(x, selected.get(i)).with_mask() for i, x in values.items()}


class LinearLoop:
    """Traces a step, again and again until the masks of its state stop growing.

    `first` is the state, `likes` has its shapes, and `rows` has arrays to slice. The `doubtful` entries always have
    masks. The `sums` are never read, so they need one only if something with a mask is added to them.
    """

    def __init__(
        self,
        step: Step,
        first: Found,
        rows: Given,
        likes: Nodes,
        doubtful: Collection[int],
        sums: Collection[int] = (),
        may_vanish: bool = True,
    ) -> None:
        self._likes, self._keys = likes, list(first)
        self._shapes = {i: mask_of(x, likes[i]).shape for i, x in first.items() if has_mask(x) or i in doubtful}
        self.sliced: dict[Node, Node] = {}  # each parameter, and its outer node
        self._rows = {i: Gradient.of(x) for i, x in rows.items()}
        self._empty = [i for i in sums if first[i] is None]
        self._may_vanish = may_vanish
        while True:
            shapes, starts = dict(self._shapes), self._nodes(first)
            self.first, self.sliced = {build.parameter(x): x for x in starts}, {}
            self.trace = bodies.traced(lambda: self._step(step))
            if shapes == self._shapes:
                break

    def _nodes(self, parts: Found) -> list[Node]:
        values = [value_of(parts[i], self._likes[i]) for i in self._keys]
        return values + [mask_of(parts[i], self._likes[i], shape) for i, shape in self._shapes.items()]

    def _row(self, array: Node, length: int) -> Node:
        parameter = build.parameter(array, array.shape[1:])
        self.sliced[parameter] = build.broadcast(array, (length, *array.shape[1:]))
        return parameter

    def _step(self, step: Step) -> list[Node]:
        state, rows = self.state(list(self.first)), {}
        for i in self._empty:
            if i not in self._shapes:
                state[i] = Gradient(state[i], mask_of(None, state[i])).with_mask()
        for i, (value, mask, zeroed) in self._rows.items():
            length = value.shape[0]
            rows[i] = Gradient(self._row(value, length), mask and self._row(mask, length), zeroed).with_mask()
        parts, stacked = step(state, rows)
        for i in self._keys:
            if has_mask(parts[i]) or (parts[i] is None and self._may_vanish):
                self._shapes[i] = build.common_shape(mask_of(parts[i], self._likes[i]).shape, self._shapes.get(i, ()))
        values = {i: Gradient.of(x) for i, x in stacked.items() if x}
        selected = {i: x.mask for i, x in values.items() if x.mask}
        self._stacked, self._selected = list(values), list(selected)
        return [*self._nodes(parts), *(x.plain() for x in values.values()), *selected.values()]

    def state(self, carries: Nodes) -> Given:
        return joined(dict(zip(self._keys, carries)), dict(zip(self._shapes, carries[len(self._keys) :])))

    def outputs(self, carries: Nodes, stacks: Nodes) -> Given:
        """The last state and the stacked rows, from the outputs of the loop."""
        selected = dict(zip(self._selected, stacks[len(self._stacked) :]))
        return self.state(carries) | joined(dict(zip(self._stacked, stacks)), selected)
