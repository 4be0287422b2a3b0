"""Lists the memory that a large matmul needs next, for its tiles to prefetch a line at a time as they multiply.

Asked for all at once, those lines would hold up the arithmetic; and they lie in runs too short for the hardware's own
prefetchers.
"""

from typing import Any

from jitgrad.backends.cpu.blocks import QUEUE_BYTES, WORD, Product, Stream
from jitgrad.backends.cpu.native.intrinsics import native, reader, words
from jitgrad.backends.cpu.native.tiles import PACE, TILE_ROWS

LINE = 64

read_product, read_stream = reader(Product), reader(Stream)


def _enqueue(end: int, limit: int, start: int, down: int, rows: int, across: int, columns: int) -> int:
    """Adds the cache lines of a block to the list, if they lie in runs. Returns the list's new end."""
    if down < across:
        down, rows, across, columns = across, columns, down, rows
    if not 0 < across <= WORD or columns <= 0:
        return end
    for row in range(rows):
        first = start + row * down
        lines = min(((first & LINE - 1) + columns * across + LINE - 1) // LINE, (limit - end) // WORD)
        for line in range(lines):
            words(end)[line] = first + line * LINE
        end += lines * WORD
    return end


def lister(lanes: int, panel: int) -> Any:
    enqueue = native(_enqueue)

    def look_ahead(
        block: int, slots: int, box: int, queue: int, a: int, b: int, i0: int, j0: int, k: int, i: int
    ) -> None:
        """Fills the queue for the strip at row `i`, in the block at row `i0`, column `j0` and depth `k`."""
        p = read_product(block, 0)
        top, bottom, right = words(box)[0], words(box)[1], words(box)[3]
        i1, j1 = min(i0 + p.row_block, bottom), min(j0 + p.column_block, right)
        height, depth = min(p.strip_rows, i1 - i), min(p.depth_block, p.depth - k)
        end = listed = queue + LINE
        limit = queue + QUEUE_BYTES - WORD

        next_i, next_j, next_k = i0, j0, k + depth  # where the next block starts
        if next_k == p.depth:
            next_i, next_j, next_k = (i1, j0, 0) if i1 < bottom else (top, j1, 0)

        row, at = (i + height, k) if i + height < i1 else (next_i, next_k)
        rows, length = min(p.strip_rows, bottom - row), min(p.depth_block, p.depth - at)
        end = enqueue(end, limit, a + row * p.a_row + at * p.a_step, p.a_row, rows, p.a_step, length)

        # Each strip takes a share of the next block of `b`.
        down, rows = p.b_step, min(p.depth_block, p.depth - next_k)
        across, columns = p.b_column, min(p.column_block, right - next_j)
        if down < across:
            down, rows, across, columns = across, columns, down, rows
        low, high = rows * (i - i0) // (i1 - i0), rows * (i + height - i0) // (i1 - i0)
        first = b + next_k * p.b_step + next_j * p.b_column + low * down
        end = enqueue(end, limit, first, down, high - low, across, columns)

        for number in range(p.stream_count if k + depth == p.depth else 0):  # last, so that they are not evicted
            x = read_stream(p.streams, number)
            first = words(slots)[x.slot] + x.offset + i * x.row + j0 * x.column
            end = enqueue(end, limit, first, x.row, height, x.column, j1 - j0)

        words(end)[0] = queue
        steps = max((height + 1) // TILE_ROWS * ((j1 - j0 + lanes - 1) // panel) * depth, 1)
        words(queue)[0], words(queue)[1] = listed * PACE, min((end - listed) * PACE // steps, WORD * PACE)

    return native(look_ahead)
