"""Scalar code, in which each value is computed once and constants are folded."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.cpu.form import cycles_of_step
from jitgrad.graph.elementwise import COMPARISONS
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.symbolic import Symbolic
from jitgrad.lower.program import Step

COSTLY = 30  # the weight of an elementary function
_SHORTEST_ROW = 3  # shorter ones share a vector


@functools.cache
def weight(op: str) -> int:
    """About how many simple operations one stands for."""
    cycles = cycles_of_step(Step(op, ""))
    return 1 if cycles < 2 else 2 if cycles < 10 else COSTLY


@dataclass(eq=False, slots=True)
class Scalar:
    """Its op is an elementwise primitive, or `constant`, `load`, or `given` for the result of a statement."""

    op: str
    dtype: str
    args: tuple["Scalar", ...] = ()
    value: Any = None  # of a constant; for a load, its `Loads` and its position

    @property
    def known(self) -> Any:
        """Its value, or None."""
        return self.value if self.op == "constant" and type(self.value) is not Symbolic else None


Lanes = tuple[Scalar, ...]  # of a vector, or just one


class Address(NamedTuple):
    """What positions are counted from."""

    pointer: str
    array: Hashable  # the same for all that may overlap
    shift: Scalar | None = None


class Operation(NamedTuple):
    """Independent scalars with one op. Those of a row are likely to be used together."""

    rows: list[list[Scalar]]


@dataclass(eq=False)
class Loads:
    """The point at which some elements are read. Those that never change are read ahead of all the code."""

    address: Address
    is_fixed: bool = False


class Stores(NamedTuple):
    address: Address
    values: dict[int, Scalar]  # by position


class Statement(NamedTuple):
    """Source with a field for each argument."""

    template: str
    args: Sequence[Lanes]
    results: Lanes


def _is_plus_zero(x: Scalar) -> bool:
    return x.known == 0 and not np.signbit(x.known)


def _unchanged(op: str, args: Lanes) -> Scalar | None:
    """The operand that is also the result. Adding zero changes -0, but not a sum that has had a zero added."""
    if op == "where":
        condition, a, b = args
        return a if a is b else None if condition.known is None else a if condition.known else b
    if op in ("add", "multiply", "bitwise_and", "bitwise_or"):
        for a, b in (args, args[::-1]):
            if b.known is None:
                continue
            if op.startswith("bitwise") and a.dtype == "bool":
                return a if b.known == (op == "bitwise_and") else b
            is_never_minus_zero = not a.dtype.startswith("float") or (a.op == "add" and any(map(_is_plus_zero, a.args)))
            if (op == "multiply" and b.known == 1) or (op == "add" and b.known == 0 and is_never_minus_zero):
                return a
    return args[0] if op == "subtract" and _is_plus_zero(args[1]) else None


class Code:
    """Runs operations on NumPy arrays of scalars, and lists in `items` what they leave to run time."""

    def __init__(self) -> None:
        self.items: list[Operation | Loads | Stores | Statement] = []
        self.count = 0  # of the scalars that it computes
        self._constants: dict[Hashable, Scalar] = {}
        self._computed: dict[Hashable, Scalar] = {}

    def forget(self) -> None:
        """For a place that jumps lead to, where earlier values may not have been computed."""
        self._computed.clear()

    def constant(self, value: np.generic) -> Scalar:
        key = id(value) if type(value) is Symbolic else (value.dtype, value.tobytes())
        return self._constants.get(key) or self._constants.setdefault(
            key, Scalar("constant", value.dtype.name, (), value)
        )

    def full(self, shape: tuple[int, ...], number: Any, dtype: Any) -> np.ndarray:
        return np.full(shape, self.constant(np.dtype(dtype).type(number)))

    def less_product(self, x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """It rounds twice, as the kernels of `native.routines` do."""
        return self("subtract", x, self("multiply", a, b))

    def statement(self, template: str, *args: Scalar | Lanes, dtype: str = "", lanes: int = 1) -> Lanes:
        """With a dtype it is an expression, whose lanes are returned."""
        results = tuple(Scalar("given", dtype) for _ in range(lanes if dtype else 0))
        self.items.append(Statement(template, [(x,) if isinstance(x, Scalar) else x for x in args], results))
        return results

    def _folded(self, op: str, dtype: str, args: Lanes) -> Scalar | None:
        if op == "copy" and args[0].dtype == dtype:
            return args[0]
        if not PRIMITIVES[op].cheap or any(x.known is None for x in args):
            return _unchanged(op, args)
        with np.errstate(all="ignore"):
            return self.constant(np.asarray(PRIMITIVES[op].evaluate(*(x.known for x in args))).astype(dtype).flat[0])

    def _add(self, rows: list[list[Scalar]]) -> None:
        """Costly operations that follow each other become one, if they are alike and independent."""
        last, first = self.items[-1] if self.items else None, rows[0][0]
        earlier = last.rows[0] if isinstance(last, Operation) and len(last.rows) == len(rows) == 1 else []
        is_alike = (
            earlier and weight(first.op) == COSTLY and (earlier[0].op, earlier[0].dtype) == (first.op, first.dtype)
        )
        if is_alike and not any(arg in earlier for x in rows[0] for arg in x.args):
            earlier += rows[0]
        else:
            self.items.append(Operation(rows))

    def __call__(self, op: str, *operands: Any, dtype: str = "") -> np.ndarray:
        """An elementwise operation, which broadcasts. Python numbers take the dtype of the last array."""
        like = next(np.asarray(x).flat[0].dtype for x in reversed(operands) if isinstance(x, np.ndarray | Scalar))
        arrays: list[Any] = [x if isinstance(x, np.ndarray | Scalar) else self.full((), x, like) for x in operands]
        both = np.broadcast(*arrays)
        dtype = dtype or ("bool" if op in COMPARISONS else like)
        width = both.shape[-1] if both.shape and both.shape[-1] >= _SHORTEST_ROW else both.size
        results, rows = np.empty(both.size, object), dict[int, list[Scalar]]()
        for i, args in enumerate(both):
            if not (found := self._computed.get(key := (op, dtype, args))):
                if not (found := self._folded(op, dtype, args)):
                    rows.setdefault(i // width, []).append(found := Scalar(op, dtype, args))
                    self.count += 1
                self._computed[key] = found
            results[i] = found
        if rows:
            self._add(list(rows.values()))
        return results.reshape(both.shape)
