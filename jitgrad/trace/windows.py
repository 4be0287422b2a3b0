"""Views whose position is traced, such as `A[i]` and `x[i : i + 3]`.

Each is a gather of neighbouring positions on one axis. Together with other views it picks evenly spaced elements of
the array below them all. One gather reads just those, and one put writes them, so that `A[i][j]` and its gradient cost
one element and not a row.
"""

import functools
import math
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.padding import STEPWISE
from jitgrad.graph.sizes import Shape, Strides, c_strides

_FIRST = "first position"  # in the memo of a window's index


def window(x: Node, axis: int, first: Node, length: int) -> Node:
    """The positions from `first` on, which must all be in range."""
    places = build.elementwise("add", first, build.iota(length)) if length != 1 else first
    index = build.index_along(places, x.shape, axis)
    index.memo[_FIRST] = first
    return build.gather(x, index, axis)


def stepwise(x: Node) -> Node:
    """The node, or if it is a direct read, the last of the views that it stands for."""
    return x.memo.get(STEPWISE, x)


def first_position(x: Node) -> Node | None:
    """Of a gather that is a window."""
    return x.inputs[1].memo.get(_FIRST)


def _is_window(x: Node) -> bool:
    return x.op == "gather" and _FIRST in x.inputs[1].memo


def _scaled(x: Node, factor: int) -> Node:
    return x if factor == 1 else build.elementwise("multiply", x, build.constant(factor, build.INDEX))


def _sum(terms: list[Node]) -> Node:
    return functools.reduce(functools.partial(build.elementwise, "add"), terms)


class _Location(NamedTuple):
    """Where a view's elements lie in an array, counted in C order."""

    base: Node
    shape: Shape
    strides: Strides
    offset: int = 0
    shifts: tuple[tuple[Node, int], ...] = ()  # each traced position, and its stride

    def after(self, step: Node) -> "_Location | None":
        if _is_window(step):
            shift = step.inputs[1].memo[_FIRST], self.strides[step.attributes["axis"]]
            return self._replace(shape=step.shape, shifts=(*self.shifts, shift))
        found = step.primitive.view and step.primitive.restride(self.strides, self.shape, **step.attributes)
        return self._replace(shape=step.shape, strides=found[1], offset=self.offset + found[0]) if found else None

    def indexed(self) -> tuple[Node, Node, int]:
        """The array, index and axis of a gather. Axes that are taken whole at either end stay out of the index."""
        axes = [axis for axis in zip(self.shape, self.strides) if axis[0] > 1]
        shape = self.base.shape or (1,)
        whole, start, end, unit = list(zip(shape, c_strides(shape))), 0, len(shape), 1
        while end - start > 1 and (shape[end - 1] == 1 or axes[-1:] == [whole[end - 1]]):
            others, size = axes[: -1 if shape[end - 1] > 1 else None], unit * shape[end - 1]
            if self.offset % size or any(stride % size for _, stride in (*others, *self.shifts)):
                break
            axes, end, unit = others, end - 1, size
        while end - start > 1 and (shape[start] == 1 or axes[:1] == [whole[start]]):
            axes, start = axes[shape[start] > 1 :], start + 1
        terms = [_scaled(x, stride // unit) for x, stride in self.shifts]
        terms += [build.constant(self.offset // unit, build.INDEX)] if self.offset else []
        if axes:  # summed apart from what is traced, so that a loop does it once
            steps = [_scaled(build.iota(length), stride // unit) for length, stride in axes]
            grid = _sum([build.reshape(x, (x.size, *[1] * (len(axes) - i - 1))) for i, x in enumerate(steps)])
            terms.append(build.reshape(grid, (grid.size,)))
        merged = (*shape[:start], math.prod(shape[start:end]), *shape[end:])
        return build.reshape(self.base, merged), build.index_along(_sum(terms), merged, start), start


def _located(steps: list[Node]) -> tuple[_Location | None, int]:
    """Where the last of some views lies, if one gather of it beats them, and how many steps that leaves below."""
    if not any(map(_is_window, steps)) or not all(x.size and x.inputs[0].size for x in steps):
        return None, len(steps)
    for start, first in enumerate(steps):
        base = first.inputs[0]
        location: _Location | None = _Location(base, base.shape, c_strides(base.shape))
        for step in steps[start:]:
            location = location and location.after(step)
        if location:
            alone = _is_window(first) and all(x.op == "reshape" for x in steps[start + 1 :])
            copies = base.op == "transpose" or base.op == "broadcast"  # merging the axes of these would copy them
            return (None, len(steps)) if alone or copies or not location.shifts else (location, start)
    return None, len(steps)


def direct(view: Node, oldest: int) -> Node:
    """A view, read in one gather from the array below it and any other views whose numbers reach `oldest`."""
    if STEPWISE in view.memo:
        return view
    steps, x = [], view
    while x.number >= oldest and ((step := stepwise(x)).primitive.view or _is_window(step)):
        steps.append(step)
        x = step.inputs[0]
    location = _located(steps[::-1])[0]
    if location is None:
        return view
    result = build.reshape(build.gather(*location.indexed()), view.shape)
    result.memo[STEPWISE] = view
    return result


def picked(base: Node, steps: list[Node], indices: dict[int, Node], start: int) -> Node | None:
    """Where the elements lie, in an array, that vectors of indices pick on some axes of the last of its views.

    The result has one axis for the indices, at `start`, among the view's others.
    """
    location: _Location | None = _Location(base, base.shape, c_strides(base.shape))
    for step in steps:
        is_strided = _is_window(step) or step.op in ("slice", "reshape", "transpose")
        location = location.after(step) if location and is_strided else None
    if location is None:
        return None
    others = [axis for i, axis in enumerate(zip(location.shape, location.strides)) if i not in indices]
    lines = [_scaled(build.iota(length), stride) for length, stride in others]
    first = [build.constant(location.offset, build.INDEX), *(_scaled(x, stride) for x, stride in location.shifts)]
    lines.insert(start, _sum([*first, *(_scaled(x, location.strides[axis]) for axis, x in indices.items())]))
    return _sum([build.reshape(x, (x.size, *[1] * (len(lines) - i - 1))) for i, x in enumerate(lines)])


def written(steps: list[Node], value: Node) -> tuple[list[Node], Node]:
    """Writes through as many of the last views as one put can. Returns the others, and the value for them."""
    location, start = _located(steps)
    if location is None or any(x.op in ("broadcast", "slide") for x in steps):
        return steps, value
    base, index, axis = location.indexed()
    return steps[:start], build.reshape(
        build.put(base, index, build.reshape(value, index.shape), axis), location.base.shape
    )
