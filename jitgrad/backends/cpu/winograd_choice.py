"""Chooses, by cost, the float32 convolutions that go by Winograd's method, and their tiles and blocks.

Only shapes and the width of a vector enter into it, never the number of threads.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jitgrad.backends.cpu import target
from jitgrad.backends.cpu.winograd_blocks import Scheme
from jitgrad.backends.cpu.winograd_matrices import Filtering
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.routines import Routine
from jitgrad.graph.sizes import Shape, Size, c_strides, whole
from jitgrad.graph.symbolic import maximum, minimum, pin
from jitgrad.lower.convolutions import Convolution, Windows, as_convolution, in_memory
from jitgrad.lower.layout import ceiling

FLOAT = np.dtype(np.float32)
_MOST_TAPS, _MOST_POINTS = 16, 81  # bound the code of a transform
_LEAST_WORK = 1 << 24  # multiplications, below which the kernels are not worth compiling
_USUAL_POINTS = 36  # with fewer, blocks can be larger
_ROOM = 320 << 10  # floats of the scratch memory
_MOST_TASKS, _BLOCKS_OF_A_PART = 64, 8  # when a gradient's depth is cut into parts

# Costs for each element, in multiplications of a direct convolution.
_TRANSFORM, _FILTER_TRANSFORM = 11, 16  # at each point
_FILTER_COPY = 60  # which the direct product makes
_PASS = 16  # over the result, by what would have been its epilogue


def _flops(*shapes: Shape, scheme: Scheme) -> float:
    return 2 * scheme.points * math.prod(scheme.lengths)


Routine("winograd", flops=_flops)
Routine("winograd_transform")


def _rounded(length: Size, grain: int) -> Size:
    return ceiling(length, grain) * grain


def _filterings(windows: Windows) -> Iterator[tuple[Filtering, Size]]:
    """The ways to do one axis, each with its number of tiles."""
    taps, stride = pin(windows.taps), pin(windows.stride)
    for outputs in (4, 2) if taps > stride else (1,):
        yield Filtering(outputs, taps, stride), ceiling(windows.count, outputs * windows.dilation) * windows.dilation


def _cheapest(found: Convolution, lanes: int) -> tuple[tuple[Filtering, ...], Size] | None:
    """The filterings and the number of tiles, unless the direct product costs least."""
    batch, channels, outputs = found.image.shape[0], found.image.shape[-1], found.other.shape[-1]
    positions, taps = batch * math.prod(x.count for x in found.windows), math.prod(x.taps for x in found.windows)
    if positions * taps * channels * outputs < _LEAST_WORK:
        return None
    if any(x.taps > _MOST_TAPS or (x.stride > 1 and x.dilation > 1) for x in found.windows):
        return None
    inward, outward = _rounded(channels, lanes), _rounded(outputs, lanes)
    passes = _PASS * positions * (outward + (inward != channels) * inward)
    least, best = taps * channels * (positions * outward + _FILTER_COPY * outputs), None
    for (down, rows), (across, columns) in itertools.product(*map(_filterings, found.windows)):
        points, tiles = down.points * across.points, batch * rows * columns
        each = tiles * (inward * outward + _TRANSFORM * (inward + outward)) + _FILTER_TRANSFORM * inward * outward
        if points <= _MOST_POINTS and points * each + passes < least:
            least, best = points * each + passes, ((down, across), tiles)
    return best


def _wanted(scheme: Scheme, panel: int) -> tuple[list[int], tuple[bool, bool]]:
    """The largest blocks, and which operands are stored. The smaller is, while the other passes through the cache."""
    (rows, depth, columns), scale = scheme.lengths, min(4, ceiling(_USUAL_POINTS, scheme.points))
    if not scheme.is_gradient:
        if rows > columns:
            return [24 * scale, 256, 64], (False, True)
        return [66, 256 if rows > 48 else 64, panel], (True, False)
    return ([24, 128, 64], (False, True)) if depth <= 128 else ([32 * max(2, scale), 32 * scale, 64], (False, False))


def _even(length: Size, most: int, grain: int) -> Size:
    """The size of the fewest equal blocks."""
    return minimum(length, _rounded(ceiling(length, ceiling(length, most)), grain))


def _blocked(scheme: Scheme, lanes: int, panel: int) -> Scheme:
    """With blocks that fit the scratch memory, however many tiles there are."""
    most, stored = _wanted(scheme, panel)
    grains, tiles = ((lanes, 1, panel), 1) if scheme.is_gradient else ((6, lanes, panel), 0)
    while True:
        sizes = [n if i == tiles else _even(scheme.lengths[i], n, grains[i]) for i, n in enumerate(most)]
        if sum(scheme._replace(blocks=tuple(sizes), stored=stored).scratch_floats(panel)) <= _ROOM:
            break
        # The patches of a convolution are transformed again for each block of columns, once its depth is cut.
        weights = 1, 1 if scheme.is_gradient else 0.25, 1
        _, i = max((sizes[i] * weights[i], i) for i in range(3) if sizes[i] > grains[i])
        most[i] = _rounded(sizes[i] // 2, grains[i])
    sizes[tiles] = _even(scheme.lengths[tiles], most[tiles], grains[tiles])
    scheme = scheme._replace(blocks=tuple(sizes), stored=stored)
    rows, depth, columns = map(ceiling, scheme.lengths, sizes)
    if scheme.is_gradient:
        return scheme._replace(parts=maximum(1, minimum(depth // _BLOCKS_OF_A_PART, _MOST_TASKS // (rows * columns))))
    return scheme._replace(stored=(True, True)) if stored[1] and depth > 1 and columns > 2 else scheme


def _widened(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else build.place(build.constant(0, x.dtype, shape), x, whole(x.shape))


def _routine(name: str, inputs: list[Node], shape: Shape, **options: Scheme | int) -> Node:
    return build.items(build.routine(name, inputs, [(shape, FLOAT)], **options))[0]


def _product(scheme: Scheme, operands: list[Node], shape: Shape, lanes: int) -> Node:
    """The result, of this shape for each part."""
    panel = lanes * target.current().tile_vectors
    scheme = _blocked(scheme, lanes, panel)
    for side in itertools.compress(range(2), scheme.stored):
        count = math.prod(map(ceiling, scheme.of_side(side, scheme.lengths), scheme.of_side(side, scheme.blocks)))
        stored = count, scheme.points, scheme.point_floats(side, panel)
        operands.append(_routine("winograd_transform", [operands[side]], stored, scheme=scheme, side=side))
    return _routine("winograd", operands, (scheme.parts, *shape) if scheme.is_gradient else shape, scheme=scheme)


def suited(node: Node) -> Node | None:
    """The rule for a matmul. Channels are padded to whole vectors."""
    if node.dtype != FLOAT or not (found := as_convolution(node)):
        return None
    lanes = target.current().lanes(FLOAT.itemsize)
    if not (cheapest := _cheapest(found, lanes)):
        return None
    (filterings, tiles), (image, windows, order, other, is_gradient) = cheapest, found
    channels, outputs, taps = image.shape[-1], other.shape[-1], [x.taps for x in filterings]
    inward, outward = (pin(_rounded(n, lanes)) for n in (channels, outputs))
    image = _widened(image, (*image.shape[:-1], inward))
    if is_gradient:
        shape = outward, inward, *taps  # that of a layer's weights, which spares their update a transposition
        *strides, down, across = c_strides(shape)
        scheme = Scheme(True, filterings, windows, (0, down, across, *strides), (outward, tiles, inward))
        parts = _product(scheme, [_widened(other, (*other.shape[:-1], outward)), image], shape, lanes)
        total = build.slice_of(build.reduce("sum", parts, (0,)), whole((1, outputs, channels, *taps)))
        return build.reshape(build.transpose(total, (0, *((3, 4, 2)[i] for i in order), 1)), node.shape)
    weights, offset, layout = in_memory(_widened(other, (*taps, inward, outward)))
    scheme = Scheme(False, filterings, windows, (offset, *layout), (tiles, inward, outward))
    shape = image.shape[0], *(x.count for x in windows)
    result = _product(scheme, [image, weights], (*shape, outward), lanes)
    return build.reshape(build.slice_of(result, whole((*shape, outputs))), node.shape)
