"""`scipy.optimize`. SciPy finds the root or the minimum, and the implicit function theorem gives its derivatives."""

from scipy import optimize

from jitgrad.libraries.following import follow_names
from jitgrad.libraries.optimize import fits, minima, roots  # noqa: F401

follow_names(optimize, "rosen rosen_der rosen_hess")
