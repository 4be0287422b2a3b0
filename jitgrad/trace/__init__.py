"""Tracing: arrays that record what NumPy code does to them, as graph nodes."""

# Importing these fills the registry of NumPy functions.
from jitgrad.trace import indexing, linalg, ordering, products, reductions, shapes, special, ufuncs  # noqa: F401
