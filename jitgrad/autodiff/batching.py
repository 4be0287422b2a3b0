"""`vmap`: a function of one example becomes a function of a batch, in batched kernels and with no loop."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.autodiff.batch import mapped
from jitgrad.autodiff.wrapping import transform
from jitgrad.errors import error
from jitgrad.follow import followed, refusing_draws
from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.primitive import Batched, spread
from jitgrad.interop import like
from jitgrad.trace import stream
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import scoped
from jitgrad.trace.inputs import flatten
from jitgrad.trace.nests import LEAF, Structure, flatten_containers


def _axes(axes: Any, nest: Any, name: str) -> list[int | None]:
    """An axis for each leaf of the nest. One axis may stand for a whole branch."""
    leaves, structure = flatten_containers(axes)
    if not all(type(axis) is int for axis in leaves):
        raise error(TypeError, f"{name} must be an int, None, or a nest of those, not {axes!r}")

    def spread_over(structure: Structure, axes: Any, nest: Any) -> list[int | None]:
        if axes is None or structure.is_leaf():
            return [axes] * len(flatten(nest)[0])
        outermost = Structure(structure.kind, structure.keys, [LEAF] * len(structure.keys), len(structure.keys))
        parts = zip(structure.children, *map(outermost.flatten_up_to, (axes, nest)))
        return [axis for part in parts for axis in spread_over(*part)]

    try:
        return spread_over(structure, axes, nest)
    except ValueError:
        raise error(ValueError, f"{name} is {axes!r}, which does not fit the structure {flatten(nest)[1]}") from None


def _position(axis: int, rank: int, name: str) -> int:
    if not -rank <= axis < rank:
        raise error(ValueError, f"{name} names axis {axis} of an array with {rank} axes")
    return axis % rank


def _shared(x: Any) -> Any:
    """A table that the examples share is traced, so that they can index it. A mask has to stay plain."""
    return like(x, Array(lift(x), shared=True)) if isinstance(x, np.ndarray) and x.dtype.kind in "iufc" else x


def _placed(y: Batched, axis: int | None, size: int) -> Array:
    """A result, with its batch axis where `out_axes` asks."""
    if axis is not None:
        node = spread(y, size)
        return Array(build.move_axis(node, 0, _position(axis, len(node.shape), "out_axes")))
    if y.varies:
        raise error(ValueError, "out_axes is None for a result that differs between examples")
    return Array(y.node)


@transform
def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Returns a function that applies `function` to each example along an axis, and stacks the results.

    `in_axes` is one axis for all the arguments or a tuple with an entry for each: an axis, None for an argument that
    the examples share, or a nest of those. Keyword arguments are mapped along their first axis. `out_axes` places the
    batch axis in the results in the same way.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @scoped
    @functools.wraps(function, updated=())
    def batched(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        axes = _axes(in_axes, args, "in_axes") + _axes(0, kwargs, "in_axes")
        given = {i: (lift(leaves[i]), axis) for i, axis in enumerate(axes) if axis is not None}
        inputs = [build.move_axis(x, _position(axis, len(x.shape), "in_axes"), 0) for x, axis in given.values()]
        sizes = [x.shape[0] for x in inputs]
        if len({*sizes}) != 1:
            raise error(ValueError, f"vmap needs mapped axes of one length, but their lengths are {sizes}")
        output = None

        def one(examples: Nodes) -> Nodes:
            nonlocal output
            own = {i: like(leaves[i], Array(x, shared=True), axes[i]) for i, x in zip(given, examples)}
            seen: list[Any] = [own[i] if i in own else _shared(x) for i, x in enumerate(leaves)]
            args, kwargs = structure.unflatten(seen)
            with stream.in_lane(examples[-1]):
                output = followed(function)(*args, **kwargs)
            return [lift(y) for y in flatten(output)[0]]

        inputs.append(build.iota(sizes[0]))  # each example's number, for its random draws
        results = mapped(refusing_draws(one, "for every example"), list(map(Batched, inputs)), sizes[0])
        places = _axes(out_axes, output, "out_axes")
        return flatten(output)[1].unflatten([_placed(y, axis, sizes[0]) for y, axis in zip(results, places)])

    return batched
