"""Tracing: arrays that record what NumPy code does to them, as graph nodes."""

# Importing these fills the registry of NumPy functions.
from jitgrad.trace import (  # noqa: F401
    arrangement,
    assignment,
    creation,
    einsum,
    indexing,
    linalg,
    numerics,
    ordering,
    products,
    reductions,
    shapes,
    shortcuts,
    special,
    statistics,
    ufuncs,
)
