"""How the CPU wants sums split and a matmul blocked. Both depend on shapes alone, never on the number of threads."""

from typing import NamedTuple

from jitgrad.backends.cpu import blocks, fourier_lengths, winograd_choice
from jitgrad.backends.cpu.target import Target
from jitgrad.graph.symbolic import Symbolic, hint, maximum, minimum
from jitgrad.lower.hosting import Externals, on_host
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Matmul
from jitgrad.lower.tuning import Tuning

DEPTH_BLOCK = 512
BLOCK_ROW_BYTES = 1024  # the width of a block of `b`
_STREAMED_BYTES = 4 << 20
_NARROW_BYTES = 256  # a product with rows no longer than this walks its memory in an order that the hardware foresees


def _reduction_parts(results: int, length: int, along_rows: bool) -> int:
    if along_rows:
        return minimum(length // (1 << 14), 256) if length >= 1 << 16 and results < 32 else 1
    # A walk down whole columns defeats the caches, and crosses the rows of every thread. Each part takes a band.
    if results * length < 1 << 16 or (length < 512 and results * length < 1 << 18):
        return 1
    return minimum(length // maximum(32, (1 << 15) // results), 4096)


def _matmul_parts(batch: int, rows: int, columns: int, depth: int, transposed: bool) -> int:
    # A small gradient of a long batch: each thread sums over the rows that it made, and only the parts are shared.
    def suits(parts: int) -> bool:
        is_long = depth >= max(512, 32 * parts) * parts and depth * (rows + columns) >= 8 * parts * rows * columns
        return is_long and batch * parts <= 64

    parts = 1
    while suits(2 * parts):
        parts *= 2
    if parts > 1 and depth >= rows and depth >= columns and batch * rows * columns * depth >= 1 << 20:
        return parts
    # Weights that outweigh their batch stay in their threads' caches if each thread reads the rows that it updates.
    is_cached = batch == 1 and not transposed and depth >= 256 and depth * columns <= 1 << 18
    return 2 if is_cached and rows <= 128 else 1


TUNING = Tuning(
    _reduction_parts,
    _matmul_parts,
    held_back=16 << 20,
    counts_steps=True,
    masks_loads=True,
    routines_fill_results=True,
    has_heaps=True,
    splits_short_axes=True,
    long_kernel=2048,
    branches_cheaply=True,
    rewrites=(
        (Externals(with_kernels=False), on_host),
        (("sparse_solve",), on_host),
        (("fourier",), fourier_lengths.suited),
        (("matmul",), winograd_choice.suited),
    ),
)


class Blocking(NamedTuple):
    depth_block: int
    row_block: int
    column_block: int
    strip_rows: int
    packs_a: bool
    packs_b: bool
    flat: bool


def is_flat(matmul: Matmul, target: Target) -> bool:
    """Whether the epilogue can run along several narrow rows as one. Masked stores that overlap stall later loads."""
    columns, lanes = matmul.epilogue.kept[-1], target.lanes(matmul.dtype.itemsize)
    if type(columns) is Symbolic or columns % lanes == 0 or columns >= lanes * target.tile_vectors:
        return False
    return (
        all(x.strides[-2] == columns * x.strides[-1] for x in matmul.epilogue.operands) and matmul.depth <= DEPTH_BLOCK
    )


def variant(matmul: Matmul, target: Target) -> str:
    """Which form of the kernel suits a product. Besides the plain `strided` one:

    - `gathered` serves convolutions, and finds the rows and the depth of `a` through two tables of offsets.
    - `paired` does so for few channels, and fills its vectors with two neighbouring steps of the depth.
    - `streamed`, for operands that outgrow the caches, fetches what comes next while it multiplies.
    """
    rows, columns = matmul.epilogue.kept[-2:]
    if matmul.gathered:
        lengths, strides = matmul.gathered[1]
        pairs = strides[-1] == 1 and lengths[-1] % 2 == 0
        return "paired" if pairs and columns <= target.lanes(matmul.dtype.itemsize) else "gathered"
    spanning = sum(all(x.strides[-2:]) for x in set(matmul.epilogue.operands))
    touched = (2 * matmul.depth * (rows + columns) + spanning * rows * columns) * matmul.dtype.itemsize  # and copied
    panel = target.lanes(matmul.dtype.itemsize) * target.tile_vectors
    longest = max(abs(hint(n)) for n in (columns, *matmul.a.strides[-2:])) * matmul.dtype.itemsize
    is_streamed = hint(touched) >= _STREAMED_BYTES and longest > _NARROW_BYTES and columns >= panel
    return "streamed" if is_streamed else "strided"


def blocking(matmul: Matmul, target: Target) -> Blocking:
    """A block of `b` stays in the second-level cache while strips of `a` pass by it."""
    rows, columns = matmul.epilogue.kept[-2:]
    itemsize = matmul.dtype.itemsize
    lanes = target.lanes(itemsize)
    panel = lanes * target.tile_vectors
    (a_row, a_step), (b_step, b_column) = matmul.a.strides[-2:], matmul.b.strides[-2:]
    # A deeper block is narrower, which costs little if `a` is short, or is read along its rows by wide tiles.
    depth_block, is_read_whole = matmul.depth, target.vector_bytes >= 64 and a_step == 1
    if depth_block > DEPTH_BLOCK and depth_block > (most := DEPTH_BLOCK * (1 + (is_read_whole or rows <= 128))):
        depth_block = ceiling(ceiling(matmul.depth, ceiling(matmul.depth, most)), 2) * 2  # pairs stay whole
    is_whole = depth_block is matmul.depth
    # Processors with few registers have small caches too. Yet a narrower block would copy a transposed `a` more often.
    room = blocks.B_BYTES // (2 if target.registers < 32 and a_row != 1 else 1)
    panels = minimum(
        room // (ceiling(depth_block, lanes) * lanes * itemsize * panel), BLOCK_ROW_BYTES // (itemsize * panel)
    )
    column_block = minimum(panels, ceiling(columns, panel)) * panel
    # A strip that runs down columns takes a line for each step, and does so again for every panel.
    spanned, passes = hint(depth_block * a_step) * itemsize, hint(column_block) // panel
    packs_a = a_row == 1 and passes > 1 and spanned > (64 if passes >= 8 else 512) << 10
    # Narrow strips are taller, so that each is worth a call of the epilogue; and packed ones, to be whole vectors.
    is_doubled = packs_a and blocks.STRIP_ROWS % lanes != 0 and hint(rows) > 128
    strip_rows = blocks.STRIP_ROWS * max(1 + is_doubled, panel // (ceiling(hint(columns), lanes) * lanes))
    strips = blocks.C_BYTES // (strip_rows * column_block * itemsize)  # whole, as a tile stores spare rows too
    row_block = rows if is_whole else strips * strip_rows
    packs_b = b_column != 1 or (
        hint(rows) > 2 * blocks.STRIP_ROWS and abs(hint(depth_block * b_step)) * itemsize > 64 << 10
    )
    flat = is_flat(matmul, target)
    dense = flat or (
        is_whole and hint(columns) < lanes and columns < lanes
    )  # each row overwrites the padding of the last
    return Blocking(depth_block, row_block, columns if dense else column_block, strip_rows, packs_a, packs_b, flat)
