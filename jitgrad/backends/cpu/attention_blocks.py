"""The blocks of words that describe attention to its kernels."""

from typing import NamedTuple

PITCH = 256  # the bytes in a row of a tile of scores, which is square
PADDING = 16  # features are padded to a multiple of this: whole vectors, and room for a register tile's spare rows


class Job(NamedTuple):
    """The words go on with `Sizes`, `Areas`, and the slot and two strides of each matrix. Strides are in bytes."""

    scale: int  # the bits of a float64
    causal: int
    group: int  # the number of queries, or in the backward pass of keys, that stay while the others pass by
    starts: int  # a table of the offset of each matrix of each head
    product: int
    pack: int


class Areas(NamedTuple):
    """Offsets in the work memory. A `_t` marks blocks that are transposed, so have a column for each query."""

    scores: int
    slopes: int
    bias: int
    statistics: int
    staging: int
    q_t: int
    totals_t: int  # of the output, or of the gradient of q
    k: int
    v: int
    q: int
    dout: int
    dout_t: int
    dk: int
    dv: int


class Task(NamedTuple):
    """A task's box. Each range leaves out its last."""

    first_head: int
    last_head: int
    first_query: int
    last_query: int
    first_key: int
    last_key: int
    for_queries: int = True  # whether it writes the gradient of q
    for_keys: int = True  # and those of k and v
    work: int = 0  # its own memory, if the thread's is too small
