"""Rows of `special.table` for the ufuncs that only the distributions call, most of them private."""

from typing import Any

import numpy as np
from scipy.special import _ufuncs

from jitgrad.libraries.special.beta import betainc, betaincc, digamma_step
from jitgrad.libraries.special.shapes import beta_density
from jitgrad.libraries.special.table import Form, external, formula


def _flat(*values: Any) -> int:
    """The slope in a count."""
    return 0


def _binomial_by_p(y: Any, k: Any, n: Any, p: Any) -> Any:
    return n * (np.where(k > 0, _binomial(k - 1, n - 1, p), 0) - np.where(k < n, _binomial(k, n - 1, p), 0))


def _negative_binomial_by_p(y: Any, k: Any, n: Any, p: Any) -> Any:
    return y * n / p - np.where(k > 0, (n + k - 1) * _negative_binomial(k - 1, n, p), 0)


formula("_beta_pdf", lambda x, a, b: beta_density(a, b, x, 1 - x))
_binomial = external("_binom_pmf", _flat, _flat, _binomial_by_p)
formula("_binom_cdf", lambda k, n, p: np.where(k < n, betaincc(k + 1, n - k, p), 1))
formula("_binom_sf", lambda k, n, p: np.where(k < n, betainc(k + 1, n - k, p), 0))
_negative_binomial = external(
    "_nbinom_pmf", _flat, lambda y, k, n, p: y * (digamma_step(n, k) + np.log(p)), _negative_binomial_by_p
)
formula("_nbinom_cdf", lambda k, n, p: betainc(n, k + 1, p))
formula("_nbinom_sf", lambda k, n, p: betaincc(n, k + 1, p))
formula("_nbinom_mean", lambda n, p: n * (1 - p) / p)
formula("_nbinom_variance", lambda n, p: n * (1 - p) / (p * p))

_noncentral: Form = external(
    "_ncx2_pdf",
    lambda y, x, df, nc: 0.5 * (((df - 2) * y + nc * _noncentral(x, df + 2, nc)) / x - y),
    None,
    lambda y, x, df, nc: 0.5 * (_noncentral(x, df + 2, nc) - y),
)
external("_ncx2_sf", lambda y, *given: -_noncentral(*given), None, lambda y, x, df, nc: _noncentral(x, df + 2, nc))
for _name in {"chndtr", "_ncx2_cdf"}.intersection(vars(_ufuncs)):  # the second until SciPy 1.17
    external(_name, lambda y, *given: _noncentral(*given), None, lambda y, x, df, nc: -_noncentral(x, df + 2, nc))
external("_cosine_cdf", lambda y, x: np.cos(0.5 * x) ** 2 / np.pi)
if hasattr(_ufuncs, "_log1mexp"):  # from SciPy 1.16 on
    external("_log1mexp", lambda y, x: -1 / np.expm1(-x))
