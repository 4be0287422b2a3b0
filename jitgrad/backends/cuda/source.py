"""Writes the source of each instruction's kernel, and gathers its arguments.

Sizes, strides and constants are arguments, so layers and batch sizes share kernels. Every load and store takes a
condition, and all threads run every line, so none misses a barrier.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jitgrad.backends.cuda import tuning
from jitgrad.backends.cuda.launch import Kernel, Launch
from jitgrad.backends.cuda.mailbox import WORD
from jitgrad.backends.passes import Writer, expression, plan_passes
from jitgrad.graph.elementwise import REDUCTIONS, neutral
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import STORES, Access, Buffer, Fused, Matmul


class Place(NamedTuple):
    """Where a buffer starts: at `address`, plus the word at `base` if that is not zero. Arguments and results move
    from call to call, while a graph's parameters are fixed, so they are found through a table."""

    base: int
    address: int


Locate = Callable[[Buffer], Place]


def place_of(access: Access, locate: Locate) -> Place:
    """Where an access starts."""
    base, address = locate(access.memory)
    return Place(base, address + access.offset * access.itemsize)


def address_of(access: Access, locate: Locate) -> int:
    """Where an access starts, in a buffer that does not move."""
    base, address = place_of(access, locate)
    assert not base
    return address


class _Source(Writer):
    """A kernel's body, and the parameters that it has asked for."""

    def __init__(self, fused: Fused, locate: Locate, halt: int) -> None:
        super().__init__()
        self.fused, self.steps, self.locate = fused, fused.steps, locate
        self.parameters: dict[str, np.generic] = {}
        self.functions: list[str] = []
        self("t = thread_number()")
        self.allowed = " & allowed" if halt else ""
        if halt:
            self(f"allowed = word_at({self.word('halt', halt)}) == 0")
        for i, step in enumerate(self.steps):
            if step.op == "constant":
                self.parameters[f"v{i}"] = fused.constants[step.operand]
            elif step.operand >= 0:
                self.start(f"x{step.operand}", fused.operands[step.operand])

    def word(self, name: str, value: int) -> str:
        self.parameters[name] = np.int64(value)
        return name

    def start(self, name: str, access: Access) -> None:
        if access.buffer is None:
            self.word(name, access.offset)
            return
        base, address = place_of(access, self.locate)
        self(f"{name} = word_at({self.word(f'{name}_base', base)}) + {self.word(f'{name}_start', address)}")

    def address(self, name: str, access: Access, rank: int) -> str:
        size = access.itemsize if access.buffer else 1
        terms = [
            f" + i{axis} * {size if stride == 1 else self.word(f'{name}_stride{axis}', stride * size)}"
            for axis, stride in enumerate(access.strides[:rank])
            if stride
        ]
        return name + "".join(terms)

    def unravel(self, flat: str, axes: Sequence[int], shape: Sequence[int]) -> None:
        for axis in reversed(axes[1:]):
            self(f"{flat}, i{axis} = divided({flat}, {self.word(f'n{axis}', shape[axis])})")
        self(*(f"i{axis} = {flat}" for axis in axes[:1]))

    def value(self, i: int, live: str) -> str:
        """The source of a step: an expression, or a statement for a store."""
        step, args = self.steps[i], [f"v{arg}" for arg in self.steps[i].args]
        kind = np.dtype(step.dtype)
        if step.op == "product":
            return "product"
        if step.op == "multiply" and kind.kind == "f":
            return f"unfused_product({', '.join(args)})"
        if step.operand < 0:
            return f"as_{step.dtype}({expression(step.op, *args)})"
        access = self.fused.operands[step.operand]
        address = self.address(f"x{step.operand}", access, len(access.strides))
        if step.op in ("gather", "put", "scatter"):
            address += f" + {args[-1]} * {kind.itemsize}"
        if step.op == "scatter":  # no two threads have one place, and a negative place is none
            live = f"{live} & ({args[-1]} >= 0)"
            args[0] = f"as_{step.dtype}(load_{step.dtype}({address}, {live}) + {args[0]})"
        if step.op in STORES:
            return f"store({address}, {args[0]}, {live}{self.allowed})"
        return address if step.op == "iota" else f"load_{step.dtype}({address}, {live})"

    def statements(self, numbers: Iterable[int], reads: str, writes: str, loaded: Sequence[int] = ()) -> None:
        """`reads` and `writes` are the conditions of loads and stores."""
        for i in numbers:
            if self.steps[i].op in STORES:
                self(self.value(i, writes))
            elif self.steps[i].op != "constant":
                self(f"v{i} = held{i}[u]" if i in loaded else f"v{i} = {self.value(i, reads)}")

    def loads(self, numbers: Iterable[int]) -> list[int]:
        return [i for i in numbers if self.steps[i].op == "load"]

    def reserve(self, loads: list[int], unroll: int) -> None:
        self(*(f"held{i} = cuda.local.array({unroll}, {self.steps[i].dtype})" for i in loads))

    def preload(self, loads: list[int], unroll: int, position: Callable[[], None]) -> None:
        """Starts all of a thread's loads together, so that it waits for memory once."""
        if loads:
            with self.block(f"for u in range({unroll})"):
                position()
                self(*(f"held{i}[u] = {self.value(i, 'live')}" for i in loads))

    def each(self, unroll: int, position: Callable[[], None], between: str = "", product: str = "") -> None:
        """Every step at each of a thread's positions. The statement `between` overlaps the wait for the loads."""
        numbers = sorted(range(len(self.steps)), key=lambda i: self.steps[i].op in STORES)
        loads = self.loads(numbers)
        self.reserve(loads, unroll)
        self.preload(loads, unroll, position)
        self(*filter(None, [between]))
        with self.block(f"for u in range({unroll})"):
            position()
            self(*filter(None, [product]))
            self.statements(numbers, "live", "live", loads)

    def launch(self, blocks: int, threads: int, cluster: int = 1, resident: int = 1) -> Launch:
        """Registers are limited so that `resident` blocks fit on a multiprocessor."""
        body = "".join(f"    {line}\n" for line in str(self).splitlines())
        text = "".join(self.functions) + f"def kernel({', '.join(self.parameters)}):\n{body}"
        arguments = tuple(self.parameters.values())
        kernel = Kernel(text, tuple(x.dtype.name for x in arguments), max(threads * resident, tuning.BLOCK), cluster)
        return Launch(kernel, blocks, threads, arguments)


