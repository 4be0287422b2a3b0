"""How work is laid over a GPU's threads. Every choice depends on shapes alone, so results do not depend on the card."""

import math
from typing import NamedTuple

import numpy as np

from jitgrad.lower.expand import Tuning
from jitgrad.lower.program import Fused, Matmul

WARP, BLOCK, LARGEST_BLOCK = 32, 256, 1024
FULL_GRID = 128  # blocks that keep a large card busy
LONGEST_WHOLE_ROW = 1 << 17
CACHED_WORDS = 32  # registers in which a thread may keep its share of a row between passes
LIBRARY_PRODUCTS = 1 << 28  # multiplications from which cuBLAS wins, even with the epilogue as a kernel of its own


def ceiling(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _reduction_parts(results: int, length: int, along_rows: bool) -> int:
    """Enough parts to fill the card, and to keep each thread's running sum short."""
    if along_rows:
        wanted = max(ceiling(4 * FULL_GRID, results), length >> 18)
        return min(wanted, length >> 13) if length > LONGEST_WHOLE_ROW else 1
    wanted = max(ceiling(8 * FULL_GRID, ceiling(results, WARP)), length >> 11)
    return min(wanted, length >> 8) if length > 2048 else 1


def _matmul_parts(batch: int, rows: int, columns: int, depth: int, transposed: bool) -> int:
    blocks = batch * ceiling(rows, 32) * ceiling(columns, 32)
    return min(ceiling(2 * FULL_GRID, blocks), depth >> 9) if blocks < FULL_GRID and depth > 2048 else 1


TUNING = Tuning(_reduction_parts, _matmul_parts, smallest_reused=1 << 20)


class Grid(NamedTuple):
    """Each thread takes `unroll` positions at a time, and loads them all before it computes."""

    blocks: int
    threads: int
    unroll: int
    # A row's team is the threads whose numbers differ only in the bits from `low` up to `high`.
    low: int = 0
    high: int = 0
    cached: bool = True  # whether one round of loads covers the row


def map_grid(size: int) -> Grid:
    unroll, threads = 4 if size > 1 << 17 else 1, min(BLOCK, max(WARP, _power_of_two(size)))
    return Grid(ceiling(size, threads * unroll), threads, unroll)


def _down_columns(fused: Fused) -> bool:
    moving = [fused.operands[step.operand].strides for step in fused.steps if step.inner and step.operand >= 0]
    across, along = (sum(abs(strides[axis]) > 1 for strides in moving) for axis in (len(fused.kept) - 1, -1))
    return fused.kept[-1] > 1 and across < along


def reduce_grid(fused: Fused, length: int) -> Grid:
    rows = math.prod(fused.kept)
    words = sum(ceiling(np.dtype(step.dtype).itemsize, 4) for step in fused.steps if step.inner and step.op == "load")
    most = max(1, _power_of_two(CACHED_WORDS // max(words, 1) + 1) // 2)
    large = rows * length > 1 << 18
    # Small work is spread thin to end sooner. Large work needs many loads in flight.
    unroll = min(most, 8, _power_of_two(length)) if large else 1
    side = min(WARP if large else 8, _power_of_two(fused.kept[-1])) if _down_columns(fused) else 1
    team = _power_of_two(ceiling(length, unroll))
    while team * side > BLOCK and unroll < most:
        team, unroll = team // 2, unroll * 2
    cached = team * side <= LARGEST_BLOCK
    if not cached:
        team, unroll = (LARGEST_BLOCK if side == 1 or rows < WARP * FULL_GRID else BLOCK) // side, min(most, 8)
    threads = max(team * side, min(BLOCK, max(WARP, _power_of_two(rows * team))))
    low = side.bit_length() - 1
    return Grid(ceiling(rows, threads // team), threads, unroll, low, low + team.bit_length() - 1, cached)


class Tile(NamedTuple):
    """A block makes a square of `side` results, from `depth` steps of the inner axis at a time."""

    side: int
    depth: int


def matmul_tile(matmul: Matmul) -> Tile:
    """The largest tile that fills the card. A smaller one shares its inner axis among more of the block's threads."""
    *batch, rows, columns = matmul.epilogue.kept
    side = next(
        (
            side
            for side, blocks in ((64, 2 * FULL_GRID), (32, FULL_GRID))
            if min(rows, columns) > side // 2
            and math.prod(batch) * ceiling(rows, side) * ceiling(columns, side) >= blocks
        ),
        16,
    )
    deepest = {64: 128, 32: 256, 16: 1024 if matmul.depth > 128 else 512}[side] // matmul.dtype.itemsize
    return Tile(side, deepest)
