"""What the elementary functions are built from, and the functions that work on a float's own digits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends.native.vector import (
    Cell,
    Value,
    alike,
    any_lane,
    builder,
    call,
    cast,
    constant,
    fma,
    llvm_intrinsic,
    llvm_type,
    loop,
    when,
    where,
)
from jitgrad.graph import special
from jitgrad.graph.special import by_width

polynomial = partial(special.polynomial, fma)
copysign = partial(llvm_intrinsic, "copysign")
sqrt = partial(llvm_intrinsic, "sqrt")
exact_fma = partial(llvm_intrinsic, "fma")  # rounds once even on a processor that must call the C library to do so


def absolute(x: Value) -> Value:
    return llvm_intrinsic("fabs", x) if x.dtype.kind == "f" else where(x < 0, -x, x)


def at_most(x: Value, limit: float) -> Value:
    return where(x > limit, limit, x)  # NaN passes


def integer_type(x: Value) -> np.dtype:
    """The signed integers as wide as `x`."""
    return np.dtype(f"i{x.dtype.itemsize}")


def bits_of(number: float, like: Value) -> int:
    """The bits of a number in the dtype of `like`."""
    return int(np.array(number, like.dtype).view(integer_type(like)))


def nearest(x: Value, scale: float) -> tuple[Value, Value]:
    """`x * scale` rounded, as a float and as an integer. Adding a large constant leaves the integer in the low bits."""
    large = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = fma(x, scale, large)
    return shifted - large, shifted.view(integer_type(x)) - bits_of(large, x)


def two_to(n: Value, like: Value) -> Value:
    """`2 ** n` in the dtype of `like`, where that is a normal number."""
    info = np.finfo(like.dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def rarely(mask: Value, compute: Callable[[], Any], default: Value) -> Value:
    """`where(mask, compute(), default)`, which skips the computation when no lane needs it."""
    result = Cell(default.repeated(max(mask.lanes, default.lanes)))
    with when(any_lane(mask), likely=False):
        result.set(where(mask, compute(), default))
    return result.get()


def iterate(step: Callable[..., list[Value]], state: list[Value], going: Callable[..., Value]) -> list[Value]:
    """Steps each lane for as long as `going` holds in it. A lane that is done keeps its values."""
    emit, cells = builder(), [Cell(x) for x in state]
    test, body, end = (emit.append_basic_block(name) for name in ("iterate", "iterate.body", "iterate.end"))
    emit.branch(test)
    emit.position_at_end(test)
    state = [cell.get() for cell in cells]
    active = going(*state)
    emit.cbranch(any_lane(active).ir, body, end)
    emit.position_at_end(body)
    for cell, new, old in zip(cells, step(*state), state):
        cell.set(where(active, new, old))
    emit.branch(test)
    emit.position_at_end(end)
    return state


def by_lane(name: str, *operands: Value) -> Value:
    """Calls the C library for each lane."""
    values = alike(*operands)
    x, emit = values[0], builder()
    function = partial(call, name + by_width(x, "f", ""), llvm_type(x.dtype))
    if x.lanes == 1:
        return Value(function(*(v.ir for v in values)), x.dtype)
    result = Cell(x)
    for lane in loop(constant(0, np.int32), constant(x.lanes, np.int32)):
        scalar = function(*(emit.extract_element(v.ir, lane.ir) for v in values))
        result.set(Value(emit.insert_element(result.get().ir, scalar, lane.ir), x.dtype))
    return result.get()


def fmod(a: Value, b: Value) -> Value:
    """The rounded quotient is right or one too large, and either way the remainder is exact."""
    top, bottom = absolute(a), absolute(b)
    times = llvm_intrinsic("trunc", top / bottom)
    rest = exact_fma(-times, bottom, top)
    beyond = (times >= 2.0 ** np.finfo(a.dtype).nmant) | (bottom == math.inf)
    return rarely(beyond, lambda: by_lane("fmod", a, b), copysign(where(rest < 0, rest + bottom, rest), a))


def nextafter(a: Value, b: Value) -> Value:
    bits = a.view(integer_type(a))
    moved = where((a < b) == (a > 0), bits + 1, bits - 1).view(a.dtype)
    moved = where(a == 0, copysign(np.finfo(a.dtype).smallest_subnormal, b), moved)
    return where(a == b, b, where((a != a) | (b != b), a + b, moved))


def ldexp(x: Value, exponent: Value) -> Value:
    """Three powers of two reach from any float to any other. The most extreme comes last, so only it rounds."""
    info, left, factors = np.finfo(x.dtype), cast(cast(exponent, np.int32), integer_type(x)), []
    for _ in range(3):
        step = where(left < info.minexp, info.minexp, at_most(left, info.maxexp - 1))
        left = left - step
        factors.append(two_to(step, x))
    return x * factors[2] * factors[1] * factors[0]


def hypot(a: Value, b: Value) -> Value:
    """Scales by a power of two, which keeps the squares in range."""
    a, b, limit = absolute(a), absolute(b), by_width(a, 2.0**50, 2.0**500)
    larger, step = where(a > b, a, b), constant(by_width(a, 2.0**90, 2.0**700), a.dtype)
    shrink, grow = (where(larger > limit, x, where(larger < 1 / limit, 1 / x, 1)) for x in (1 / step, step))
    x, y = a * shrink, b * shrink
    return where((a == math.inf) | (b == math.inf), math.inf, sqrt(fma(x, x, y * y)) * grow)


def cbrt(x: Value) -> Value:
    """Refines a guess of `a ** (-1 / 3)` that comes from a third of the bits, and ends with a step of Newton's."""
    info = np.finfo(x.dtype)
    small = absolute(x) < info.tiny * 2.0**54
    a = where(small, absolute(x) * 2.0**108, absolute(x))
    shift = by_width(x, 0, 32)
    leading = cast(cast(a.view(integer_type(x)) >> shift, np.int32), np.float32)
    bias = (4 / 3 * bits_of(1, x) - 0.066 * 2**info.nmant) / 2**shift  # the offset centres the error, at 3.5%
    z = (cast(cast(fma(leading, -1 / 3, bias), np.int32), integer_type(x)) << shift).view(x.dtype)
    for _ in range(by_width(x, 1, 2)):
        error = fma(-(a * z), z * z, 1)
        z = fma(z * error, polynomial(error, [1 / 3, 2 / 9, 14 / 81]), z)  # the series of (1 - error) ** (-1 / 3)
    root = a * z * z
    root = fma(a / (root * root) - root, 1 / 3, root)
    return where((a > 0) & (a < math.inf), copysign(where(small, root * 2.0**-36, root), x), x)
