"""`scipy.optimize`. SciPy finds the root or the minimum, and the implicit function theorem gives its derivatives."""

from jitgrad.libraries.optimize import minima, roots  # noqa: F401
