"""Chooses how a fused kernel walks its indices, and estimates what that costs.

A form holds no sizes, only a few classes of size on axes that cannot be the batch. So layers share kernels, and a new
batch size compiles nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitgrad.backends.cpu.blocks import TAPES_BYTES
from jitgrad.backends.cpu.scatters import Rows, needed, rows_of
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.cpu.weaving import Weave, weaves_of
from jitgrad.backends.passes import plan_passes
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.sizes import Size
from jitgrad.graph.symbolic import Symbolic, has_symbols, hint, pin
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import STORES, Access, Fused, Step

COLUMN_VECTORS = 2  # walked down wide columns together, which hides the latency of their totals
SHORT_ROW_VECTORS = 16
WINDOW_SIDE, WINDOW_VECTORS, WINDOW_CYCLES = 5, 4, 400  # what is unrolled; the last bounds the size of the code
SAVED_VECTORS, MOST_SAVED = 256, 4  # so many of a value that passes share stay in the nearest cache; and the values
MOST_CROSSED = 4
NARROW_ROW = 7  # of a scatter
NARROW_SHARE = 0.7  # a row that fills no more of its vectors is narrow
PACKED_SHARE = 0.85  # a pack of such rows fills at least so much
PACKED_REACH = 4  # and lies within so many times its width
TRIP_CYCLES = 200  # a longer trip has work enough to overlap, and is slow to compile

# Those that need no hardware gather.
STRIDES = {"repeated": 0, "adjacent": 1, "reversed": -1, "alternate": 2, "every third": 3, "every fourth": 4}
Spacing = str | tuple[int, ...]
_SPACINGS = {stride: name for name, stride in STRIDES.items()}

_CYCLES_PER_VECTOR = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log1p", "tanh", "sinh", "cosh", "gather", "scatter"), 12.0),
    **dict.fromkeys(("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "cbrt", "hypot", "fmod"), 12.0),
    **dict.fromkeys(("quotient", "mills_ratio"), 12.0),
    **dict.fromkeys(("power", "arcsinh", "arccosh", "arctanh", "erf", "erfc", "threefry"), 30.0),
    **dict.fromkeys(("gammaln", "digamma"), 50.0),
    **dict.fromkeys(("zeta", "gcd"), 200.0),
    **dict.fromkeys(("divide", "sqrt", "ldexp", "nextafter"), 4.0),
    **dict.fromkeys(("load", "masked_load", "store", *REDUCTIONS), 1.5),
    "constant": 0.0,
}
_CYCLES_EXTERNAL = 1500.0
_CYCLES_WORTH_SAVING = 4
_CYCLES_ACROSS_LANES, _CYCLES_ACROSS_A_BLOCK = 20, 4  # for each row
_CYCLES_CROSSED = 4


class Form(NamedTuple):
    """All that decides a fused kernel's source."""

    steps: tuple[Step, ...]
    kept_rank: int
    rank: int
    chunked_axis: int
    vector_axis: int
    lanes: int
    # Each operand along its vectors: one of `STRIDES`, or `spread`, or `crossed`: spread, but adjacent along the
    # axis before, so that a square of it can be transposed. Along a pack, it is `repeated` or its strides.
    spacings: tuple[Spacing, ...]
    blocked: bool = False  # short rows go in blocks, and what is one value for a row is a vector for the block
    window: tuple[int, ...] = ()  # the lengths of the innermost loops that are unrolled, vectors aside
    extent: str = "any"  # of the vector axis: or `part` of a vector, `one`, or `whole` vectors
    together: int = 1  # the vectors in each trip, whose chains of arithmetic overlap
    saved: tuple[int, ...] = ()  # the steps that later passes read back instead of computing
    packed: bool = False  # the window's axes lie within a vector, at several positions of the vector axis
    shared: tuple[int, ...] = ()  # if the window is of kept axes, the operands that stay put along it
    edges: tuple[tuple[bool, ...], ...] = ()  # for each `edge` step, whether it moves along each axis
    alike: tuple[tuple[int, int], ...] = ()  # of a stencil, each array, and the first that has the same strides
    rows: Rows | None = None  # of a scatter of whole rows
    in_turn: bool = False  # a scatter adds one row after another, and its window is a row
    weaves: tuple[Weave, ...] = ()

    @property
    def unrolled(self) -> dict[int, int]:
        """The length of each unrolled axis."""
        rank = self.kept_rank if self.shared or self.in_turn else self.rank
        axes = [axis for axis in range(rank) if axis != self.vector_axis]
        return dict(zip(reversed(axes), reversed(self.window)))


