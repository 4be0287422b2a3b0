"""The circular functions and their inverses. The tables of coefficients are made as `graph.special` describes."""

import math

from jitgrad.backends.native.floats import (
    absolute,
    by_lane,
    copysign,
    exact_fma,
    integer_type,
    nearest,
    polynomial,
    rarely,
    sqrt,
)
from jitgrad.backends.native.vector import Value, cast, fma, where
from jitgrad.graph.special import by_width

# In parts. The first float64s are short enough for their products with an integer to be exact; float32 has too few
# digits for that, and needs a fused multiply-add.
_HALF_PI = {
    4: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    8: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21),
}
_LARGEST_ANGLE = {4: 1e5, 8: 1e6}  # up to which those parts of pi suffice

# Each is (f(x) / x - 1) / x**2 in x**2: on [0, 0.62], on [0, 1], and on [0, 0.25].
_TAN = {
    4: (0.33333334, 0.13333227, 0.05399529, 0.021614663, 0.009984755, 0.0011492962, 0.0038644625),
    8: (0.3333333333333333, 0.13333333333332972, 0.053968253968688054, 0.0218694885156308, 0.008863236036707394,
        0.003592120524353115, 0.0014559067835170187, 0.0005895513457891699, 0.0002413274718549124,
        8.968908997324832e-05, 5.619484914633087e-05, -1.18662496394193e-05, 3.7297862074552984e-05,
        -1.873657787615854e-05, 8.584526400382801e-06),
}  # fmt: skip
_ATAN = {
    4: (-0.3333333, 0.1999974, -0.14278568, 0.110337645, -0.0865688, 0.06250169, -0.03587154, 0.013507771,
        -0.0023869972),
    8: (-0.3333333333333333, 0.1999999999999753, -0.14285714285384132, 0.11111111093490827, -0.09090908590891934,
        0.07692298971033217, -0.06666564699289104, 0.05881506877793656, -0.052579733342841106, 0.04737749579527779,
        -0.04260356632601652, 0.03749486812535247, -0.031277189066996385, 0.023696731580048622, -0.015535152475414177,
        0.008368931178450162, -0.0034958859739163094, 0.0010496035084968515, -0.00019996189377901382,
        1.806195461861215e-05),
}  # fmt: skip
_ASIN = {
    4: (0.16666673, 0.07498855, 0.04500138, 0.026554542, 0.038085025),
    8: (0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247, 0.02237217294214989,
        0.017352392720869973, 0.013971212973552933, 0.011479177415184906, 0.01032281435018578, 0.005457506718640358,
        0.01740087944269402, -0.014851887071247204, 0.028757851367421566),
}  # fmt: skip


def _odd(x: Value, square: Value, table: dict[int, tuple[float, ...]]) -> Value:
    return fma(x * square, polynomial(square, table[x.dtype.itemsize]), x)


def _reduced(x: Value) -> tuple[Value, Value]:
    """The nearest number of quarter turns, and the angle that is left."""
    multiple, n = nearest(x, 2 / math.pi)
    for part in _HALF_PI[x.dtype.itemsize]:
        x = by_width(x, exact_fma, fma)(multiple, -part, x)
    return n, x


def _unless_large(name: str, x: Value, value: Value) -> Value:
    return rarely(absolute(x) > _LARGEST_ANGLE[x.dtype.itemsize], lambda: by_lane(name, x), value)


def _sine(n: Value, r: Value) -> Value:
    terms = range(1, by_width(r, 6, 9))
    sine = fma(r * r * r, polynomial(r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in terms]), r)
    cosine = fma(r * r, polynomial(r * r, [(-1) ** i / math.factorial(2 * i) for i in terms]), 1)
    value = where((n & 1) == 0, sine, cosine)
    return where((n & 2) == 0, value, -value)


def sin(x: Value) -> Value:
    return _unless_large("sin", x, where(x == 0, x, _sine(*_reduced(x))))  # a zero keeps its sign


def cos(x: Value) -> Value:
    n, r = _reduced(x)
    return _unless_large("cos", x, _sine(n + 1, r))


def tan(x: Value) -> Value:
    n, r = _reduced(x)
    tangent = _odd(r, r * r, _TAN)
    return _unless_large("tan", x, where(x == 0, x, where((n & 1) == 0, tangent, -1 / tangent)))


def _from_quarter_turns(turns: int, angle: Value) -> Value:
    """`turns * pi / 2 - angle`, with more of pi than one float holds."""
    high = float(angle.dtype.type(math.pi / 2))
    return (turns * (_HALF_PI[8][0] - high + _HALF_PI[8][1]) - angle) + turns * high


def atan(x: Value) -> Value:
    steep = absolute(x) > 1
    t = where(steep, 1 / absolute(x), absolute(x))
    angle = _odd(t, t * t, _ATAN)
    return copysign(where(steep, _from_quarter_turns(1, angle), angle), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = absolute(y), absolute(x)
    steep = rise > run
    t = where(steep, run, rise) / where(steep, rise, run)
    t = where(rise == run, cast(run != 0, x.dtype), t)  # two zeros, or two infinities
    angle = _odd(t, t * t, _ATAN)
    angle = where(steep, _from_quarter_turns(1, angle), angle)
    return copysign(where(x.view(integer_type(x)) < 0, _from_quarter_turns(2, angle), angle), y)


def _arcsine_parts(x: Value) -> tuple[Value, Value]:
    """Where `abs(x)` is above a half, and there `arccos(abs(x)) / 2`; elsewhere `arcsin(abs(x))`."""
    outer = absolute(x) > 0.5
    square = where(outer, fma(absolute(x), -0.5, 0.5), x * x)
    return outer, _odd(where(outer, sqrt(square), absolute(x)), square, _ASIN)


def asin(x: Value) -> Value:
    outer, angle = _arcsine_parts(x)
    return copysign(where(outer, _from_quarter_turns(1, angle + angle), angle), x)


def acos(x: Value) -> Value:
    outer, angle = _arcsine_parts(x)
    near_an_end = where(x < 0, _from_quarter_turns(2, angle + angle), angle + angle)
    return where(outer, near_an_end, _from_quarter_turns(1, copysign(angle, x)))
