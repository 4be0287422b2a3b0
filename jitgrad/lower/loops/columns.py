"""Transposes the arrays that a scan reads and writes a column at a time, as in `x[:, t]`, so that a step has a row."""

import math
from collections import defaultdict

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape
from jitgrad.lower.loops.scans import MOST_STACKED, Scan, nbytes, placeholder

_SHORTEST_COLUMN = 32
_WIDEST_ENTRY = 2  # elements of a column that lie together. More fill much of a vector as they are


def _split(x: Node) -> Shape | None:
    """For an access at one index: its array as the axes before the indexed one, that axis, and those after it."""
    if x.op not in ("gather", "put", "scatter") or build.viewed(x.inputs[1]).size > 1:
        return None
    shape, axis = x.inputs[0].shape, x.attributes["axis"]
    return (
        (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])) if x.inputs[1].shape[axis] == 1 else None
    )


def _versions(leaf: Node, readers: dict[Node, list[Node]]) -> tuple[list[Node], Shape] | None:
    """An array with its reshapes and updates, if nothing but accesses to its columns reads them; and its split."""
    versions, splits = [leaf], list[Shape | None]()
    for x in versions:
        for y in readers[x]:
            splits += [] if y.op == "reshape" else [None if x in y.inputs[1:] else _split(y)]
            versions += [y] if y.op == "reshape" or (y.primitive.update and splits[-1]) else []
    return (versions, splits[0]) if splits and splits[0] and all(x == splits[0] for x in splits) else None


def _swapped(x: Node, split: Shape) -> Node:
    return build.transpose(build.reshape(x, split), (1, 0, 2))


def _turned(scan: Scan, leaf: Node, split: Shape) -> Node:
    """The leaf that takes its place."""
    if leaf in scan.fixed:
        return scan.inside(_swapped(scan.fixed[leaf], split))
    first = _swapped(scan.first[leaf], split)
    carry, final = placeholder(first.shape, leaf), placeholder(first.shape, leaf)
    scan.first[carry], scan.finals[final] = first, carry
    last = build.reshape(_swapped(final, first.shape), leaf.shape)
    scan.resolve({key: last for key, x in scan.finals.items() if x is leaf})
    return carry


def turn_columns(scan: Scan) -> None:
    """If the steps visit a good part of an array, which repays its copies."""
    if not any(x.primitive.indexed for x in scan.nodes):
        return
    readers: dict[Node, list[Node]] = defaultdict(list)
    for x in scan.nodes:
        for y in dict.fromkeys(x.inputs):
            readers[y].append(x)
    rows: dict[Node, Node] = {}  # each version, transposed
    turned, room = set[Node](), MOST_STACKED
    for leaf in [*scan.following, *scan.fixed]:
        versions, (before, length, after) = _versions(leaf, readers) or ([], (0, 0, 0))
        if before < _SHORTEST_COLUMN or after > _WIDEST_ENTRY or 2 * scan.length < length or nbytes([leaf]) > room:
            continue
        if [x for x in scan.roots if x in versions] == ([scan.following[leaf]] if leaf in scan.following else []):
            rows[leaf], room = _turned(scan, leaf, (before, length, after)), room - nbytes([leaf])
            turned.update(versions)
    if not rows:
        return
    found: dict[Node, Node] = {}
    carries = {rows[x]: y for x, y in scan.following.items() if x in rows}
    for x in scan.nodes:
        if not x.inputs or x.inputs[0] not in turned:
            found[x] = x.with_inputs(tuple([found[y] for y in x.inputs]))
        elif x.op == "reshape":
            rows[x] = rows[x.inputs[0]]
        else:
            array, (index, *values) = rows[x.inputs[0]], [found[y] for y in x.inputs[1:]]
            shape = 1, *array.shape[1:]
            inputs = array, build.broadcast(build.reshape(build.viewed(index), ()), shape)
            if values:
                rows[x] = Node(
                    x.op, (*inputs, build.reshape(values[0], shape)), array.shape, x.dtype, {"axis": 0}, x.line
                )
            else:
                found[x] = build.reshape(Node(x.op, inputs, shape, x.dtype, {"axis": 0}, x.line), x.shape)
    scan.checks, scan.stacks = [found[x] for x in scan.checks], {key: found[x] for key, x in scan.stacks.items()}
    scan.following = {x: found[y] for x, y in scan.following.items() if x not in turned}
    scan.following |= {x: rows[y] for x, y in carries.items()}
    scan.prune()
