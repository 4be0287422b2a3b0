"""The blocks of words that describe a convolution by Winograd's method to its kernels.

Each of the three arrays is a matrix of items by channels, of which every entry is a small square: a patch of the image,
a filter, or a tile of the result. Transformed, it is a matrix for each point. Vectors run along the channels.
"""

from typing import NamedTuple

from jitgrad.backends.cpu.winograd_matrices import Filtering
from jitgrad.graph.sizes import Shape, Size
from jitgrad.lower.convolutions import Windows
from jitgrad.lower.layout import ceiling

LINE = 16  # floats in a cache line
SPARE_ROWS = 8  # that a register tile may store


class Scheme(NamedTuple):
    """How a convolution is done, at each point a product of `rows` by `depth` by `columns`, a block at a time.

    | Product     | Left: items, channels | Right: items, channels | Result: items, channels |
    | convolution | patch: rows, depth    | filter: depth, columns | tile: rows, columns     |
    | gradient    | tile: depth, rows     | patch: depth, columns  | filter: rows, columns   |
    """

    is_gradient: bool
    filterings: tuple[Filtering, ...]  # for each axis
    windows: tuple[Windows, ...]
    filter_layout: tuple[Size, ...]  # its offset, and its strides down, across, along items and along channels
    lengths: Shape  # the rows, the depth and the columns
    blocks: Shape = ()  # of those
    stored: tuple[bool, bool] = False, False  # whether each operand is transformed beforehand, and not when needed
    parts: Size = 1  # of the depth, each with a result of its own

    def __str__(self) -> str:
        return " x ".join(f"F({x.outputs}, {x.taps})" for x in self.filterings if x.taps > 1)

    @property
    def points(self) -> int:
        return self.filterings[0].points * self.filterings[1].points

    @property
    def roles(self) -> tuple[str, str, str]:
        return ("tile", "patch", "filter") if self.is_gradient else ("patch", "filter", "tile")

    def of_side(self, side: int, sizes: Shape) -> tuple[Size, Size]:
        """Of the lengths or the blocks, those of the items and the channels of the left, the right or the result."""
        rows, depth, columns = sizes
        return [(depth, rows) if self.is_gradient else (rows, depth), (depth, columns), (rows, columns)][side]

    def point_floats(self, side: int, panel: int) -> Size:
        """The room for one point of a block. It is an odd number of lines, which spreads the points over a cache."""
        items, channels = self.of_side(side, self.blocks)
        floats = (items + SPARE_ROWS * (side == 2)) * (ceiling(channels, panel) * panel if side == 1 else channels)
        return (2 * ceiling(floats, 2 * LINE) + 1) * LINE

    def scratch_floats(self, panel: int) -> list[Size]:
        """For the left, the right, the result, and what is written outside it."""
        sides = enumerate((*self.stored, False))
        rooms = [0 if is_stored else self.points * self.point_floats(i, panel) for i, is_stored in sides]
        return [*rooms, self.blocks[2]]


class Side(NamedTuple):
    """One of the three arrays. Its words go on with an `Axis` for each of the two. Strides are in bytes."""

    code: int  # of its transform
    slot: int
    offset: int
    stride: int  # from image to image, or from item to item of filters
    lane_stride: int
    outside: int  # where a place beyond the image is read, or written in the scratch memory
    item_block: int
    channel_block: int
    block_slot: int  # or -1 for the scratch memory
    block_offset: int
    item_leap: int  # from block to block
    channel_leap: int
    point_stride: int  # within a block, as are the next two
    panel_stride: int
    pitch: int


class Axis(NamedTuple):
    """Square `i` starts at `start + i // dilation * leap + i % dilation`."""

    squares: int
    size: int  # of each
    start: int
    leap: int
    dilation: int
    limit: int  # the first place that is outside
    stride: int  # in bytes


class Job(NamedTuple):
    left: int  # the address of its `Side`
    right: int
    result: int
    points: int
    is_gradient: int
    repair: int  # a kernel
    step_down: int  # the convolution's strides
    step_across: int


class Piece(NamedTuple):
    """The box of a transform. It is one block, and each range leaves out its last."""

    first_item: int
    last_item: int
    first_channel: int
    last_channel: int


class Task(NamedTuple):
    first_row: int
    last_row: int
    first_column: int
    last_column: int
    first_step: int  # of the depth
    last_step: int
    shift: int  # of the result's items, for this part of the depth
