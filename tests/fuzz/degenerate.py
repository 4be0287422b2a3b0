"""Derivatives of linear algebra at and near ties, singular matrices and zero norms, against differences in Decimals.

NaN or an error passes only where the point is degenerate up to rounding. A finite number passes only if it is right.
"""

import decimal
import random
import warnings
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from fuzz import linalg
from fuzz.scripts import execute
from fuzz.tally import PLAIN

DIGITS, STEP = 120, decimal.Decimal("1e-30")
DEGENERATE = 1000  # roundings: a point so near to a degenerate one may be refused
TIED = 0.75  # eigenvalues count as tied up to this power of a rounding, and to its root for a second derivative
AMPLIFIED = 100  # roundings, over a power of the distance: the error of any method that divides by it
WORST = 0.01  # a larger error, as a share of the largest element, is wrong at any distance

_EIGH = "values, vectors = np.linalg.eigh((x + x.T) / 2); y = "
_NORM = "r = np.linalg.norm(x); y = "


class Formula(NamedTuple):
    point: str
    text: str  # computes `y` from `x`, with constants that are integers, since Decimals do not mix with floats
    powers: tuple  # of the distance, that a first and a second derivative may divide by
    # The formula itself loses every digit very near the point, so it is tried only there and well away.
    cancels: bool = False


FORMULAS = [
    Formula("tie", _EIGH + "(vectors * np.sqrt(values)) @ vectors.T", (1, 2)),
    Formula("tie", _EIGH + "vectors[:, -1] ** 2", (0, 1)),
    Formula("tie", _EIGH + "vectors[:, 0] ** 2", (1, 2)),
    Formula("tie", "y = (np.linalg.eigvalsh((x + x.T) / 2) ** 3).sum()", (0, 1)),
    Formula("singular", "y = np.linalg.det(x)", (0, 1)),
    Formula("singular", "y = np.linalg.det(x) ** 2 + np.linalg.det(x.T)", (0, 1)),
    Formula("singular", "y = np.linalg.solve(x, x.T ** 2 + 1)", (1, 1), cancels=True),
    Formula("singular", "y = np.linalg.inv(x)", (1, 1), cancels=True),
    Formula("singular", "y = np.linalg.slogdet(x)[1]", (1, 1), cancels=True),
    Formula("zero", _NORM + "np.exp(-r * r)", (0, 0)),
    Formula("zero", _NORM + "1 / (1 + r**2) + r**3", (0, 0)),
    Formula("zero", _NORM + "(1 + r + r * r / 3) * np.exp(-r)", (0, 1), cancels=True),
    Formula("zero", "r = np.sqrt((x * x).sum()); y = np.exp(r) + np.exp(-r)", (0, 1), cancels=True),
]
# Each is an array with the shape of `x`, or else its product with `u`.
DERIVATIVES = {
    "jg.grad(f)(x)": 1,
    "jg.jvp(f, (x,), (u,))[1]": 1,
    "jg.grad(lambda x: (jg.grad(f)(x) * v).sum())(x)": 2,
    "np.tensordot(jg.hessian(f)(x), v, x.ndim)": 2,
}


def _point(formula, side, distance, generator):
    if formula.point == "zero":
        return distance * generator.standard_normal(side)
    left, right = (np.linalg.qr(generator.standard_normal((side, side)))[0] for _ in range(2))
    if generator.random() < 0.3:
        left = right = np.eye(side)
    if formula.point == "tie":
        return (left * [1, 1 + distance, *range(3, side + 1)]) @ left.T
    if distance:
        return (left * [distance, *range(1, side)]) @ right
    # Rounding may hide any other singularity from NumPy too, which then returns a huge inverse.
    rows = np.arange(1.0, side * side + 1).reshape(side, side)
    return left * (np.arange(side) > 0) if formula.cancels else rows


