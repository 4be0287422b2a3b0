"""The walk along a row of a stencil, whose interior needs none of the tests that its borders do."""

from collections.abc import Iterable, Iterator

from jitgrad.backends.cpu.native.frame import Bounds, Index, vectors
from jitgrad.backends.native.vector import Value, builder, constant, where


def bordered(bounds: Bounds, lanes: int, edges: Iterable[tuple[Value, int]]) -> Iterator[tuple[Index, Value | None]]:
    """As `vectors`, and yields once more, with true for every test, for the vectors at which all of them hold.

    Each of the `edges` is the position that it tests at the start of the row, and its stride along the row.
    """
    low, high = bounds
    is_inner_row = constant(True, bool)
    for position, stride in edges:
        if stride > 0:
            low = where(low < -position, -position, low)
        elif stride < 0:
            high = where(high > position, position + 1, high)
        else:
            is_inner_row &= position >= 0
    count = where(is_inner_row & (high - low >= lanes), high - low - (lanes - 1), 0).view("uint64")
    for index in vectors(bounds, lanes):
        if index.mask:
            yield index, None
            continue
        with builder().if_else(((index.first - low).view("uint64") < count).ir) as (interior, border):
            with interior:
                yield index, constant(True, bool)
            with border:
                yield index, None
