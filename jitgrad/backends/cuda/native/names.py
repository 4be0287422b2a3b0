"""The names that the GPU's words and the simulator's are both made for."""

import os

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"

DTYPES = ("bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))

LIBRARY_FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log1p", "power", "floor", "ceil", "trunc", "rint", "copysign"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
)
