"""Integer arithmetic with NumPy's meaning, where the processor's would trap or be undefined."""

from collections.abc import Callable, Sequence

import numpy as np

from jitgrad.backends.native.floats import absolute, rarely
from jitgrad.backends.native.vector import Cell, Value, alike, any_lane, builder, cast, llvm_type, where
from jitgrad.graph.threefry import rounds


def _unsigned(x: Value) -> Value:
    return x.view(f"u{x.dtype.itemsize}")


def _instruction(signed: str, unsigned: str, a: Value, b: Value | int) -> Value:
    a, b = alike(a, b)
    return Value(getattr(builder(), signed if a.dtype.kind == "i" else unsigned)(a.ir, b.ir), a.dtype)


def _divided(a: Value, b: Value) -> Value:
    """Processors divide vectors only of floats. Below 2**53, a float64 quotient never rounds up to a whole number."""
    if max(a.lanes, b.lanes) == 1:
        return _instruction("sdiv", "udiv", a, b)
    top, bottom = (cast(x, np.float64) for x in (a, b))
    if a.dtype.itemsize == 8:
        return rarely(absolute(top) >= 2.0**53, lambda: _instruction("sdiv", "udiv", a, b), cast(top / bottom, a.dtype))
    # A reciprocal that is a little too large lifts an exact quotient above its rounding, and no other to the next.
    ratio = top * ((1 + 2.0**-50) / bottom) if b.lanes == 1 else top / bottom
    convert = builder().fptosi if a.dtype.kind == "i" else builder().fptoui
    return Value(convert(ratio.ir, llvm_type(a.dtype, ratio.lanes)), a.dtype)


def _safe(divisor: Value) -> Value:
    """The processor traps on a zero divisor and on the overflow of dividing by -1; both become division by one."""
    return where((divisor == 0) | (divisor == -1) if divisor.dtype.kind == "i" else divisor == 0, 1, divisor)


def quotient(a: Value, b: Value) -> Value:
    result = where(b == 0, 0, _divided(a, _safe(b)))
    return where(b == -1, -a, result) if a.dtype.kind == "i" else result


def fmod(a: Value, b: Value) -> Value:
    return a - _divided(a, _safe(b)) * _safe(b)


def left_shift(a: Value, b: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    return where(_unsigned(b) > last, 0, a << (b & last))


def right_shift(a: Value, b: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    return where(_unsigned(b) > last, -cast(a < 0, a.dtype), _instruction("ashr", "lshr", a, b & last))


def threefry(key: Value, counter: Value) -> Value:
    def rotated(x: Value, distance: int) -> Value:
        return x << distance | _instruction("", "lshr", x, 32 - distance)

    halves = (cast(half, np.uint32) for x in (counter, key) for half in (x, x >> 32))
    low, high, key_low, key_high = alike(*halves)
    low, high = rounds(low, high, key_low, key_high, rotated)
    return cast(high, key.dtype) << 32 | cast(low, key.dtype)


def _until_zero(step: Callable[..., Sequence[Value]], *start: Value) -> Value:
    """Replaces the values by `step` of them until the last is zero in every lane, and returns the first."""
    emit, cells = builder(), [Cell(x) for x in alike(*start)]
    body, end = emit.append_basic_block("repeat"), emit.append_basic_block("repeat.end")
    emit.branch(body)
    emit.position_at_end(body)
    for cell, value in zip(cells, step(*(cell.get() for cell in cells))):
        cell.set(value)
    emit.cbranch(any_lane(cells[-1].get() != 0).ir, body, end)
    emit.position_at_end(end)
    return cells[0].get()


def gcd(a: Value, b: Value) -> Value:
    sizes = (_unsigned(absolute(x)) for x in (a, b))
    return _until_zero(lambda a, b: (where(b == 0, a, b), fmod(a, b)), *sizes).view(a.dtype)


def power(base: Value, exponent: Value) -> Value:
    """By repeated squaring. The exponent is a whole number that is not negative; both may be floats."""

    def step(result: Value, square: Value, left: Value) -> tuple[Value, Value, Value]:
        return where((left & 1) == 0, result, result * square), square * square, _instruction("", "lshr", left, 1)

    count = cast(exponent, np.int32) if exponent.dtype.kind == "f" else exponent
    return _until_zero(step, alike(1, base)[0], base, _unsigned(count))
