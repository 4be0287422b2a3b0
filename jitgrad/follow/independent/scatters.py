"""Joins a loop's statements that add at computed places into one scatter, for all of its steps."""

import math
from typing import NamedTuple

import numpy as np

from jitgrad.follow.independent.places import Places, moving_axes
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.updates import merged
from jitgrad.graph.sizes import Shape, Span


class Scattered(NamedTuple):
    """What a statement adds at places that may repeat. The picks and the values have the steps as their first axis."""

    shape: Shape  # that it gives the array
    axis: int
    picks: Node
    values: Node
    places: Places

    def flat(self) -> "Scattered":
        shape = self.values.shape[0], math.prod(self.values.shape[1:])
        index, values = (build.reshape(x, shape) for x in (self.places.vector(), self.values))
        return Scattered((math.prod(self.shape),), 0, index, values, self.places)


def scatter_in_order(array: Node, statements: list[Scattered], has_totals: bool) -> Node:
    """In the loop's own order. If one statement went first, what a later one takes away would pile up in between.

    Totals over the steps do go first. So beside them, many float32 terms are summed in float64.
    """
    if any(x[:2] != statements[0][:2] for x in statements):
        statements = [x.flat() for x in statements]
    shape, axis = statements[0][:2]
    index, values = statements[0].picks, statements[0].values
    if statements[1:]:
        moving = {0, axis + 1}.union(*(moving_axes(x.picks) for x in statements))  # so whole rows stay rows
        indices = [
            build.slice_of(x.picks, [Span(0, n if i in moving else 1) for i, n in enumerate(x.picks.shape)])
            for x in statements
        ]
        index, values = (build.concatenate(x, axis + 1) for x in (indices, [x.values for x in statements]))
    index, values = merged(index, axis), merged(values, axis)
    index, shaped = build.broadcast(index, values.shape), build.reshape(array, shape)
    wide = np.promote_types(array.dtype, np.float64)
    if has_totals and array.dtype.kind in "fc" and array.dtype != wide and array.size <= values.size:
        sums = build.scatter(build.constant(0, wide, shape), index, build.cast(values, wide), axis)
        return build.reshape(build.elementwise("add", shaped, build.cast(sums, array.dtype)), array.shape)
    return build.reshape(build.scatter(shaped, index, values, axis), array.shape)
