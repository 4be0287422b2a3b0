"""The forms that twins call in place of Python's, NumPy's and Numba's functions, so that those take traced values."""

# Importing these fills the table.
from jitgrad.follow.table import (  # noqa: F401
    callbacks,
    complex,
    conversions,
    effects,
    functions,
    iterables,
    kernels,
    numbers,
    objects,
    subclasses,
    tables,
    type_tests,
)
