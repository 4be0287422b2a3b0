"""Importing this registers SciPy's spellings."""

from jitgrad.libraries.linalg import scipy_decompositions, scipy_functions, scipy_solvers, special_matrices  # noqa: F401
