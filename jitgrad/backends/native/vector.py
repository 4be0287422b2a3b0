"""Explicit vectors for Numba intrinsics.

Numba does not vectorise `exp`, masks or reductions, and its compile time grows with every statement. So the body of
a kernel is one intrinsic: ordinary Python that runs once, at compile time, on the `Value`s here, whose operators
emit LLVM instructions. A value is a scalar or a vector, and a scalar that meets a vector is repeated. No fast-math
flag is set, and only `fma` fuses, so arithmetic rounds as NumPy's does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

I32, I64 = ir.IntType(32), ir.IntType(64)
INDEX = np.dtype(np.int64)

_builders: list[ir.IRBuilder] = []  # Numba compiles under one lock


def builder() -> ir.IRBuilder:
    """Where instructions now go."""
    return _builders[-1]


@contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    """A context in which instructions go to this builder."""
    _builders.append(into)
    try:
        yield
    finally:
        _builders.pop()


def llvm_type(dtype: np.dtype, lanes: int = 1) -> ir.Type:
    """One lane is a scalar."""
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def suffix(dtype: np.dtype, lanes: int) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    return ("" if lanes == 1 else f"v{lanes}") + llvm_type(dtype).intrinsic_name


def call(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Calls a function by name, and declares it if need be."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder().call(cgutils.get_or_insert_function(builder().module, kind, name), args)


def _binary(on_floats: str, on_integers: str) -> tuple[Callable[..., "Value"], Callable[..., "Value"]]:
    def apply(left: Any, right: Any) -> "Value":
        a, b = alike(left, right)
        return Value(getattr(builder(), on_floats if a.dtype.kind == "f" else on_integers)(a.ir, b.ir), a.dtype)

    return apply, lambda right, left: apply(left, right)


def _comparison(symbol: str) -> Callable[..., Any]:
    def apply(left: Any, right: Any) -> "Value":
        a, b = alike(left, right)
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        compare = {"f": on_floats, "i": builder().icmp_signed}.get(a.dtype.kind, builder().icmp_unsigned)
        return Value(compare(symbol, a.ir, b.ir), bool)

    return apply


class Value:
    """An LLVM scalar or vector, with its NumPy dtype."""

    def __init__(self, value: ir.Value, dtype: Any) -> None:
        self.ir, self.dtype = value, np.dtype(dtype)
        self.lanes: int = getattr(value.type, "count", 1)

    __add__, __radd__ = _binary("fadd", "add")
    __sub__, __rsub__ = _binary("fsub", "sub")
    __mul__, __rmul__ = _binary("fmul", "mul")
    __truediv__, __rtruediv__ = _binary("fdiv", "")
    __and__, __rand__ = _binary("", "and_")
    __or__, __ror__ = _binary("", "or_")
    __xor__, __rxor__ = _binary("", "xor")
    __lshift__, __rlshift__ = _binary("", "shl")
    __rshift__, __rrshift__ = _binary("", "ashr")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        """NVVM has no `fneg`, and LLVM makes one of this."""
        return (-0.0 if self.dtype.kind == "f" else 0) - self

    def __invert__(self) -> "Value":
        return self ^ (True if self.dtype.kind == "b" else -1)

    def view(self, dtype: Any) -> "Value":
        """The same bits as another dtype."""
        return Value(builder().bitcast(self.ir, llvm_type(np.dtype(dtype), self.lanes)), dtype)

    def shuffled(self, picks: list[int], other: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by the other."""
        if len(picks) == 1:
            return Value(builder().extract_element(self.ir, I32(picks[0])), self.dtype)
        mask = ir.VectorType(I32, len(picks))(picks)
        return Value(builder().shuffle_vector(self.ir, (other or self).ir, mask), self.dtype)

    def repeated(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        first = builder().insert_element(llvm_type(self.dtype, lanes)(ir.Undefined), self.ir, I32(0))
        return Value(first, self.dtype).shuffled([0] * lanes)


def constant(number: Any, dtype: Any) -> Value:
    dtype = np.dtype(dtype)
    return Value(llvm_type(dtype)(float(dtype.type(number)) if dtype.kind == "f" else int(number)), dtype)


def constants(numbers: Sequence[int], dtype: Any = INDEX) -> Value:
    """A vector of integers or bools."""
    return Value(llvm_type(np.dtype(dtype), len(numbers))(list(map(int, numbers))), dtype)


def lane_numbers(lanes: int, dtype: np.dtype = INDEX) -> Value:
    return constants(range(lanes), dtype)


def alike(*operands: Any, lanes: int = 1) -> list[Value]:
    """The operands at one width. Python numbers take the dtype of the others."""
    values = [x for x in operands if isinstance(x, Value)]
    lanes = max(lanes, *(x.lanes for x in values))
    return [(x if isinstance(x, Value) else constant(x, values[0].dtype)).repeated(lanes) for x in operands]


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    a, b = alike(if_true, if_false, lanes=condition.lanes)
    return Value(builder().select(condition.repeated(a.lanes).ir, a.ir, b.ir), a.dtype)


def llvm_intrinsic(name: str, *operands: Any) -> Value:
    values = alike(*operands)
    x = values[0]
    return Value(call(f"llvm.{name}.{suffix(x.dtype, x.lanes)}", x.ir.type, *(v.ir for v in values)), x.dtype)


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c`, which is fused where the processor can."""
    return llvm_intrinsic("fmuladd", a, b, c)


def any_lane(mask: Value) -> Value:
    """A scalar: whether any lane is true."""
    if mask.lanes == 1:
        return mask
    return Value(call(f"llvm.vector.reduce.or.v{mask.lanes}i1", ir.IntType(1), mask.ir), bool)


def cast(x: Value, dtype: Any) -> Value:
    """NumPy's `astype`."""
    source, dtype, emit = x.dtype, np.dtype(dtype), builder()
    result = llvm_type(dtype, x.lanes)
    if dtype == source:
        return x
    if dtype.kind == "b":
        return x != 0
    if source.kind == "f" and dtype.kind != "f":
        # Out of range, the result is unspecified in NumPy too; LLVM's poison must not spread, hence the second step.
        wide = np.dtype(np.int32 if dtype.itemsize < 4 or dtype == np.int32 else np.int64)
        limit = 2.0 ** (8 * wide.itemsize - 1)
        signed = Value(emit.fptosi(x.ir, llvm_type(wide, x.lanes)), wide)
        whole = cast(where((x >= -limit) & (x < limit), signed, -int(limit)), dtype)
        if dtype == np.uint64:
            return where((x >= limit) & (x < 2 * limit), Value(emit.fptoui(x.ir, result), dtype), whole)
        return whole
    if source.kind == "f":
        convert = emit.fpext if dtype.itemsize > source.itemsize else emit.fptrunc
    elif dtype.kind == "f":
        convert = emit.sitofp if source.kind == "i" else emit.uitofp
    elif dtype.itemsize < source.itemsize:
        convert = emit.trunc
    else:
        convert = emit.sext if source.kind == "i" else emit.zext
    return Value(convert(x.ir, result), dtype)


class Cell:
    """A variable that a loop or a branch may change."""

    def __init__(self, start: Value) -> None:
        self._dtype, self._slot = start.dtype, cgutils.alloca_once(builder(), start.ir.type)
        self.set(start)

    def get(self) -> Value:
        return Value(builder().load(self._slot), self._dtype)

    def set(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


def when(condition: Value, likely: bool | None = None) -> Any:
    """A context whose code runs only if the scalar condition holds."""
    return builder().if_then(condition.ir, likely)


def loop(start: Value, stop: Value, step: Value | int = 1, unroll: int = 1) -> Iterator[Value]:
    """Yields once, with the counter: the `for` statement's body becomes the native loop's."""
    emit = builder()
    body, end = emit.append_basic_block("loop"), emit.append_basic_block("loop.end")
    counter = Cell(start)
    emit.cbranch((start < stop).ir, body, end)
    emit.position_at_end(body)
    position = counter.get()
    yield position
    counter.set(position + step)
    back = emit.cbranch((counter.get() < stop).ir, body, end)
    # Left alone, LLVM unrolls short loops at a loss. A loop's metadata must name itself first.
    hint = emit.module.add_metadata(
        ["llvm.loop.unroll.count", I32(unroll)] if unroll > 1 else ["llvm.loop.unroll.disable"]
    )
    identity = emit.module.add_metadata([f"{emit.function.name}.{body.name}"])
    identity.operands = (identity, hint)
    back.set_metadata("llvm.loop", identity)
    emit.position_at_end(end)


class Pointer:
    """Typed memory. A mask leaves lanes untouched, so nothing is accessed past an array's edge."""

    def __init__(self, address: Value, dtype: Any, index: Value | None = None) -> None:
        self._base, self.dtype, self._index = address, np.dtype(dtype), index
        self._stored = np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype

    @property
    def address(self) -> Value:
        return self._base if self._index is None else self._base + self._index * self.dtype.itemsize

    def at(self, index: Value) -> "Pointer":
        """As `+`, for the counter of an inner loop. All arrays can then share it, where each would get its own."""
        return Pointer(self.address, self.dtype, index)

    def __add__(self, elements: Any) -> "Pointer":
        """With a vector of offsets, the result gathers and scatters."""
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype)

    def _access(self, action: str, lanes: int, mask: Value | None, value: ir.Value | None = None) -> ir.Value:
        emit, kind, size = builder(), llvm_type(self._stored, lanes), self._stored.itemsize
        spread = self._base.lanes > 1
        pointer_type = ir.VectorType(kind.element.as_pointer(), lanes) if spread else kind.as_pointer()
        pointer = emit.inttoptr(self._base.ir, pointer_type)
        if self._index is not None:
            first = emit.bitcast(pointer, llvm_type(self._stored).as_pointer())
            pointer = emit.bitcast(emit.gep(first, [self._index.ir]), pointer_type)
        if not spread and (mask is None or lanes == 1):
            return emit.store(value, pointer, size) if value else emit.load(pointer, align=size, typ=kind)
        active = (constant(True, bool).repeated(lanes) if mask is None else mask).ir
        action = {"load": "gather", "store": "scatter"}[action] if spread else action
        name = f"llvm.masked.{action}.{suffix(self._stored, lanes)}.{f'v{lanes}' if spread else ''}p0"
        if value:
            return call(name, ir.VoidType(), value, pointer, I32(size), active)
        return call(name, kind, pointer, I32(size), active, kind(None))

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        return cast(Value(self._access("load", max(lanes, self._base.lanes), mask), self._stored), self.dtype)

    def store(self, value: Value, mask: Value | None = None) -> None:
        self._access("store", value.lanes, mask, cast(value, self._stored).ir)


def first_lanes(count: Value, lanes: int) -> Value:
    """The mask of the first `count` lanes."""
    narrow = np.dtype(np.int32)
    return lane_numbers(lanes, narrow) < cast(count, narrow)


def joined(pieces: list[Value]) -> Value:
    """One vector of the pieces, whose number is a power of two."""
    if len(pieces) > 1 and pieces[0].lanes == 1:
        vector = llvm_type(pieces[0].dtype, len(pieces))(ir.Undefined)
        for lane, piece in enumerate(pieces):
            vector = builder().insert_element(vector, piece.ir, I32(lane))
        return Value(vector, pieces[0].dtype)
    while len(pieces) > 1:
        pieces = [a.shuffled(list(range(2 * a.lanes)), b) for a, b in zip(pieces[::2], pieces[1::2])]
    return pieces[0]


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, or several side by side, by swapping ever smaller off-diagonal blocks."""
    lanes, size = rows[0].lanes, len(rows) // 2
    while size:
        low = [i - size + lanes if i & size else i for i in range(lanes)]
        high = [i + lanes if i & size else i + size for i in range(lanes)]
        rows = [
            rows[i - size].shuffled(high, rows[i]) if i & size else rows[i].shuffled(low, rows[i + size])
            for i in range(len(rows))
        ]
        size //= 2
    return rows
