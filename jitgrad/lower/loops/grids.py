"""Widens the arrays of a loop that hold the interior of a stencil's grid, such as `speeds[1:-1, 1:-1] ** 2`.

With the grid's own shape they are walked with its strides, and their gradients are summed in its kernels. A mask of
the interior needs no array at all.
"""

import numpy as np

from jitgrad.graph import build, masks
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape, Span, Window, slices
from jitgrad.graph.symbolic import has_symbols
from jitgrad.lower.loops.scans import Scan, placeholder
from jitgrad.lower.rewrite import count_uses
from jitgrad.lower.stencils.frames import shifts

_FEWEST_STEPS = 4  # that repay the copies

Place = tuple[Shape, Window]


def _places(nodes: list[Node]) -> dict[Node, Place]:
    """Where in a grid each leaf lies: at the middle one of the shifted slices that it meets element for element."""
    met: dict[Node, dict[Place, None]] = {}
    for x in nodes:
        if x.op == "slice" and shifts(x):
            met[x] = {(x.inputs[0].shape, x.attributes["window"]): None}
        elif x.primitive.elementwise and (found := [met[y] for y in x.inputs if y in met]):
            met[x] = {place: None for each in found for place in each}
    places: dict[Node, Place] = {}
    for x in reversed(nodes):
        if x in met and x.primitive.elementwise and x not in places:
            ranked = sorted(met[x], key=lambda place: [span.start for span in place[1]])
            places[x] = ranked[len(ranked) // 2]
        if x in places and x.primitive.elementwise:
            places |= {y: places[x] for y in x.inputs if y not in places}
    return places


def _padded(x: Node, place: Place) -> Node:
    zeros = build.constant(0, x.dtype, place[0])
    return zeros if build.is_constant(x, 0) else build.place(zeros, x, place[1])


def _interior_mask(outer: Node) -> Node | None:
    """A static mask that is true just in an interior, in the form that becomes a test of the position."""
    parts = outer.inputs if masks.is_sparse(outer) else [outer]
    if outer.dtype != build.BOOL or not all(map(masks.is_static, parts)) or has_symbols(outer.shape):
        return None
    if not (found := np.argwhere(selected := evaluate(outer))).size:
        return None
    window = tuple([Span(int(low), int(high + 1 - low)) for low, high in zip(found.min(0), found.max(0))])
    inner = build.constant(True, build.BOOL, tuple([span.length for span in window]))
    mask = build.place(build.constant(False, build.BOOL, outer.shape), inner, window)
    return mask if shifts(mask) and selected[slices(window)].all() else None


def fit_to_grids(scan: Scan) -> None:
    """For fixed values, and for carries that are only added to."""
    if scan.length < _FEWEST_STEPS or not any(x.op != "slice" and shifts(x) for x in scan.nodes):
        return
    scan.replace({x: mask for x, outer in scan.fixed.items() if (mask := _interior_mask(outer))})
    uses = count_uses(scan.roots, scan.nodes)
    totals = {x: y for x, y in scan.following.items() if y.op == "add" and x in y.inputs and uses[x] == uses[y] == 1}
    grids = {x.shape for x in scan.following if x not in totals}
    places = {x: place for x, place in _places(scan.nodes).items() if place[0] in grids and x.shape not in grids}
    for carry in filter(places.__contains__, totals):
        (shape, window), (term,) = places[carry], set(totals[carry].inputs) - {carry}
        wide, final = placeholder(shape, carry), placeholder(shape, carry)
        scan.first[wide], scan.finals[final] = _padded(scan.first[carry], places[carry]), wide
        scan.following[wide] = build.place(wide, term, window, add=True)
        scan.resolve({key: build.slice_of(final, window) for key, x in scan.finals.items() if x is carry})
    fixed = {x: _padded(outer, places[x]) for x, outer in scan.fixed.items() if x in places}
    scan.replace({x: build.slice_of(scan.inside(outer), places[x][1]) for x, outer in fixed.items()})
