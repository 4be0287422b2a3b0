"""The words of a table whose program has symbols, and how they follow the sizes.

The native entry reads a call's sizes into `wanted`. If those are not the `current` ones, it has Python compute each
expression once, and then copies the values to the words that hold them.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.workspace import Workspace
from jitgrad.backends.interface import memory_for
from jitgrad.graph.resizing import Substitution, depends_on, evaluator
from jitgrad.graph.symbolic import Symbolic, derived, hint, require
from jitgrad.lower.program import Fused, Jump, Matmul, Program, Routine, kernel_of

# Work is shared among threads as suits the sizes at hand, so a table serves only those with about as much of it.
_LITTLE_WORK, _MOST_GROWTH, _MOST_SHRINKAGE = 8192, 4, 16
_WORK_OF_A_STEP = 64
_FEW_BYTES = 16 << 20


def _address(array: np.ndarray) -> int:
    return array.ctypes.data


def _work(program: Program) -> Any:
    """The part that differs with the sizes."""
    kernels = [x for x in program.instructions if isinstance(x, Fused | Matmul)]
    parts = [kernel_of(x).size * (x.depth // 16 + 1 if isinstance(x, Matmul) else 1) for x in kernels]
    parts += [x.trips * _WORK_OF_A_STEP for x in program.instructions if isinstance(x, Jump)]
    parts += [math.prod(shape) for x in program.instructions if isinstance(x, Routine) for shape in x.shapes]
    return sum(x for x in parts if type(x) is Symbolic)


class Resizer(blocks.Words):
    """Keeps blocks whose words may be expressions."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        super().__init__()
        assert program.symbols
        self._program, self._workspace, self._symbols = program, workspace, program.symbols
        sizes = [x.value for x in self._symbols.symbols]
        self._at_hand = Substitution(self._symbols, sizes)
        self._wanted, self._current = np.zeros(len(sizes), np.int64), np.full(len(sizes), np.iinfo(np.int64).min)
        self._expressions: dict[int, tuple[int, Symbolic]] = {}  # by id, each with its number
        self._patches: list[blocks.Patch] = []
        self._most_bytes, self._now = _FEW_BYTES, cast(Substitution | None, None)
        work = _work(program)
        require((hint(work) - _LITTLE_WORK) // _MOST_SHRINKAGE <= work <= max(hint(work), _LITTLE_WORK) * _MOST_GROWTH)

    def array(self, words: Iterable[Any]) -> np.ndarray:
        rows = list(words)
        is_flat = not (rows and isinstance(rows[0], tuple | list))
        flat = rows if is_flat else [word for row in rows for word in row]
        array = super().array(map(hint, flat))
        for i, word in enumerate(flat):
            if type(word) is Symbolic:
                number, _ = self._expressions.setdefault(id(word), (len(self._expressions), word))
                self._patches.append(blocks.Patch(_address(array) + blocks.WORD * i, number))
        return array if is_flat else array.reshape(len(rows), -1)

    def data(self, array: Any) -> Any:
        return derived(_address, array) if type(array) is Symbolic else super().data(array)

    def at_hand(self, part: Any) -> Any:
        return self._at_hand(part)

    def later(self, make: Callable[[Any], Any], part: Any) -> Any:
        if not depends_on(self._symbols, part):
            return make(part)
        return derived(lambda *sizes: make(Substitution(self._symbols, sizes)(part)), *self._symbols.symbols)

    def now(self, part: Any) -> Any:
        self._now = self._now or Substitution(self._symbols, self._current.tolist())
        return self._now(part)

    def finish(self) -> int:
        program = self._program
        needed = program.arena_bytes, program.arena_bytes + sum(x.nbytes for x in program.of_kind("result"))
        self._computed = [*needed, *(x for _, x in self._expressions.values())]
        values = np.zeros(len(self._expressions), np.int64)
        self._store = functools.partial(struct.Struct(f"{len(values)}q").pack_into, values.data, 0)
        wanted, current, computed = map(self.data, (self._wanted, self._current, values))
        patches = self.block(self._patches)
        return self.block(blocks.Sizes(len(self._wanted), wanted, current, computed, patches, len(self._patches)))

    @functools.cached_property
    def _evaluate(self) -> Callable[..., tuple[Any, ...] | None]:
        """It closes the symbols, and so waits for the first call: until then the table may be planned again."""
        return evaluator(self._symbols, self._computed)

    def resize(self) -> None:
        """Leaves the current sizes as they are, unless the table admits those that are wanted."""
        sizes = self._wanted.tolist()
        if found := self._evaluate(*sizes):
            arena_bytes, nbytes, *values, objects = found
            if nbytes > self._most_bytes:  # asking the system takes longer than a small call
                with memory_for(Substitution(self._symbols, sizes)(self._program), 0, self._workspace.filled):
                    self._most_bytes = nbytes + nbytes // 4
            self._workspace.reserve(arena_bytes, grows=True)
            self._store(*values)
            self._objects, self._now, self._current[:] = objects, None, self._wanted
