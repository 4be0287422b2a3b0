"""NumPy's functions on traced arrays, each written in primitives or in others of them."""

# Importing these fills the registry of NumPy functions.
from jitgrad.trace import sized  # noqa: F401
from jitgrad.trace.functions import (  # noqa: F401
    arrangement,
    assignment,
    complex,
    creation,
    einsum,
    fitting,
    histograms,
    indexing,
    linalg,
    numbers,
    numerics,
    ordering,
    products,
    reductions,
    selecting,
    shapes,
    special,
    statistics,
    ufuncs,
)
