"""The walk along a row of a stencil, whose interior needs none of the tests that its borders do."""

from collections.abc import Iterable, Iterator

from jitgrad.backends.cpu.native.frame import Bounds, Index, Operand
from jitgrad.backends.cpu.native.words import least, most
from jitgrad.backends.native.vector import Value, builder, constant, first_lanes, loop, when, where

Known = Value | None  # true, in place of some tests that are known to hold


def _masked(first: Value, stop: Value, lanes: int) -> Index:
    count = least(stop - first, lanes)
    return Index(first, lanes, first_lanes(count, lanes), count)


def bordered(bounds: Bounds, lanes: int, edges: Iterable[tuple[Value, int]]) -> Iterator[tuple[Index, Known, Known]]:
    """Yields for the interior, for the ends of an inner row, and for the other rows. With each index comes what is
    known of the tests that are the same all along the row, and of the rest.

    Each of the `edges` is the position that it tests at the start of the row, and its stride along the row.
    """
    (start, stop), (low, high), true = bounds, bounds, constant(True, bool)
    of_rows = []
    for position, stride in edges:
        if stride > 0:
            low = most(low, -position)
        elif stride < 0:
            high = least(high, position + 1)
        else:
            of_rows.append(position >= 0)
    low = start + ((low - start + (lanes - 1)) & -lanes)
    high = start + ((high - start) & -lanes)
    is_inner_row = true
    for test in of_rows:
        is_inner_row &= test
    with when(is_inner_row):
        skipped = where(high > low, high - low, 0)
        for first in loop(low, high, lanes):
            yield Index(first, lanes), true, true
        for first in loop(start, stop - skipped, lanes):
            yield _masked(where(first < low, first, first + skipped), stop, lanes), true, None
    if of_rows:
        with when(~is_inner_row):
            for first in loop(start, stop, lanes):
                yield _masked(first, stop, lanes), None, None


def store_all(stores: list[tuple[Operand, Value]], *indices: Index) -> None:
    """A whole vector is stored with no mask, which some processors are slow to apply."""

    def store(column: Index) -> None:
        for operand, value in stores:
            operand.store(value, *indices[:-1], column)

    if (column := indices[-1]).mask is None:
        return store(column)
    with builder().if_else((column.count == column.lanes).ir) as (whole, part):
        with whole:
            store(column._replace(mask=None))
        with part:
            store(column)
