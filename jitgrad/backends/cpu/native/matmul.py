"""The matmul: blocks for the caches around register tiles, with an epilogue on each strip while it is still near.

One kernel for each float width serves every shape and transpose. `a` is read where it lies, through its strides,
unless it runs down columns of a large array, and is then transposed a strip at a time.
`b` is copied into panels one tile wide, unless it already suits. `tuning.variant` names its few other forms.
"""

from collections.abc import Callable

import numpy as np

from jitgrad.backends.cpu.blocks import A_BYTES, B_BYTES, BOX_BYTES, C_BYTES, WORD, Product
from jitgrad.backends.cpu.native.intrinsics import invoke, reader, staged, words
from jitgrad.backends.cpu.native.streams import LINE, lister
from jitgrad.backends.cpu.native.tiles import GATHERED, packer, panel_product
from jitgrad.backends.cpu.target import Target

read_product = reader(Product)
PRODUCT_BYTES = WORD * len(Product._fields)
_PACKED_ROWS = 8


def matmul_kernel(target: Target, dtype_name: str, variant: str) -> Callable[[int, int, int, int], int]:
    dtype, gathered = np.dtype(dtype_name), variant in GATHERED
    size, lanes = dtype.itemsize, target.lanes(dtype.itemsize)
    panel = lanes * target.tile_vectors
    look_ahead = lister(lanes, panel) if variant == "streamed" else staged(lambda *words: None)
    pack = staged(packer(dtype, lanes, target.tile_vectors))
    multiply = staged(panel_product(dtype, lanes, target.tile_vectors, variant))

    def matmul(block: int, slots: int, box: int, scratch: int) -> int:
        p = read_product(block, 0)
        bounds, inner, batch_strides = words(box), words(scratch), words(block + PRODUCT_BYTES)
        packed_a = scratch + BOX_BYTES
        packed_b = packed_a + A_BYTES
        results = packed_b + B_BYTES
        queue = results + C_BYTES
        at = 2 * p.batch_rank
        top, bottom, left, right = bounds[at], bounds[at + 1], bounds[at + 2], bounds[at + 3]
        c_row = p.column_block * size
        panel_bytes = (p.depth_block + lanes - 1 & -lanes) * panel * size
        a_pitch = p.depth_block * size + LINE - 1 & -LINE | LINE  # an odd number of lines, so that rows share no set
        for axis in range(0, at, 2):
            inner[axis] = bounds[axis]
            if bounds[axis] == bounds[axis + 1]:  # the cut was made for a longer batch
                return 0
        while True:
            a, b = words(slots)[p.a_slot] + p.a_offset, words(slots)[p.b_slot] + p.b_offset
            for axis in range(0, at, 2):
                inner[axis + 1] = inner[axis] + 1
                a += inner[axis] * batch_strides[axis]
                b += inner[axis] * batch_strides[axis + 1]
            for j0 in range(left, right, p.column_block):
                j1 = min(j0 + p.column_block, right)
                unpacked = j0 if p.packs_b else j1  # the first column to copy
                if not p.packs_b and (j1 - j0) % lanes and p.b_column == size:  # or else it is in panels
                    unpacked -= (j1 - j0) % panel
                for i0 in range(top, bottom, p.row_block):
                    i1 = min(i0 + p.row_block, bottom)
                    for k in range(0, p.depth, p.depth_block):
                        depth = min(p.depth_block, p.depth - k)
                        corner = b + k * p.b_step
                        # Rows are copied a few at a time, so that they are read in runs which the hardware foresees.
                        run = _PACKED_ROWS if p.b_column == size else depth
                        for first in range(0, depth if unpacked < j1 else 0, run):
                            for j in range(unpacked, j1, panel):
                                width = min(panel, j1 - j)
                                pitch = (width + lanes - 1 & -lanes) * size
                                packed = packed_b + (j - j0) // panel * panel_bytes + first * pitch
                                side = corner + first * p.b_step + j * p.b_column
                                pack(packed, pitch, side, p.b_step, p.b_column, min(run, depth - first), width)
                        for i in range(i0, i1, p.strip_rows):
                            height = min(p.strip_rows, i1 - i)
                            strip, a_row, a_step = a + i * p.a_row + k * p.a_step, p.a_row, p.a_step
                            if gathered:
                                strip, a_row, a_step = a, a_row + i * WORD, a_step + k * WORD
                            elif p.packs_a:
                                pack(packed_a, a_pitch, strip, a_row, a_step, height, depth)
                                strip, a_row, a_step = packed_a, a_pitch, size
                            look_ahead(block, slots, box + at * WORD, queue, a, b, i0, j0, k, i)
                            c = results + (i - i0) * c_row * (p.depth_block < p.depth)
                            for j in range(j0, j1, panel):
                                width = min(panel, j1 - j)
                                side, b_step = corner + j * p.b_column, p.b_step
                                if j >= unpacked:
                                    side = packed_b + (j - j0) // panel * panel_bytes
                                    b_step = (width + lanes - 1 & -lanes) * size
                                into = c + (j - j0) * size
                                multiply(
                                    strip, a_row, a_step, height, side, b_step, width, into, c_row, depth, k, queue
                                )
                            if k + depth == p.depth:
                                inner[at], inner[at + 1], inner[at + 2], inner[at + 3] = i, i + height, j0, j1
                                if p.flat:
                                    inner[at], inner[at + 1], inner[at + 2], inner[at + 3] = (
                                        0,
                                        1,
                                        i * j1,
                                        (i + height) * j1,
                                    )
                                invoke(p.epilogue, p.epilogue_words, slots, scratch, c - i * c_row - j0 * size)
            axis = at - 2  # the next matrix of the batch
            while axis >= 0 and inner[axis + 1] == bounds[axis + 1]:
                inner[axis] = bounds[axis]
                axis -= 2
            if axis < 0:
                return 0
            inner[axis] += 1

    return matmul
