"""Decompositions and functions of matrices. Importing this registers NumPy's spellings; `scipy_forms` has SciPy's.

LAPACK gives the values, and a rule gives the gradient. A rule is written in functions that have rules themselves, often
the one that it belongs to, which gives higher derivatives. The same code serves real and complex matrices.
"""

from jitgrad.libraries.linalg import numpy_forms  # noqa: F401
