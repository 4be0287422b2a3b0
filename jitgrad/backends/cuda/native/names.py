"""The names that the GPU's words and the simulator's are both made for."""

import os

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"

DTYPES = ("bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))

_NAMED_AS_IN_C = (
    *("sqrt", "cbrt", "hypot", "exp", "exp2", "expm1", "log", "log1p", "erf", "erfc"),
    *("floor", "ceil", "trunc", "rint", "copysign", "fmod", "nextafter"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
# The functions of floats that libdevice supplies, and its name for each.
LIBRARY_FUNCTIONS = {name: name for name in _NAMED_AS_IN_C} | {"absolute": "fabs", "power": "pow", "gammaln": "lgamma"}
