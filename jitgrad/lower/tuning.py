"""What a backend asks of the lowering."""

from collections.abc import Callable
from typing import NamedTuple

from jitgrad.graph.patterns import Row


class Tuning(NamedTuple):
    """The defaults split nothing, and suit a backend with one thread."""

    # Into how many parts to split a reduction, given its number of results, the number of values in each, and
    # whether it runs along the last axis.
    reduction_parts: Callable[[int, int, bool], int] = lambda results, length, along_rows: 1
    # Into how many parts to split a product's inner axis, given its batch, rows, columns and inner length, and
    # whether either side is transposed or gathered.
    matmul_parts: Callable[[int, int, int, int, bool], int] = lambda batch, rows, columns, depth, transposed: 1
    # Smaller temporaries keep memory of their own, which lets independent instructions overlap.
    smallest_reused: int = 0
    # So many bytes of freed memory are kept for temporaries of the very same size.
    held_back: int = 0
    # Whether the backend counts a scan's steps and moves cursors along its arrays, in place of kernels that index them.
    counts_steps: bool = False
    # Whether its kernels have the steps `edge` and `masked_load`, and so need no copy of an array with a border.
    masks_loads: bool = False
    # Whether a routine can write to memory that moves from call to call, so that its results need no copy.
    routines_fill_results: bool = False
    # Whether the backend has routines for stacks. If not, they are kept by the host.
    has_heaps: bool = False
    # Whether Python is there after a failure, to apply an undo log.
    can_undo: bool = True
    # Whether a program works on the caller's own arrays, and so can change them in place.
    shares_memory: bool = True
    # At how many places at once a large matrix is read, when it multiplies a vector.
    streams: int = 4
    # Whether each step of a kernel makes a whole array, so that overlapping windows would be copied out.
    stores_steps: bool = False
    # Whether arrays are split along their short axes, so that each lane of a vector has one item.
    splits_short_axes: bool = False
    # How many nodes a kernel over many elements may hold, if more than any other.
    long_kernel: int = 0
    # Whether a branch costs next to nothing, so that work which is seldom needed is best put in one.
    branches_cheaply: bool = False
    # Its own rules, which come first. One for a routine gives another routine or a bundle of the values.
    rewrites: tuple[Row, ...] = ()