def is_external(step: Step) -> bool:
    return step.op in PRIMITIVES and PRIMITIVES[step.op].external


def cycles_of_step(step: Step) -> float:
    return _CYCLES_EXTERNAL if is_external(step) else _CYCLES_PER_VECTOR.get(step.op, 0.4)


def _is_narrow(length: int, lanes: int) -> bool:
    return length <= NARROW_SHARE * ceiling(length, lanes) * lanes


def _vector_axis(fused: Fused, lanes: int) -> int:
    """The last kept axis or the last reduced one, whichever has more operands adjacent along it and is not narrow."""
    last_kept = len(fused.kept) - 1
    if not fused.reduced or rows_of(fused):
        return last_kept
    if fused.kept[-1] == 1:
        return last_kept + len(fused.reduced)
    moving = [fused.operands[step.operand] for step in fused.steps if step.inner and step.operand >= 0]
    last, length = last_kept + len(fused.reduced), fused.reduced[-1]
    narrow = length <= WINDOW_SIDE and _is_narrow(length, lanes) and not _may_be_batch(fused, last)
    longer = narrow and (_may_be_batch(fused, last_kept) or fused.kept[-1] > length)
    if longer and all(_spacing(x, last_kept) != "spread" for x in moving):
        return last_kept  # shuffles cost less than idle lanes
    return min((last, last_kept), key=lambda axis: sum(x.strides[axis] not in (0, 1) for x in moving))


def _may_be_batch(fused: Fused, axis: int, size: Callable[[Size], Size] = abs) -> bool:
    """Whether the axis is outermost in the largest operand that moves along it."""
    shape = list(map(size, fused.kept + fused.reduced))
    moving = [list(map(size, x.strides)) for x in fused.operands if x.strides[axis]]
    if len(answers := {strides[axis] == max(strides) for strides in moving}) < 2:
        return all(answers)
    strides = max(moving, key=lambda strides: math.prod(n for n, stride in zip(shape, strides) if stride))
    return strides[axis] == max(strides)


def _spacing(operand: Access, axis: int) -> Spacing:
    stride = operand.strides[axis]
    return _SPACINGS[pin(stride)] if min(_SPACINGS) <= stride <= max(_SPACINGS) else "spread"


def _saved(steps: tuple[Step, ...]) -> tuple[int, ...]:
    def repeated(candidates: list[int], saved: list[int]) -> list[int]:
        passes = plan_passes(steps, saved)
        return [i for i in candidates if sum(i in each.loop for each in passes) > 1]

    costly = repeated([i for i, step in enumerate(steps) if cycles_of_step(step) >= _CYCLES_WORTH_SAVING], [])
    return tuple(repeated(costly, costly)[:MOST_SAVED])  # one that only feeds another need not be saved


def _most_saved_vectors(form: Form, saved: tuple[int, ...]) -> int:
    """Along a row, a function such as `exp` is worth fetching from a farther cache too."""
    steps = [form.steps[i] for i in saved]
    if form.vector_axis < form.kept_rank or min(map(cycles_of_step, steps)) <= _CYCLES_WORTH_SAVING:
        return SAVED_VECTORS
    return TAPES_BYTES // len(saved) // (form.lanes * max(np.dtype(step.dtype).itemsize for step in steps))


def _extent(length: int, lanes: int) -> str:
    if type(length) is Symbolic:
        return "any"
    return "part" if length < lanes else "one" if length == lanes else "any" if length % lanes else "whole"


def _together(form: Form, target: Target) -> int:
    """A light reduction waits on its total, and a function such as `exp` on its own long chain."""
    waits = form.rank > form.kept_rank or any(
        cycles_of_step(x) > _CYCLES_WORTH_SAVING and x.operand < 0 for x in form.steps
    )
    work = sum(map(cycles_of_step, form.steps))
    if not waits or "spread" in form.spacings or 2 * work > TRIP_CYCLES:
        return 1
    return target.tile_vectors if 4 * work <= TRIP_CYCLES else 2


def _is_fixed(fused: Fused, axis: int) -> bool:
    """Whether a form may depend on a kept axis' length. The bands of a loop cut the first axis anywhere."""
    return axis > 0 and type(fused.kept[axis]) is int and not _may_be_batch(fused, axis, lambda n: abs(hint(n)))