class Case(NamedTuple):
    formula: Formula
    derivative: str
    distance: float
    arrays: dict  # the point `x`, the weights `w` of the result, and the directions `u` and `v`

    @property
    def function(self):
        return f"def f(x):\n    {self.formula.text}\n    return np.sum(y * w)\n".replace("; ", "\n    ")

    def source(self, backend):
        """A file that leaves the derivative in `found`."""
        arrays = "".join(f"{name} = np.array({x.tolist()}, '{x.dtype}')\n" for name, x in self.arrays.items())
        call = self.derivative if backend == "eager" else f"jg.jit(lambda x: {self.derivative}, {backend!r})(x)"
        imports = "import numpy as np\n\nimport jitgrad as jg\n"
        return f"{imports}\n{arrays}\n\n{self.function}\n\nfound = np.asarray({call})\n"


def random_case(seed):
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    formula, dtype, side = draw.choice(FORMULAS), draw.choice((np.float32, np.float64)), draw.choice((3, 3, 4))
    eps = float(np.finfo(dtype).eps)
    distance = draw.choice((0, 0, eps**0.25, 1) + (eps, 4 * eps, eps**0.75, eps**0.5) * (not formula.cancels))
    x = _point(formula, side, distance, generator)
    u, v = generator.standard_normal((2, *x.shape))
    w = generator.standard_normal(
        np.shape(execute(formula.text, {"np": np, "x": np.eye(side) + 1 if x.ndim > 1 else u})["y"])
    )
    arrays = {name: np.array(each, dtype) for name, each in zip("xwuv", (x, w, u, v))}
    return Case(formula, draw.choice(list(DERIVATIVES)), distance, arrays)


def expected(case):
    """Where no derivative exists this is huge, or NaN."""
    with decimal.localcontext(prec=DIGITS):
        x, w, u, v = (np.frompyfunc(decimal.Decimal, 1, 1)(each.astype(float)) for each in case.arrays.values())
        numpy = SimpleNamespace(linalg=linalg, sum=np.sum, sqrt=np.sqrt, exp=np.exp)
        f = execute(case.function, {"np": numpy, "w": w})["f"]

        def along(f, direction):
            return lambda x: (f(x + STEP * direction) - f(x - STEP * direction)) / (2 * STEP)

        if case.formula.point == "singular" and case.formula.cancels and not case.distance:
            return np.nan
        if "jvp" in case.derivative:
            return float(along(f, u)(x))
        f = along(f, v) if DERIVATIVES[case.derivative] == 2 else f
        units = np.eye(x.size, dtype=object).reshape(-1, *x.shape)
        return np.array([along(f, unit)(x) for unit in units], float).reshape(x.shape)


def verdict(case, backend):
    """A kind of pass that `Tally` counts, or else what is wrong."""
    dtype, order = case.arrays["x"].dtype, DERIVATIVES[case.derivative]
    eps, power = np.finfo(dtype).eps, case.formula.powers[order - 1]
    divisor = case.distance**power
    refusable = divisor <= DEGENERATE * eps or (order == 2 and not case.distance)
    refusable |= case.formula.point == "tie" and case.distance <= 2 * eps ** (TIED / max(power, 1))
    try:
        with warnings.catch_warnings(action="ignore"):
            found = execute(case.source(backend), {})["found"]
    except Exception as failure:
        worded = isinstance(failure, np.linalg.LinAlgError) or type(failure).__module__.startswith("jitgrad")
        return "skipped" if refusable and worded else f"{type(failure).__name__}: {failure}"
    finite, right = np.isfinite(found), expected(case)
    if np.isnan(right).all():
        return "Value: finite, where no derivative exists" if finite.all() else "skipped"
    error = np.max(abs(found.astype(float) - right), initial=0, where=finite) / np.max(np.abs(right), initial=1)
    if finite.any() and not error <= max(PLAIN[dtype], AMPLIFIED * eps / max(divisor, AMPLIFIED * eps / WORST)):
        return f"Value: off by {error:.2g} of the largest element\n{found}\nfor\n{right}"
    if not finite.all():
        return "skipped" if refusable else f"Value: not finite\n{found}\nfor\n{right}"
    return "rounded" if error <= PLAIN[dtype] else "widened"
