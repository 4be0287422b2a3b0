"""How work is laid over a GPU's threads."""

import math
from typing import NamedTuple

import numpy as np

from jitgrad.lower.hosting import Externals, on_host
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Fused, Matmul
from jitgrad.lower.tuning import Tuning

WARP, BLOCK, LARGEST_BLOCK = 32, 256, 1024
FULL_GRID = 128  # blocks that keep a large card busy
LONGEST_WHOLE_ROW = 1 << 17
CLUSTER_BLOCK, LARGEST_CLUSTER = 512, 8
SHORTEST_TEAM = 8  # threads, so that a load takes whole sectors of memory
# Registers in which a thread keeps its share of a row; a block of half the largest size may take twice as many.
CACHED_WORDS = 32
# From this many multiplications, with no shorter side, cuBLAS wins even with the epilogue as a second kernel.
LIBRARY_PRODUCTS, LIBRARY_SIDE = 1 << 29, 128


def power_of_two(at_least: int) -> int:
    """The smallest that is no less than the number."""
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


# The routines that have no kernel here.
_ON_THE_HOST = ("fourier", "lapack", "recurrence", "sparse_product", "sampled_product", "sparse_solve")

TUNING = Tuning(
    _reduction_parts,
    _matmul_parts,
    smallest_reused=1 << 20,
    shares_memory=False,
    streams=1,
    rewrites=(
        (Externals(with_kernels=True), on_host),
        (_ON_THE_HOST, on_host),
    ),
)


class Grid(NamedTuple):
    """Each thread takes `unroll` positions at a time, and loads them all before it computes."""

    blocks: int
    threads: int
    unroll: int
    # A row's team is the threads whose numbers differ only in the bits from `low` up to `high`.
    low: int = 0
    high: int = 0
    cached: bool = True  # whether one round of loads covers the row
    cluster: int = 1  # blocks that share a row
    certain: int = 0  # positions that lie inside the row for every thread; a test at each would delay the loads
    resident: int = 1  # blocks that should fit on a multiprocessor together
    specialised: bool = False  # whether the work is large enough to deserve a kernel for this team size


def map_grid(size: int) -> Grid:
    """The grid of a kernel that reduces nothing."""
    unroll, threads = 4 if size > 1 << 17 else 1, min(BLOCK, max(WARP, power_of_two(size)))
    return Grid(ceiling(size, threads * unroll), threads, unroll)


def _down_columns(fused: Fused) -> bool:
    moving = [fused.operands[step.operand].strides for step in fused.steps if step.inner and step.operand >= 0]
    across, along = (sum(abs(strides[axis]) > 1 for strides in moving) for axis in (len(fused.kept) - 1, -1))
    return fused.kept[-1] > 1 and across < along


def _team_grid(rows: int, side: int, team: int, unroll: int, length: int, threads: int, cluster: int = 1) -> Grid:
    """`side` neighbouring rows share each warp, and `team` threads of each block in a cluster share a row."""
    threads = max(team * side, min(threads, max(WARP, power_of_two(rows * team))))
    low = side.bit_length() - 1
    blocks, cached = ceiling(rows, threads // team) * cluster, team * cluster * unroll >= length
    return Grid(blocks, threads, unroll, low, low + team.bit_length() - 1, cached, cluster)


def _large_grid(rows: int, length: int, side: int, words: int, passes: int, largest_cluster: int) -> Grid:
    """Keeps many loads in flight, and each row in registers if it is read again: across several blocks, if need be."""
    streamed = max(1, min(8, CACHED_WORDS // 2 // words))
    team = max(power_of_two(ceiling(length * words, CACHED_WORDS)), min(SHORTEST_TEAM, power_of_two(length // 3)))
    if team * side > BLOCK and passes == 1:
        return _team_grid(rows, side, BLOCK // side, streamed, length, BLOCK)
    clusters = side == 1 and largest_cluster > 1
    threads = CLUSTER_BLOCK if clusters else LARGEST_BLOCK
    cluster = min(ceiling(team, threads), largest_cluster) if clusters else 1
    team = min(team, threads // side)
    unroll = ceiling(length, team * cluster)
    if unroll * words * threads > CACHED_WORDS * LARGEST_BLOCK:
        return _team_grid(rows, side, LARGEST_BLOCK // side, streamed, length, BLOCK)
    return _team_grid(rows, side, team, unroll + unroll % 2 if unroll > 4 else unroll, length, BLOCK, cluster)


def reduce_grid(fused: Fused, length: int, passes: int, largest_cluster: int) -> Grid:
    """The grid of a kernel that walks rows of this length, `passes` times."""
    rows = math.prod(fused.kept)
    loads = (step for step in fused.steps if step.inner and step.op == "load")
    words = max(1, sum(ceiling(np.dtype(step.dtype).itemsize, 4) for step in loads))
    large = rows * length > 1 << 18
    side = min(WARP if large else 8, power_of_two(fused.kept[-1])) if _down_columns(fused) else 1
    if large:
        grid = _large_grid(rows, length, side, words, passes, largest_cluster)
        light = grid.unroll * words <= CACHED_WORDS and len(fused.steps) <= 40
        certain = length // (grid.cluster << grid.high - grid.low) if grid.cached else 0
        return grid._replace(certain=certain, resident=LARGEST_BLOCK // grid.threads if light else 1, specialised=True)
    # Small work is spread thin to end sooner.
    team = min(power_of_two(length), (BLOCK if length * side <= 4 * BLOCK else LARGEST_BLOCK) // side)
    unroll = min(power_of_two(ceiling(length, team)), power_of_two(CACHED_WORDS // 2 // words + 1) // 2 or 1)
    return _team_grid(rows, side, team, unroll, length, BLOCK)


class Tile(NamedTuple):
    """A block makes a square of `side` results, from `depth` steps of the inner axis at a time."""

    side: int
    depth: int


def matmul_tile(matmul: Matmul) -> Tile:
    """The largest tile that fills the card. A smaller one shares its inner axis among more of the block's threads."""
    *batch, rows, columns = matmul.epilogue.kept
    for side, fewest_blocks, depth_bytes in ((64, 2 * FULL_GRID, 128), (32, FULL_GRID, 256)):
        blocks = math.prod(batch) * ceiling(rows, side) * ceiling(columns, side)
        if min(rows, columns) > side // 2 and blocks >= fewest_blocks:
            return Tile(side, depth_bytes // matmul.dtype.itemsize)
    return Tile(16, (1024 if matmul.depth > 128 else 512) // matmul.dtype.itemsize)
