"""Tracing: arrays that record what NumPy code does to them, as graph nodes."""

# Importing these fills the registry of NumPy functions.
from jitgrad.trace import indexing, products, reductions, shapes, ufuncs  # noqa: F401