def _map(write: _Source) -> Launch:
    shape = write.fused.kept + write.fused.reduced
    grid = tuning.map_grid(math.prod(shape))

    def position() -> None:
        write(f"flat = (block_number() * {grid.unroll} + u) * block_size() + t")
        write(f"live = flat < {write.word('size', math.prod(shape))}")
        write.unravel("flat", range(len(shape)), shape)

    write.each(grid.unroll, position)
    return write.launch(grid.blocks, grid.threads)


class _Reduction:
    """A team of threads takes each row, and combines its totals by warp shuffles and shared memory."""

    def __init__(self, write: _Source, largest_cluster: int) -> None:
        self.write, fused = write, write.fused
        self.shape, self.rank = [*fused.kept, *fused.reduced], len(fused.kept)
        if fused.chunk:
            self.shape[self.rank + fused.chunked_axis] = fused.chunk
        self.length, self.passes = math.prod(self.shape[self.rank :]), plan_passes(fused.steps)
        self.grid = grid = tuning.reduce_grid(fused, self.length, len(self.passes) - 1, largest_cluster)
        self.loads = write.loads(i for i, step in enumerate(fused.steps) if step.inner)
        bits = {"low": grid.low, "high": grid.high}
        self.bits = ", ".join(str(n) if grid.specialised else write.word(name, n) for name, n in bits.items())

    def _position(self) -> None:
        write, fused = self.write, self.write.fused
        start = "" if self.grid.cached else "start + "
        write(f"flat, live = {start}member + u * team, (u < {self.grid.certain}) | (u * team < room)")
        write.unravel("flat", range(self.rank, len(self.shape)), self.shape)
        if fused.chunk:
            index, whole = f"i{self.rank + fused.chunked_axis}", write.word("whole", fused.reduced[fused.chunked_axis])
            write(f"{index} += i0 * {write.word('chunk', fused.chunk)}", f"live &= {index} < {whole}")

    def _pass(self, before: list[int], loop: list[int], reductions: list[int]) -> None:
        write, grid, steps = self.write, self.grid, self.write.steps
        write.statements(before, "True", "leads")
        for i in reductions:
            write.parameters[f"neutral{i}"] = neutral(steps[i].op, np.dtype(steps[i].dtype))
            combined = f"as_{steps[i].dtype}({expression(steps[i].op, 'a', 'b')})"
            write.functions.append(f"@device_function\ndef combine{i}(a, b):\n    return {combined}\n\n")
            write(f"total{i} = neutral{i}")
        if not loop and not reductions:
            return
        with write.block(*([] if grid.cached else [f"for start in range(0, length, team * {grid.unroll})"])):
            if not grid.cached:
                write("room = narrowed(left - start)")
                write.preload(write.loads(loop), grid.unroll, self._position)
            with write.block(f"for u in range({grid.unroll})"):
                self._position()
                write.statements(loop, "live", "live & row_live", self.loads)
                for i in reductions:
                    write(f"total{i} = combine{i}(total{i}, where(live, v{steps[i].args[0]}, neutral{i}))")
        for i in reductions:
            write(f"v{i} = team_total(combine{i}, total{i}, neutral{i}, shared_{steps[i].dtype}, {self.bits})")
            if grid.cluster > 1:
                write(f"v{i} = cluster_total(combine{i}, v{i}, neutral{i}, {grid.cluster})")

    def launch(self) -> Launch:
        write, grid = self.write, self.grid
        write(f"member, team, row = team_place({self.bits}, {grid.cluster})")
        write(f"row_live = row < {write.word('rows', math.prod(write.fused.kept))}")
        # Spare teams repeat the last row.
        write("leads, row = row_live & (member == 0), where(row_live, row, rows - 1)")
        write(f"left = {write.word('length', self.length)} - member")
        write.unravel("row", range(self.rank), self.shape)
        write.reserve(self.loads, grid.unroll)
        for dtype in sorted({step.dtype for step in write.steps if step.op in REDUCTIONS}):
            write(f"shared_{dtype} = cuda.shared.array({max(grid.threads, tuning.BLOCK)}, {dtype})")
        if grid.cached:
            write("room = narrowed(left)")
            write.preload(self.loads, grid.unroll, self._position)
        for each in self.passes:
            self._pass(*each)
        if grid.cluster > 1:
            write("leave_cluster()")
        return write.launch(grid.blocks, grid.threads, grid.cluster, grid.resident)


