"""A running twin's variables, and how it is leaving the blocks that it is in.

The exit code says whether the code is going on, or has met a `return`, `break` or `continue`. After a branch on a
traced value the code may be traced too, and only the set of codes that it can be is known.
"""

from collections.abc import Callable, Mapping
from types import CellType
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array, lift
from jitgrad.trace.journal import MISSING, Cell
from jitgrad.trace.scope import current

# FINISHED is a `while` whose test is false, and BROKEN a `break` on its way past the loop's `else`.
GOING, CONTINUE, BREAK, RETURN, FINISHED, BROKEN = range(6)
ONLY = [frozenset({code}) for code in range(6)]
CODE, RESULT = "<exit code>", "<result>"


def has_code(code: Any, value: int) -> Node:
    return build.elementwise("equal", lift(code, build.INDEX), build.constant(value, build.INDEX))


class Variables:
    """`closure` is a function that mentions every variable that the twin assigns, and so has their cells."""

    def __init__(self, closure: Callable[[], Any], cleans_up: bool) -> None:
        self._closure, self._cells = closure, dict[str, Cell]()
        self.cleans_up = cleans_up  # whether it has a `finally`, which reads variables whatever the exit code is
        self.code, self.result = CellType(GOING), CellType()
        self.codes = ONLY[GOING]
        self.depth = 0  # of its sides and rolled bodies that are being traced
        self.hidden: frozenset[str] = frozenset()  # unbound in a rolled body, though an earlier step may bind them
        self.filled: dict[str, Any] = {}  # those with a value only if the code is going on, and the branch to blame

    @property
    def cells(self) -> dict[str, Cell]:
        if not self._cells:
            cells = zip(self._closure.__code__.co_freevars, self._closure.__closure__ or ())
            self._cells = {name: Cell(cell) for name, cell in (*cells, (CODE, self.code), (RESULT, self.result))}
        return self._cells

    def exit(self, code: int) -> None:
        self.code.cell_contents, self.codes = code, ONLY[code]

    def leave(self, code: int, result: Any = None) -> bool:
        """Whether the statement is to jump. If not, the exit code is set."""
        if code == RETURN:
            self.result.cell_contents = result
        if self.depth:
            self.exit(code)
        return not self.depth

    def returned(self) -> Any:
        result = self.result.cell_contents
        del self.result.cell_contents
        return result

    def narrow(self, codes: frozenset[int]) -> None:
        """Notes that the code is one of these."""
        self.codes = codes
        if codes == ONLY[GOING]:
            self.filled = {}
        if len(codes) == 1:
            (self.code.cell_contents,) = codes

    def recode(self, changes: Mapping[int, int]) -> None:
        codes = frozenset(changes.get(code, code) for code in self.codes)
        if any(changes.get(code) == GOING for code in self.codes):
            for name, site in self.filled.items():
                self.cells[name].set(MISSING)
                current().trace.unbound[name] = site
            self.filled = {}
        for old in sorted(self.codes.intersection(changes)) if len(codes) > 1 else ():
            code, new = self.code.cell_contents, build.constant(changes[old], np.dtype(np.int64))
            self.code.cell_contents = Array(build.elementwise("where", has_code(code, old), new, lift(code)), weak=True)
        self.narrow(codes)

    def after_else(self) -> None:
        self.recode({BROKEN: GOING})
