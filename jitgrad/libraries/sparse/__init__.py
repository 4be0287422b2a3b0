"""SciPy's sparse matrices on traced values. A trace fixes where a matrix has its entries, and computes their values."""

# Importing these fills the tables.
from jitgrad.libraries.sparse import construction, hooks, solving  # noqa: F401
