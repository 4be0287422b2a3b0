"""A sparse Jacobian from a few products.

Columns that share no row get one colour, and one product with the sum of their unit vectors gives all their entries.
A dense row would give every column its own colour, so such rows are taken out, and found by products from the other
side. The same holds with rows and columns swapped.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.batch import mapped
from jitgrad.autodiff.linear import WrongMode, pushforward
from jitgrad.backends.cpu.sparsity import coloured
from jitgrad.graph import build, masks
from jitgrad.graph.body import Nodes, bodies_of
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Batched, spread
from jitgrad.libraries.sparse.dependence import pattern_of
from jitgrad.libraries.sparse.matrices import Traced
from jitgrad.libraries.sparse.patterns import split
from jitgrad.libraries.sparse.products import taken
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift


class _Side:
    """The products with a Jacobian from one side. They take vectors like `given`, and give vectors like `made`."""

    def __init__(self, product: Callable[[Node], Node | None], given: Node, made: Node) -> None:
        self._product, self._given, self._made = product, given, made

    def pattern(self, point: Node) -> Any:
        seed = build.parameter(self._given)
        (result,) = bodies.traced(lambda: [self._product(seed) or build.zeros(self._made)]).results
        return pattern_of(result, self._made.size, seed, point)

    def compressed(self, colours: np.ndarray) -> Any:
        """The products for all the colours, end to end. What has the colour -1 is in none."""
        like, count = self._given, int(colours.max(initial=-1)) + 1
        if not count:
            return Array(build.constant(0, self._made.dtype, (0,)))

        def one(chosen: Nodes) -> Nodes:
            # As a `where`, the vector's zeros stay zero beside an infinite derivative.
            vector = masks.applied(chosen[0], build.constant(1, like.dtype, like.shape))
            return [self._product(vector) or build.zeros(self._made)]

        table = colours.astype(np.min_scalar_type(-count)).reshape(like.shape)
        table.flags.writeable = False
        numbers = build.reshape(build.cast(build.iota(count), table.dtype), (count, *[1] * table.ndim))
        (products,) = mapped(one, [Batched(build.elementwise("equal", numbers, lift(table)))], count)
        return Array(spread(products, count)).ravel()


def _dense_rows(pattern: Any) -> tuple[int, np.ndarray]:
    """The fewest products that may do, if some rows are taken out and the columns are coloured; and a number for each
    of those rows, or -1."""
    lengths = np.diff(pattern.indptr)
    order = np.argsort(-lengths, stable=True)
    products = np.arange(len(order) + 1) + np.append(lengths[order], 0)
    numbers, count = np.full(len(order), -1), int(products.argmin())
    numbers[order[:count]] = np.arange(count)
    return int(products[count]), numbers


def _by_columns(pattern: Any, dense: np.ndarray, near: _Side, far: _Side) -> tuple[Any, Any]:
    """The products, and the pattern with the place of each entry among them."""
    (height, width), entries, rest = pattern.shape, pattern.tocoo(), pattern[dense < 0]
    colours = np.where(np.bincount(rest.indices, minlength=width), coloured(rest, is_symmetric=False), -1)
    first, (rows, columns) = near.compressed(colours), entries.coords
    places = np.where(dense[rows] < 0, colours[columns] * height + rows, first.size + dense[rows] * width + columns)
    products = np.concatenate([first, far.compressed(dense)]) if (dense >= 0).any() else first
    return products, sparse.coo_array((places, entries.coords), pattern.shape)


def _symmetric(pattern: Any, side: _Side) -> tuple[Any, Any]:
    """The same for a symmetric matrix, where an entry is read from its column or from that of its mirror image."""
    pattern = (pattern + pattern.T).tocsr()
    size, entries, (_, colours) = pattern.shape[0], pattern.tocoo(), _dense_rows(pattern)
    rest = np.flatnonzero((colours < 0) & (np.diff(pattern.indptr) > 0))
    inner = pattern[rest][:, rest]
    if inner.nnz:
        colours[rest] = colours.max() + 1 + coloured(inner + sparse.eye_array(len(rest), dtype=bool), is_symmetric=True)
    low, high = np.minimum(*entries.coords), np.maximum(*entries.coords)  # so the result is symmetric to the bit
    taken_places, counts = np.unique(colours[entries.col] * size + entries.row, return_counts=True)
    places = colours[high] * size + low
    is_alone = (colours[high] >= 0) & (counts[np.searchsorted(taken_places, places)] == 1)
    places = np.where(is_alone, places, colours[low] * size + high)
    return side.compressed(colours), sparse.coo_array((places, entries.coords), pattern.shape)


def has_true_gradient(nodes: Nodes) -> bool:
    """Whether no rule of the user's, and no `stop_gradient`, can keep a Hessian from being symmetric."""
    return all(
        x.op not in ("stop_gradient", "bundle") and all(has_true_gradient(y.nodes) for y in bodies_of(x).values())
        for x in nodes
    )


def jacobian(y: Node, x: Node, loss: Node | None = None) -> Traced:
    """That of `y` by `x`. If `y` is the gradient of a `loss`, it may be symmetric."""
    forward = _Side(lambda seed: pushforward([y], [x], [seed])[0], x, y)
    reverse = _Side(lambda seed: pullback([y], [seed], [x])[0], y, x)
    try:
        pattern = forward.pattern(x)
    except WrongMode:
        products, places = _by_columns(reverse.pattern(x), np.full(x.size, -1), reverse, forward)
        places = places.T
    else:
        (by_columns, rows), (by_rows, columns) = _dense_rows(pattern), _dense_rows(transposed := pattern.T.tocsr())
        if loss and has_true_gradient(ancestors([loss], lambda node: node.number > x.number)):
            products, places = _symmetric(pattern, forward)
        elif by_columns <= by_rows:
            products, places = _by_columns(pattern, rows, forward, reverse)
        else:
            products, places = _by_columns(transposed, columns, reverse, forward)
            places = places.T
    places = places.tocsr()
    index = np.int32 if max(*places.shape, places.nnz) < 2**31 else np.int64
    places.indices, places.indptr = places.indices.astype(index), places.indptr.astype(index)
    return Traced(split(places)[0], taken(products, places.data).astype(x.dtype, copy=False))