def _matmul(write: _Source, matmul: Matmul, tables: Sequence[Buffer]) -> Launch:
    *batch, rows, columns = shape = matmul.epilogue.kept
    side, depth = tile = tuning.matmul_tile(matmul)
    tiles, rank = [*batch, ceiling(rows, side), ceiling(columns, side)], len(shape)
    size, dtype = matmul.dtype.itemsize, matmul.dtype.name
    # Threads read along whichever axis of each side is adjacent in memory.
    (a_row, a_step), (b_step, b_column) = matmul.a.strides[-2:], matmul.b.strides[-2:]
    if matmul.gathered:
        a_row, a_step = (fold.strides[-1] for fold in matmul.gathered)
    form = f"{dtype!r}, {side}, {depth}, {abs(a_step) <= abs(a_row)}, {abs(b_step) < abs(b_column)}, {bool(tables)}"
    write.functions.append(f"multiply, result, ROOM = tile_product({form})\n\n")
    write("flat = block_number()")
    write.unravel("flat", range(rank), tiles)
    write(f"top, left = i{rank - 2} * {tile.side}, i{rank - 1} * {tile.side}")
    sizes = {"rows": rows, "columns": columns, "depth": matmul.depth}
    strides = {"a_row": a_row, "a_step": a_step, "b_column": b_column, "b_step": b_step}
    words = sizes | {name: stride * size for name, stride in strides.items()}
    if matmul.gathered:
        words["a_row"], words["a_step"] = (write.locate(table).address for table in tables)
    for name, value in words.items():
        write.word(name, value)
    for name, access in (("a", matmul.a), ("b", matmul.b)):
        write.start(name, access)
        write(f"{name} = {write.address(name, access, rank - 2)}")
    write(f"shared = cuda.shared.array(ROOM, {dtype}, alignment=16)")

    def position() -> None:
        write(f"cell = t + u * {tuning.BLOCK}")
        write(f"i{rank - 2}, i{rank - 1} = top + (cell >> {side.bit_length() - 1}), left + (cell & {side - 1})")
        write(f"live = (i{rank - 2} < rows) & (i{rank - 1} < columns)")

    first_row = f"a, a_row + top * {WORD}" if tables else "a + top * a_row, a_row"
    sides = f"{first_row}, a_step, rows - top, b + left * b_column, b_column, b_step, columns - left"
    cells = side * side // tuning.BLOCK
    write.each(cells, position, f"multiply(shared, {sides}, depth)", "product = result(shared, cell)")
    return write.launch(math.prod(tiles), tuning.BLOCK, resident=2 if size == 4 else 1)


def launch_of(
    instruction: Fused | Matmul, locate: Locate, halt: int, largest_cluster: int, tables: Sequence[Buffer] = ()
) -> Launch:
    """`halt` is the address of the word that a failed check sets, or zero for a kernel that may run regardless.

    A gathered product needs `tables` of the offsets, in bytes, of its left side's rows and depth.
    """
    if isinstance(instruction, Matmul):
        return _matmul(_Source(instruction.epilogue, locate, halt), instruction, tables)
    write = _Source(instruction, locate, halt)
    reduces = any(step.op in REDUCTIONS for step in write.steps)
    return _Reduction(write, largest_cluster).launch() if reduces else _map(write)


def fixed_launch(name: str, *words: int) -> Launch:
    """One warp of a kernel that is written out in `native.kernels`."""
    kernel = Kernel(f"kernel = {name}\n", ("int64",) * len(words), tuning.WARP)
    return Launch(kernel, 1, tuning.WARP, tuple(map(np.int64, words)))
