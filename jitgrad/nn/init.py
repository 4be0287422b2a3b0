"""Initial values, under PyTorch's names. Each function assigns a Variable, or fills an array, and returns it.

The draws come from `jg.random`, so `jg.random.seed` fixes them.
"""

import math
from typing import Any

import numpy as np

from jitgrad import random
from jitgrad.errors import error
from jitgrad.nn.data import Data
from jitgrad.trace.variable import Variable

_GAINS = {
    **dict.fromkeys(("linear", "sigmoid"), 1.0),
    **{f"{kind}{rank}d": 1.0 for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def constant_(x: Any, value: Any) -> Any:
    """`value` throughout."""
    if isinstance(x, Variable | Data):
        return x.assign(value)
    if not isinstance(x, np.ndarray) or not x.flags.writeable:
        advice = "for a part of a Parameter, pass p.data[a:b]"
        raise error(TypeError, f"nn.init fills a whole Variable or a writable array, not this one: {advice}")
    x[...] = value
    return x


def zeros_(x: Any) -> Any:
    """Zeros."""
    return constant_(x, 0)


def ones_(x: Any) -> Any:
    """Ones."""
    return constant_(x, 1)


def eye_(x: Any) -> Any:
    """Ones on the diagonal of a matrix, and zeros elsewhere."""
    if x.ndim != 2:
        raise error(ValueError, f"eye_ needs a matrix, not shape {x.shape}")
    return constant_(x, np.eye(*x.shape, dtype=x.dtype))


def uniform_(x: Any, a: float = 0.0, b: float = 1.0) -> Any:
    """Uniform from `a` to `b`."""
    return constant_(x, random.uniform(a, b, x.shape, x.dtype))


def normal_(x: Any, mean: float = 0.0, std: float = 1.0) -> Any:
    """Normal."""
    return constant_(x, random.normal(mean, std, x.shape, x.dtype))


def trunc_normal_(x: Any, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Any:
    """Normal, but only from `a` to `b`. As in PyTorch, those are values, and not numbers of deviations."""
    from statistics import NormalDist  # slow to import, and seldom needed

    if not (std > 0 and a < b):
        raise error(ValueError, f"trunc_normal_ needs std > 0 and a < b, not std={std}, a={a} and b={b}")
    side = -1 if a > mean else 1  # probabilities are accurate only in the lower tail
    low, high = sorted(math.erfc(side * (mean - end) / std / math.sqrt(2)) / 2 for end in (a, b))
    if low == high:
        raise error(ValueError, f"a normal with mean {mean} and std {std} has no weight from {a} to {b}")
    shares = np.clip(random.uniform(low, high, x.size), math.ulp(0), math.nextafter(1, 0))
    standard = np.fromiter(map(NormalDist().inv_cdf, shares), float, x.size).reshape(x.shape)
    return constant_(x, np.clip(mean + side * std * standard, a, b))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through an activation. `param` is the slope of "leaky_relu"."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise error(ValueError, f"no gain is known for {nonlinearity!r}: choose from {[*_GAINS, 'leaky_relu']}")
    return _GAINS[nonlinearity]


def _fans(x: Any) -> dict[str, int]:
    if x.ndim < 2:
        raise error(ValueError, f"a weight needs an axis of outputs and one of inputs, not shape {x.shape}")
    field = math.prod(x.shape[2:])
    return {"fan_in": max(x.shape[1] * field, 1), "fan_out": max(x.shape[0] * field, 1)}


def _xavier(x: Any, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(x).values()))


def _kaiming(x: Any, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise error(ValueError, f'mode must be "fan_in" or "fan_out", not {mode!r}')
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(x)[mode])


def _uniform_with(x: Any, deviation: float) -> Any:
    return uniform_(x, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)


def xavier_uniform_(x: Any, gain: float = 1.0) -> Any:
    """Uniform, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _uniform_with(x, _xavier(x, gain))


def xavier_normal_(x: Any, gain: float = 1.0) -> Any:
    """Normal, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(x, 0, _xavier(x, gain))


def kaiming_uniform_(x: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Any:
    """Uniform, with the deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return _uniform_with(x, _kaiming(x, a, mode, nonlinearity))


def kaiming_normal_(x: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Any:
    """Normal, with the deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return normal_(x, 0, _kaiming(x, a, mode, nonlinearity))


def orthogonal_(x: Any, gain: float = 1.0) -> Any:
    """Orthonormal rows, or columns if they are fewer, times `gain`. The axes after the first count as one."""
    if x.ndim < 2:
        raise error(ValueError, f"orthogonal_ needs two axes or more, not shape {x.shape}")
    rows, columns = len(x), math.prod(x.shape[1:])
    q, r = np.linalg.qr(random.normal(size=(max(rows, columns), min(rows, columns))))
    q = q * np.copysign(gain, gain * np.diagonal(r))  # without these signs, some matrices would be likelier than others
    return constant_(x, (q.T if rows < columns else q).reshape(x.shape))
