"""`np.polynomial`, which runs as NumPy's own Python, but for its operators and its shortcuts for zeros.

NumPy drops a polynomial's highest coefficients if they are zero. Those that are being differentiated stay here, since
they have gradients like any others.
"""

from typing import Any

import numpy as np
from numpy import polynomial
from numpy.polynomial import polyutils

from jitgrad.follow.calls import follows, holds_traced, used
from jitgrad.libraries.forms import Original, is_differentiated
from jitgrad.libraries.poly import as_written, follow_operators
from jitgrad.trace.array import as_array

_SERIES: Any = polynomial.Polynomial.__base__
_FAMILIES = {"poly": "polynomial", "cheb": "chebyshev", "leg": "legendre", "lag": "laguerre"}
_FAMILIES |= {"herm": "hermite", "herme": "hermite_e"}


@follows(polyutils.trimseq)
def _trimmed(original: Original, seq: Any) -> Any:
    if not holds_traced(seq):
        return NotImplemented
    return seq if is_differentiated(seq) else as_written(original, seq)


def _raising_degree(original: Original, c: Any, *args: Any, **kwargs: Any) -> Any:
    """These return a constant that is zero as it is, so a constant goes in as a level line."""
    if not holds_traced((c, *args, *kwargs.values())):
        return NotImplemented
    if not is_differentiated(c) or (constant := as_array(used(c))).shape not in ((), (1,)):
        return as_written(original, c, *args, **kwargs)
    return as_written(original, np.append(constant, np.int8(0)), *args, **kwargs)[:-1]


for _prefix, _module in _FAMILIES.items():
    follows(*(getattr(getattr(polynomial, _module), _prefix + name) for name in ("int", "mulx")))(_raising_degree)


follow_operators(_SERIES, lambda x: [x.coef, x.domain, x.window])
