"""`scipy.stats`. The formulas are SciPy's own, which are followed; this package has what they need around them."""

from jitgrad.libraries.stats import descriptive, multivariate, numerical, selections, special_cases, ufuncs, univariate  # noqa: F401
