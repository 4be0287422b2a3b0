"""Families of calls, which differ only in the lengths of their arrays and in their Python ints.

A size that has had two values in a family is from then on a symbol, so that one trace serves every value.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitgrad.backends.interface import Dynamic, Place, Static
from jitgrad.compiled.signatures import parameter_key
from jitgrad.errors import Line
from jitgrad.graph.sizes import LARGEST
from jitgrad.graph.symbolic import Symbols
from jitgrad.trace.nests import Structure

Parameters = Sequence[Dynamic | Static]  # a call's leaves


def _is_size(parameter: Dynamic | Static) -> bool:
    return isinstance(parameter, Static) and type(parameter.value) is int and abs(parameter.value) <= LARGEST


def family_key(structure: Structure, parameters: Parameters) -> Hashable:
    def outline(x: Dynamic | Static) -> Hashable:
        if _is_size(x):
            return int
        return parameter_key(x._replace(shape=(0,) * len(x.shape)) if isinstance(x, Dynamic) else x)

    return structure, *map(outline, parameters)


def _sizes(parameters: Parameters) -> Iterator[tuple[Place, int]]:
    for leaf, x in enumerate(parameters):
        if isinstance(x, Dynamic):
            yield from ((Place(leaf, axis), length) for axis, length in enumerate(x.shape))
        elif _is_size(x):
            yield Place(leaf, None), x.value


@dataclass(eq=False)
class Family:
    """`first` keeps static objects alive, so that no other takes the id in the family's key."""

    first: Parameters
    places: tuple[Place, ...] = ()  # of the sizes that have varied
    takes_symbols: bool = True  # unless tracing with them has failed
    needed_at: Line | None = None  # where its last trace needed a size as a plain number

    def sizes(self, parameters: Parameters) -> tuple[int, ...]:
        """Takes note of a call, and returns its sizes in the places that have varied."""
        known, pairs = set(self.places), zip(_sizes(parameters), _sizes(self.first))
        found = dict(new for new, old in pairs if new != old or new[0] in known)
        self.places = tuple(found)
        return tuple(found.values())

    def with_symbols(self, parameters: Parameters, sizes: Sequence[int]) -> tuple[Symbols, Parameters]:
        """Axes of length 0 and 1 mean other things to NumPy, so they stay as they are. Equal lengths share a symbol."""
        bounds = [
            (-LARGEST, LARGEST) if x.axis is None else (min(n, 2), n if n < 2 else LARGEST)
            for x, n in zip(self.places, sizes)
        ]
        symbols, result, shared = Symbols(sizes, bounds), list(parameters), dict[int, Any]()
        for (leaf, axis), size, symbol in zip(self.places, sizes, symbols.symbols):
            x = result[leaf]
            if isinstance(x, Static):
                result[leaf] = Static(symbol)
            elif axis is not None and size > 1 and symbol == shared.setdefault(size, symbol):
                result[leaf] = x._replace(shape=(*x.shape[:axis], shared[size], *x.shape[axis + 1 :]))
        return symbols, result
