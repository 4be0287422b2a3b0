"""Writes the source of a fused kernel from its form, and the block of words that it reads."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jitgrad.backends.cpu import scatters
from jitgrad.backends.cpu.form import STRIDES, Form
from jitgrad.backends.passes import Pass, Writer, expression, plan_passes
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.symbolic import Symbolic, derived, integer
from jitgrad.lower.program import STORES, Access, Fused

_MOST_NESTED = 4  # more plain loops than these are written as one, since Python allows only 20 nested blocks


def as_word(value: np.generic) -> int:
    if type(value) is Symbolic:
        return integer(value) if value.dtype == np.int64 else derived(as_word, value)
    return int.from_bytes(value.tobytes().ljust(8, b"\0"), sys.byteorder, signed=True)


def words_of(fused: Fused, tile: Access | None = None) -> list[int]:
    """In the order that the source asks for them: operands, constants, then the bounds of the reduced axes."""
    words = []
    for buffer, offset, strides in [*fused.operands, tile] if tile else fused.operands:
        words += [buffer.number if buffer else 0, offset, *strides]
    words += map(as_word, fused.constants)
    return [*words, *fused.reduced, fused.chunk, *scatters.words_of(fused)]


class _Kernel:
    """In the source, `i` is an index, `x` an operand, `v` a step's value and `r` a running total. `s` is a step's
    memory on the stack, and `w` is one row's lane of a `v` that spans a block of rows."""

    def __init__(self, form: Form) -> None:
        self.weaves = {i: weave for weave in form.weaves for i in weave.steps}
        self.form, self.steps, self.write = form, form.steps, Writer()
        self.indices = [f"i{axis}" for axis in range(form.vector_axis + 1 if form.packed else form.rank)]
        self.finish = "across_lanes" if form.vector_axis >= form.kept_rank else "by_lane"
        self.computed: set[int] = set()
        self.edges = dict(zip([i for i, x in enumerate(form.steps) if x.op == "edge"], form.edges))
        self.crossed = [
            i for i, x in enumerate(form.steps) if x.op in ("load", "store") and form.spacings[x.operand] == "crossed"
        ]

    def loops(self, axes: Iterable[int]) -> list[str]:
        form = self.form

        def walk(axis: int) -> str:
            if axis == form.vector_axis and form.packed:
                return f"packs(axis{axis}, lanes={form.lanes}, row={form.window})"
            if axis == form.vector_axis and form.lanes > 1:
                return f"vectors(axis{axis}, lanes={form.lanes}, extent={form.extent!r}, together={form.together})"
            return f"unrolled({form.unrolled[axis]})" if axis in form.unrolled else f"each(axis{axis})"

        axes = [axis for axis in axes if axis < len(self.indices)]
        plain = list(itertools.takewhile(lambda axis: walk(axis).startswith("each"), axes))
        if len(plain) <= _MOST_NESTED:
            return [f"for i{axis} in {walk(axis)}" for axis in axes]
        indices, bounds = (", ".join(f"{name}{axis}" for axis in plain) for name in ("i", "axis"))
        return [f"for {indices} in nested({bounds})", *self.loops(axes[len(plain) :])]

    def reduced_loops(self, reductions: Iterable[int]) -> list[str]:
        """Float32 sums take the innermost in runs, if it is a plain loop."""
        loops, last = self.loops(range(self.form.kept_rank, self.form.rank)), self.form.rank - 1
        sums = "".join(f", r{i}" for i in reductions if self.steps[i][:2] == ("sum", "float32"))
        return [x.replace(f"each(axis{last})", f"runs(axis{last}{sums})") for x in loops] if sums else loops

    def blocks(self, name: str, axis: int) -> str:
        return f"for {name} in blocks(axis{axis}, lanes={self.form.lanes})"

    def by_row(self, i: int) -> bool:
        return self.form.blocked and not self.steps[i].inner and self.steps[i].op != "constant"

    def inner_name(self, i: int) -> str:
        return f"w{i}" if self.by_row(i) else f"v{i}"

    def arguments(self, i: int) -> list[str]:
        return [self.inner_name(arg) if self.steps[i].inner else f"v{arg}" for arg in self.steps[i].args]

    def statement(self, i: int) -> str:
        step, kept, args = self.steps[i], self.indices[: self.form.kept_rank], self.arguments(i)
        indices = self.indices if step.inner else [*kept[:-1], "rows"] if self.form.blocked else kept
        if step.operand in self.form.shared:  # which lets the compiler see that one load serves
            indices = ["first()" if axis in self.form.unrolled else x for axis, x in enumerate(indices)]
        at = ", ".join(indices)
        if step.op == "product":
            return f"v{i} = tile.load({at})"
        if step.operand < 0:
            value = expression(step.op, *args)
            return f"v{i} = cast({value}, {step.dtype!r})" if step.op == "copy" else f"v{i} = {value}"
        if i in self.crossed:
            return f"s{i}.set({args[0]}, {kept[-2]})" if args else f"v{i} = s{i}.get({kept[-2]})"
        if weave := self.weaves.get(i):
            first, kind = f"x{self.steps[weave.steps[0]].operand}", "woven" if weave.fills else "records"
            if step.op == "store":
                values = ", ".join(self.arguments(j)[0] for j in weave.steps)
                return f"{first}.store_{kind}({weave.shifts}, [{values}], {at})"
            names, picked = ", ".join(f"v{j}" for j in weave.steps), "".join(f", shift={x}" for x in args)
            return f"{names} = {first}.load_{kind}({weave.shifts}, {at}{picked})"
        if step.op == "scatter" and self.form.vector_axis >= self.form.kept_rank and self.form.lanes > 1:
            return f"scatter_in_turn(x{step.operand}, {', '.join([*args, at])})"
        call = f"x{step.operand}.{step.op}({', '.join([*args, at])})"
        return call if step.op in STORES else f"v{i} = {call}"

    def statements(self, numbers: Iterable[int]) -> None:
        """A weave is loaded for the first of its steps, and stored for the last."""
        woven: set[int] = set()
        for i in numbers:
            others = self.weaves[i].steps if i in self.weaves else ()
            if i in self.form.saved and i in self.computed:
                self.write(f"v{i} = s{i}.read(i{self.form.vector_axis})")
            elif self.steps[i].op != "constant":
                if i == max(others, default=i) if self.steps[i].op == "store" else i not in woven:
                    self.write(self.statement(i))
                    woven.update(others)
                if i in self.form.saved:
                    self.write(f"s{i}.write(v{i}, i{self.form.vector_axis})")
            self.computed.add(i)

    def declarations(self) -> None:
        form, write = self.form, self.write
        for step in self.steps:
            if step.is_access:
                kind = "positions" if step.op in ("iota", "edge") else "operand"
                write(f"x{step.operand} = frame.{kind}({step.dtype!r}, {form.rank}, {form.spacings[step.operand]!r})")
        write(*(f"x{i} = x{i}.alongside(x{first})" for i, first in form.alike if _is_stencil(form)))
        for dtype in (step.dtype for step in self.steps if step.op == "product"):
            write(f"tile = frame.tile({dtype!r}, {form.rank}, {form.spacings[-1]!r})")
        write(*(f"v{i} = frame.constant({x.dtype!r})" for i, x in enumerate(self.steps) if x.op == "constant"))
        for axis in range(form.rank):
            write(f"axis{axis} = frame.kept({axis})" if axis < form.kept_rank else f"axis{axis} = frame.reduced()")
        if form.chunked_axis >= 0:
            write(f"whole, chunk = axis{form.chunked_axis}, frame.word()")
        for i, step in enumerate(self.steps):
            if i in form.saved:
                write(f"s{i} = Tape(frame.scratch({step.dtype!r}, {form.saved.index(i)}, {len(form.saved)}))")
            elif i in self.crossed or (form.blocked and step.op in REDUCTIONS):
                write(f"s{i} = Square({step.dtype!r}, {form.lanes})")

    @contextmanager
    def each_row(self, current: Pass) -> Iterator[None]:
        """What is written inside runs for one row, and leaves its totals in `r`."""
        form, write, row = self.form, self.write, self.indices[self.form.kept_rank - 1]
        if not form.blocked:
            yield
            write(*(f"v{i} = r{i}.{self.finish}()" for i in current.reductions))
            return
        read = sorted(
            {arg for i in current.loop + current.reductions for arg in self.steps[i].args if self.by_row(arg)}
        )
        write(*(f"lanes{i} = Lanes(v{i})" for i in read))
        with write.block(f"for {row} in members(rows)"):
            write(*(f"w{i} = lanes{i}.get({row})" for i in read))
            yield
            write(*(f"s{i}.set(r{i}.by_lane(), {row})" for i in current.reductions))
        write(*(f"v{i} = s{i}.totals({self.steps[i].op!r})" for i in current.reductions))

    def chunk(self) -> None:
        if self.form.chunked_axis >= 0:
            self.write(f"axis{self.form.chunked_axis} = part(whole, i0, chunk)")

    def passes(self) -> None:
        form, steps, write = self.form, self.steps, self.write
        options = ", few=True" if form.blocked or form.window else ""
        blocks = [self.blocks("rows", form.kept_rank - 1)] if form.blocked else []
        with write.block(*self.loops(range(form.kept_rank - len(blocks)))):
            self.chunk()
            with write.block(*blocks):
                for current in plan_passes(steps, form.saved):
                    before, loop, reductions = current
                    self.statements(before)
                    if not (loop or reductions):
                        continue
                    write(*(f"s{i}.rewind()" for i in form.saved if i in loop))
                    with self.each_row(current):
                        for i in reductions:
                            write(f"r{i} = Total({steps[i].op!r}, {steps[i].dtype!r}, {form.lanes}{options})")
                        self.terms(loop, reductions)

    def terms(self, loop: Sequence[int], reductions: Sequence[int]) -> None:
        """The loops of one pass along the reduced axes."""
        included = [f"r{i}.include({self.inner_name(self.steps[i].args[0])}, {self.indices[-1]})" for i in reductions]
        if _is_stencil(self.form):
            return self.stencil(range(self.form.kept_rank, self.form.rank), loop, included)
        with self.write.block(*self.reduced_loops(reductions)):
            self.statements(loop)
            self.write(*included)

    def tiles(self) -> None:
        """One reduction for each place in a window of kept axes, all in one walk."""
        form, steps, write = self.form, self.steps, self.write
        (before, loop, reductions), (after, _, _) = plan_passes(steps)
        window = sorted(form.unrolled)
        place = ", ".join(f"i{axis}.place" for axis in window)
        with write.block(*self.loops(axis for axis in range(form.kept_rank) if axis not in window)):
            self.chunk()
            for i in reductions:
                write(f"r{i} = totals({form.window}, {steps[i].op!r}, {steps[i].dtype!r}, {form.lanes})")
            with write.block(*self.reduced_loops(reductions), *self.loops(window)):
                self.statements(before + loop)
                write(*(f"r{i}[{place}].include(v{steps[i].args[0]}, {self.indices[-1]})" for i in reductions))
            with write.block(*self.loops(window)):
                write(*(f"v{i} = r{i}[{place}].{self.finish}()" for i in reductions))
                self.statements(before + after)

    def stencil(self, axes: range, numbers: Sequence[int], ending: Iterable[str] = ()) -> None:
        """Loops whose tests of edges are constants in the interior, where the compiler drops what they rule out."""
        form, write, (*outer, column) = self.form, self.write, self.indices
        spacings = {i: STRIDES[str(form.spacings[self.steps[i].operand])] for i in numbers if i in self.edges}
        tests = (f"({self.edge(i, 'iota', [*outer, 'first()'])}, {stride})" for i, stride in spacings.items())
        walk = f"bordered(axis{form.vector_axis}, {form.lanes}, [{', '.join(tests)}])"
        stores = [i for i in numbers if self.steps[i].op == "store" and i not in self.weaves]
        with write.block(*self.loops(axes[:-1]), f"for {column}, inner_row, interior in {walk}"):
            for i in numbers:
                if i in spacings:
                    known = "interior" if spacings[i] else "inner_row"
                    write(f"v{i} = {known} or {self.edge(i, 'edge', self.indices)}")
                elif i not in stores:
                    self.statements([i])
            pairs = (f"(x{self.steps[i].operand}, v{self.steps[i].args[0]})" for i in stores)
            write(*ending, f"store_all([{', '.join(pairs)}], {', '.join(self.indices)})")

    def edge(self, i: int, method: str, indices: list[str]) -> str:
        """Leaving out the axes that it does not move along lets the compiler take it out of their loops."""
        at = ", ".join(x if moves else "first()" for x, moves in zip(indices, self.edges[i]))
        return f"x{self.steps[i].operand}.{method}({at})"

    def squares(self) -> None:
        """A map over squares of the last two axes, in which the crossed operands are transposed."""
        form, write, (*outer, row, column) = self.form, self.write, self.indices
        at = ", ".join([*outer, "rows", column])
        moves = [(self.steps[i].op, f"(x{self.steps[i].operand}, {at})", i) for i in self.crossed]
        squares = self.blocks("rows", form.rank - 2), self.blocks(column, form.rank - 1)
        with write.block(*self.loops(range(form.rank - 2)), *squares):
            write(*(f"s{i}.load_crossed{call}" for op, call, i in moves if op == "load"))
            with write.block(f"for {row} in members(rows)"):
                self.statements(plan_passes(self.steps)[0].before)
            write(*(f"s{i}.store_crossed{call}" for op, call, i in moves if op == "store"))

    def scatter_rows(self, rows: scatters.Rows) -> None:
        """Adds the rows that fall in the task's stripes."""
        steps, write, last, term = self.steps, self.write, self.form.vector_axis, self.indices[-1]
        row, listed = range(last + 1 - rows.rank, last + 1), [steps[i].args[-1] for i in rows.listed]
        positions, at = ", ".join(f"v{i}" for i in listed), ", ".join(self.indices)
        write(f"stripes = Stripes(frame, axis{last}, {len(listed)})", f"axis{last} = stripes.columns")
        with write.block(*self.loops(range(row.start)), f"for run in stripes.runs(axis{last + 1})"):
            write(*(f"i{axis} = first()" for axis in row))
            spacings = "".join(f", (x{operand}, {spacing!r})" for operand, spacing in rows.spacings)
            with write.block(f"for {term} in stripes.scanned(run{spacings})"):
                self.statements(scatters.needed(steps, listed))
                write(f"stripes.note({term}, {positions})")
            with write.block(f"for {term}, [{positions}], later in stripes.own()", *self.loops(row[:-1])):
                self.statements(i for i in rows.steady if i not in listed)
                with write.block(*self.loops([last])):
                    write(*(f"fetch(x{steps[i].operand}, later[{n}], {at})" for n, i in enumerate(rows.listed)))
                    self.statements(i for i in range(len(steps)) if i not in rows.steady)

    def scatter(self) -> None:
        """Adds whole rows in turn, which reads memory in order. Each element still gets its terms in index order."""
        last = self.form.kept_rank - 1
        with self.write.block(*self.loops([*range(last), *range(last + 1, self.form.rank), last])):
            self.statements(range(len(self.steps)))


def _is_stencil(form: Form) -> bool:
    edges = {form.spacings[step.operand] for step in form.steps if step.op == "edge"}
    is_run = form.lanes > 1 and form.vector_axis + 1 == form.rank and not (form.window or form.blocked or form.saved)
    return is_run and bool(edges) and edges <= {"repeated", "adjacent", "reversed"}


@functools.lru_cache(maxsize=4096)
def source_of(form: Form) -> str:
    """Python in the words of `native.frame` and `native.stack`."""
    kernel, across_rows = _Kernel(form), form.lanes > 1 and form.vector_axis < form.kept_rank
    with kernel.write.block("def kernel(frame)"):
        kernel.declarations()
        if kernel.crossed:
            kernel.squares()
        elif form.rows:
            kernel.scatter_rows(form.rows)
        elif _is_stencil(form) and form.kept_rank == form.rank:
            kernel.stencil(range(form.rank), plan_passes(form.steps)[0].before)
        elif form.shared:
            kernel.tiles()
        elif form.in_turn or (form.steps[-1].op == "scatter" and across_rows and "spread" not in form.spacings):
            kernel.scatter()
        else:
            kernel.passes()
    return str(kernel.write)
