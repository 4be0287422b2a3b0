"""The special functions that are primitives, on traced arrays. `libraries.special` has the rest of SciPy's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.elementwise import AT_KINKS, zeroed
from jitgrad.graph.special import ON_ARRAYS
from jitgrad.trace import stable
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.ufuncs import apply
from jitgrad.trace.operand import FUNCTIONS, is_weak


def float_dtype(*operands: Any) -> np.dtype:
    """SciPy computes in float64 unless it is given float32. Python numbers widen nothing here, as elsewhere."""
    single = {as_array(x).dtype for x in operands if not is_weak(x)} == {np.dtype(np.float32)}
    return np.dtype(np.float32 if single else np.float64)


def on_floats(definition: Callable[..., Any], *operands: Any) -> Any:
    dtype = float_dtype(*operands)
    return definition(*(Array(lift(x, dtype)) for x in operands))


def _primitive(name: str, *operands: Array) -> Array:
    return apply(name, *(x.node for x in operands))


@stable.named
def times_logarithm(x: Any, y: Any, *, plus_one: bool) -> Any:
    """`x * log(y)` or `x * log1p(y)`, but zero where `x` is, unless `y` is NaN."""
    return np.where((x == 0) & (y == y), 0, x * (np.log1p(y) if plus_one else np.log(y)))


for _name, _function in (ON_ARRAYS | AT_KINKS).items():
    FUNCTIONS[_function] = partial(on_floats, partial(_primitive, _name))
FUNCTIONS[zeroed] = lambda x: stable.surrogate(Array(build.zeros(x)), x)