def _windowed(fused: Fused, form: Form, window: tuple[int, ...]) -> Form | None:
    """The form with these loops unrolled, and a few vectors of channels too, if the code stays small."""
    if any(length > WINDOW_SIDE for length in window):
        return None
    window = tuple(map(pin, window))
    work = math.prod(window) * sum(cycles_of_step(step) for step in fused.steps if step.inner or not fused.reduced)
    if work > WINDOW_CYCLES:
        return None
    form, length = form._replace(window=window), fused.kept[-1]
    if not _is_fixed(fused, form.vector_axis):
        return form
    if length == 2 * form.lanes and 2 * work <= WINDOW_CYCLES and not form.saved:
        return form._replace(lanes=length, extent="one")
    return form._replace(extent=_extent(length, form.lanes))


def _run_form(fused: Fused, form: Form, target: Target) -> Form:
    """A map that is a plain run along each row."""
    # A matmul may join rows that are not whole vectors of its own dtype.
    products = {target.lanes(np.dtype(step.dtype).itemsize) for step in fused.steps if step.op == "product"}
    if {form.lanes, *products} == {fused.kept[-1]} and _is_fixed(fused, form.vector_axis):
        return form._replace(extent="one")
    return form._replace(together=_together(form, target))


def _packed(form: Form, target: Target, operands: list[Access], rows: float) -> Form | None:
    """Several rows in each vector, if every operand has their elements close together."""
    axis, size = form.vector_axis, math.prod(form.window)
    most = target.tile_vectors if 4 * sum(map(cycles_of_step, form.steps)) <= TRIP_CYCLES else 2
    widths = [form.lanes * n for n in (1, 2, 4) if _together(form._replace(spacings=()), target) <= n <= most]
    lanes = next((n for n in widths if n - n % size >= PACKED_SHARE * n), 0)
    corner, strides = np.subtract((lanes // size, *form.window), 1), [x.strides[axis:] for x in operands]
    if not lanes or rows < lanes // size or any(map(has_symbols, strides)):
        return None
    if np.min(strides) < 0 or max(strides @ corner) >= PACKED_REACH * lanes:
        return None
    return form._replace(lanes=lanes, spacings=tuple(x if any(x) else "repeated" for x in strides), packed=True)


def _narrow_form(fused: Fused, form: Form, target: Target, operands: list[Access], count: int) -> Form | None:
    """If the last few axes would leave most lanes idle, vectors run along the axis before them."""
    axis, row = form.vector_axis - count, fused.kept[-count:]
    if axis < 0 or has_symbols(row) or not _is_narrow(row[-1], form.lanes):
        return None
    if any(x.op in ("put", "gather") for x in fused.steps) or not all(
        _is_fixed(fused, i + 1) for i in range(axis, form.rank - 1)
    ):
        return None
    rows = fused.kept[axis] if _is_fixed(fused, axis) else math.inf
    form = form._replace(vector_axis=axis, window=row, spacings=tuple(_spacing(x, axis) for x in operands))
    small = count == 1 and row[0] <= WINDOW_VECTORS and row[0] * sum(map(cycles_of_step, fused.steps)) <= WINDOW_CYCLES
    unrolls = small and rows >= form.lanes and "spread" not in form.spacings
    return _packed(form, target, operands, rows) or (form if unrolls else None)


def _epilogue_form(fused: Fused, form: Form, target: Target, tile: Access) -> Form:
    """Threads may cut rows of more than a vector, and the matmul itself joins rows that follow each other."""
    columns = fused.kept[-1]
    apart = hint(columns) < form.lanes and any(x.strides[-2] != columns * x.strides[-1] for x in fused.operands)
    return (apart and _narrow_form(fused, form, target, [*fused.operands, tile], 1)) or _run_form(fused, form, target)


def _map_form(fused: Fused, form: Form, target: Target) -> Form:
    if any(step.op == "put" for step in fused.steps):
        return form  # of two writes to one place, the later must stay later
    for count in (2, 1):
        if narrow := _narrow_form(fused, form, target, fused.operands, count):
            return narrow
    crossed = [
        step.operand
        for step in fused.steps
        if step.op in ("load", "store")
        and form.spacings[step.operand] == "spread"
        and fused.operands[step.operand].strides[-2:-1] == (1,)
        and target.lanes(np.dtype(step.dtype).itemsize) == form.lanes
    ][:MOST_CROSSED]
    spacings = tuple("crossed" if i in crossed else x for i, x in enumerate(form.spacings))
    if crossed:
        return form._replace(spacings=spacings)
    for count in (2, 1):
        fixed = all(_is_fixed(fused, form.vector_axis - i) for i in range(count + 1))
        brief = fixed and fused.kept[-1] <= WINDOW_VECTORS * form.lanes  # longer rows repay the loops around them
        if brief and (windowed := _windowed(fused, form, fused.kept[-1 - count : -1])):
            return windowed
    return _run_form(fused, form, target)


def _tiled(fused: Fused, form: Form, target: Target, count: int) -> Form | None:
    """The last few kept axes go inside the reduction, if they are short and some operand is the same all along them.

    So the gradient of a small filter walks its data once, and not once for each tap.
    """
    axes = [axis for axis in range(form.kept_rank) if axis != form.vector_axis][-count:]
    window, passes = tuple(fused.kept[axis] for axis in axes), plan_passes(fused.steps)
    if len(axes) < count or 0 in axes or "spread" in form.spacings:
        return None
    loop = [fused.steps[i] for i in passes[0].loop]
    loads = [fused.operands[step.operand] for step in loop if step.op == "load"]
    shared = tuple(i for i, x in enumerate(fused.operands) if x in loads and not any(x.strides[axis] for axis in axes))
    if not shared or len(passes) != 2 or any(step.op in STORES for step in loop):
        return None
    # Down columns the totals are widened only between runs, and so take one register each.
    most = target.registers // 2 + 1 if form.vector_axis < form.kept_rank else target.registers // 3
    if math.prod(window) * len(passes[0].reductions) > most or any(_may_be_batch(fused, i) for i in axes):
        return None
    window = tuple(map(pin, window))
    is_short = math.prod(window) * sum(map(cycles_of_step, fused.steps)) <= WINDOW_CYCLES
    return form._replace(window=window, shared=shared) if is_short else None


def _reduction_form(fused: Fused, form: Form, target: Target) -> Form:
    along_rows, length = form.vector_axis >= form.kept_rank, (fused.kept + fused.reduced)[form.vector_axis]
    if along_rows and fused.steps[-1].op == "scatter":
        return form
    bounded = not fused.chunk and not any(_may_be_batch(fused, axis) for axis in range(form.kept_rank, form.rank))
    trips = math.prod(fused.reduced[:-1]) * ceiling(fused.reduced[-1], form.lanes if along_rows else 1)
    if bounded and (saved := _saved(fused.steps)) and trips <= _most_saved_vectors(form, saved):
        form = form._replace(saved=saved)
    if not bounded or trips > SHORT_ROW_VECTORS:
        for count in (2, 1):
            if tiled := _tiled(fused, form, target, count):
                return tiled
    if along_rows:
        if not bounded or trips > SHORT_ROW_VECTORS or fused.kept[-1] == 1:
            return form._replace(together=_together(form, target))
        outer = {step.operand for step in fused.steps if not step.inner and step.op != "constant"}
        axes = [form.kept_rank - 1 if i in outer else form.vector_axis for i in range(len(fused.operands))]
        spacings = tuple(map(_spacing, fused.operands, axes))
        form = form._replace(blocked=True, spacings=spacings)
        work = sum(cycles_of_step(step) for step in fused.steps if step.inner)
        if type(length) is int and (count := ceiling(length, form.lanes)) <= min(WINDOW_VECTORS, TRIP_CYCLES / work):
            form, length = form._replace(together=count), length - (count - 1) * form.lanes
        return form._replace(extent=_extent(length, form.lanes))
    if bounded and (windowed := _windowed(fused, form, fused.reduced)):
        return windowed
    if "spread" not in form.spacings and hint(length) >= 4 * COLUMN_VECTORS * form.lanes:
        return form._replace(lanes=form.lanes * COLUMN_VECTORS)
    return form


def _scatter_form(fused: Fused, form: Form, rows: Rows) -> Form:
    """A row of a few whole vectors needs no loop, which would cost more than the row."""
    steps = [form.steps[i] for i in needed(form.steps, [form.steps[i].args[-1] for i in rows.listed])]
    spacings = tuple((x.operand, _spacing(fused.operands[x.operand], form.rank - 1)) for x in steps if x.is_access)
    form = form._replace(rows=rows._replace(spacings=spacings))
    length, work = fused.kept[-1], sum(map(cycles_of_step, form.steps))
    widths = [form.lanes * n // 2 for n in (1, 2, 4, 8, 16) if n <= 2 or n * work <= 4 * WINDOW_CYCLES]
    if type(length) is int and length in widths:
        return form._replace(lanes=length, extent="one")
    return form._replace(lanes=form.lanes // 2 if 2 * length <= form.lanes else form.lanes)


def _scatters_narrow_rows(fused: Fused) -> bool:
    """Those go element by element, since a masked store holds up every later load that comes near it."""
    is_row = fused.steps[-1].op == "scatter" and fused.reduced and fused.operands[-1].strides[len(fused.kept) - 1] == 1
    return bool(is_row and type(fused.kept[-1]) is int and 1 < fused.kept[-1] <= NARROW_ROW)


def _woven(fused: Fused, form: Form) -> Form:
    row = form.window if form.packed else ()
    if form.lanes % math.prod(row) or "crossed" in form.spacings:
        return form

    def strides(spacing: Spacing) -> tuple[int, ...] | None:
        if not isinstance(spacing, str):
            return spacing
        return None if form.packed else (STRIDES[spacing],) if spacing in STRIDES else ()

    return form._replace(
        weaves=weaves_of(fused, list(map(strides, form.spacings)), (form.lanes // math.prod(row), *row))
    )


def _alike(fused: Fused) -> tuple[tuple[int, int], ...]:
    arrays = {i: x.strides for i, x in enumerate(fused.operands) if x.buffer}
    return tuple([(i, next(j for j in arrays if arrays[j] == strides)) for i, strides in arrays.items()])


def form_of(fused: Fused, target: Target, tile: Access | None = None) -> Form:
    """With a tile, the kernel is a matmul's epilogue."""
    dtypes = {step.dtype for step in fused.steps}
    itemsize = 8 if "float64" in dtypes or ("int64" in dtypes and "float32" not in dtypes) else 4
    axis, shape = _vector_axis(fused, target.lanes(itemsize)), fused.kept + fused.reduced
    spacings = tuple(_spacing(x, axis) for x in ([*fused.operands, tile] if tile else fused.operands))
    lanes = 1 if shape[axis] == 1 else target.lanes(itemsize)
    chunked_axis = len(fused.kept) + fused.chunked_axis if fused.chunk else -1
    form = Form(fused.steps, len(fused.kept), len(shape), chunked_axis, axis, lanes, spacings)
    edges = [fused.operands[step.operand] for step in fused.steps if step.op == "edge"]
    form = form._replace(edges=tuple([tuple(map(bool, x.strides)) for x in edges]))
    form = form._replace(alike=_alike(fused)) if edges else form
    if lanes == 1:
        return form
    if _scatters_narrow_rows(fused):
        form = form._replace(vector_axis=form.rank - 1, lanes=1, spacings=("spread",) * len(spacings))
        return form._replace(window=fused.kept[-1:], in_turn=True)
    if rows := rows_of(fused):
        return _scatter_form(fused, form, rows)
    if tile:
        return _epilogue_form(fused, form, target, tile)
    return _woven(fused, (_reduction_form if fused.reduced else _map_form)(fused, form, target))


def grains_of(form: Form) -> tuple[int, ...]:
    """Threads may cut each kept axis only at multiples of these."""
    grains = {**form.unrolled, form.vector_axis: max(16, form.lanes)}
    return tuple(grains.get(axis, 1) for axis in range(form.kept_rank))


def cycles_of(fused: Fused, form: Form) -> float:
    """A rough time on one thread."""
    length = (fused.kept + fused.reduced)[form.vector_axis]
    vectors = fused.size / length * ceiling(length, min(form.lanes, 16))
    each = sum(cycles_of_step(step) for step in fused.steps if step.inner or not fused.reduced)
    each += form.lanes * form.spacings.count("spread") * (not fused.reduced)
    each += form.lanes * (fused.steps[-1].op == "scatter" and form.vector_axis >= form.kept_rank)
    each += _CYCLES_CROSSED * form.spacings.count("crossed")
    reductions = sum(step.op in REDUCTIONS for step in fused.steps)
    rows = math.prod(fused.kept) if form.vector_axis >= form.kept_rank else 0
    across = _CYCLES_ACROSS_A_BLOCK if form.blocked else _CYCLES_ACROSS_LANES
    return vectors * (each + reductions) + rows * reductions * across
