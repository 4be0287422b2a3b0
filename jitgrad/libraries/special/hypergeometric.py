"""Hypergeometric functions, and the orthogonal polynomials among them."""

from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.parameters import hyp0f1_derivative, hyp1f1_derivative, hyp2f1_derivative
from jitgrad.libraries.special.sums import derivative, slope_in
from jitgrad.libraries.special.table import Form, external, register
from jitgrad.trace.array import as_array


def _unless_zero(factor: Any, value: Any) -> Any:
    """The slope of a constant is zero, though the function with the next parameters may have a pole."""
    return np.where((factor == 0) & ~np.isfinite(value), 0, factor * value)


def _hyp2f1_by_z(y: Any, a: Any, b: Any, c: Any, z: Any) -> Any:
    """With large parameters SciPy's function can lose every digit, so there the series is used if it holds."""
    is_large = (np.maximum(np.maximum(abs(a), abs(b)), abs(c)) > 8) & (z > -100) & (z < 0.99)
    summed = derivative(hyp2f1_derivative, (0, 0, 0, 1))(a, b, c, np.where(is_large, z, np.nan))
    return np.where(np.isnan(summed), _unless_zero(a * b / c, hyp2f1(a + 1, b + 1, c + 1, z)), summed)


hyp0f1: Form = external("hyp0f1", slope_in(hyp0f1_derivative, 1, 0), lambda y, b, z: hyp0f1(b + 1, z) / b)
hyp1f1: Form = external(
    "hyp1f1",
    slope_in(hyp1f1_derivative, 1, 0, 0),
    slope_in(hyp1f1_derivative, 0, 1, 0),
    lambda y, a, b, z: _unless_zero(a / b, hyp1f1(a + 1, b + 1, z)),
)
hyp2f1 = external(
    "hyp2f1",
    slope_in(hyp2f1_derivative, 1, 0, 0, 0),
    slope_in(hyp2f1_derivative, 0, 1, 0, 0),
    slope_in(hyp2f1_derivative, 0, 0, 1, 0),
    _hyp2f1_by_z,
)
hyperu: Form = external("hyperu", None, None, lambda y, a, b, z: _unless_zero(-a, hyperu(a + 1, b + 1, z)))


def _lpmv_slope(y: Any, m: Any, v: Any, x: Any) -> Any:
    """DLMF 14.10.5, but for order zero a form that holds at the poles too."""
    general = (_unless_zero(v + m, lpmv(m, v - 1, x)) - v * x * y) / ((1 - x) * (1 + x))
    return np.where(m == 0, 0.5 * v * (v + 1) * hyp2f1(1 - v, v + 2, 2, 0.5 - 0.5 * x), general)


lpmv = external("lpmv", None, None, _lpmv_slope)


def _polynomials(degree: str) -> dict[str, Form]:
    """The rows for one kind of degree: SciPy has a recurrence for an integer, and a series for a float."""

    def lowered(name: str, n: Any, *rest: Any) -> Any:
        return np.where(n == 0, 0, rows[name](np.where(n == 0, 0, n - 1), *rest))

    def legendre(n: Any, x: Any) -> Any:
        return lowered("gegenbauer", np.where(n < 0, -1 - n, n), 1.5, x)

    def chebyt(n: Any, x: Any) -> Any:
        return abs(n) * lowered("chebyu", abs(n), x)

    def chebyu(n: Any, x: Any) -> Any:
        return np.where(n == -1, 0, np.where(n < -1, -2, 2) * lowered("gegenbauer", abs(n + 1) - 1, 2, x))

    def sh_jacobi(n: Any, p: Any, q: Any, x: Any) -> Any:
        return n * lowered("sh_jacobi", n, p + 2, q + 1, x)

    slopes: dict[str, Form] = {
        "gegenbauer": lambda n, alpha, x: 2 * alpha * lowered("gegenbauer", n, alpha + 1, x),
        "jacobi": lambda n, a, b, x: 0.5 * (n + a + b + 1) * lowered("jacobi", n, a + 1, b + 1, x),
        "genlaguerre": lambda n, alpha, x: -lowered("genlaguerre", n, alpha + 1, x),
        "laguerre": lambda n, x: -lowered("genlaguerre", n, 1, x),
        **{f.__name__: f for f in (legendre, chebyt, chebyu, sh_jacobi)},
        **{f"sh_{f.__name__}": lambda n, x, f=f: 2 * f(n, 2 * x - 1) for f in (legendre, chebyt, chebyu)},
        "chebyc": lambda n, x: chebyt(n, 0.5 * x),
        "chebys": lambda n, x: 0.5 * chebyu(n, 0.5 * x),
    }
    rows = {}
    for name, slope in slopes.items():
        others = {"gegenbauer": 1, "genlaguerre": 1, "jacobi": 2, "sh_jacobi": 2}.get(name, 0)
        given = [*[None] * (1 + others), lambda y, *operands, slope=slope: slope(*operands)]
        rows[name] = external(f"eval_{name}", *given, parameters=degree + "d" * (others + 1))
    return rows


def _by_degree(whole: Form, real: Form) -> Form:
    return lambda n, *rest: (real if as_array(n).dtype.kind == "f" else whole)(n, *rest)


for (_name, _whole), _real in zip(_polynomials("n").items(), _polynomials("d").values()):
    register(f"eval_{_name}", _by_degree(_whole, _real))


def _hermite(name: str, factor: int) -> None:
    row = external(name, None, lambda y, n, x: factor * n * row(np.maximum(n - 1, 0), x), parameters="nd")

    def refusal(n: Any, x: Any) -> Any:
        raise error(TypeError, f"{name} takes an integer for its degree")

    register(name, _by_degree(row, refusal))


_hermite("eval_hermite", 2)
_hermite("eval_hermitenorm", 1)
