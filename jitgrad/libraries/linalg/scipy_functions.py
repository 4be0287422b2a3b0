"""SciPy's spellings of the functions of matrices."""

from typing import Any

import numpy as np
import scipy.linalg as scipy

from jitgrad.libraries.linalg import functions
from jitgrad.libraries.linalg.matrices import matrices, one_norm
from jitgrad.libraries.linalg.scipy_calls import form_of
from jitgrad.trace.array import as_array


def _square(name: str, a: Any) -> Any:
    a = as_array(a)
    return matrices(name, a.reshape(1, 1) if a.size == 1 and a.ndim < 2 else a)[0]


@form_of(scipy.expm)
def expm(A: Any) -> Any:
    return functions.expm(_square("expm", A))


@form_of(scipy.sqrtm)
def sqrtm(A: Any, disp: bool = True) -> Any:
    root = functions.sqrtm(a := _square("sqrtm", A))
    return root if disp else (root, np.linalg.matrix_norm(root @ root - a) ** 2 / np.linalg.matrix_norm(a))


@form_of(scipy.logm)
def logm(A: Any, disp: bool = True) -> Any:
    logarithm = functions.logm(a := _square("logm", A))
    return logarithm if disp else (logarithm, one_norm(expm(logarithm) - a) / one_norm(a))


@form_of(scipy.fractional_matrix_power)
def fractional_matrix_power(A: Any, t: Any) -> Any:
    if isinstance(t, int | float | np.generic) and t == int(t):
        return np.linalg.matrix_power(as_array(A), int(t))
    return expm(t * logm(A))


def _even_and_odd(a: Any, name: str, sign: int) -> tuple[Any, Any]:
    """The cosine and the sine; or with a `sign` of one, the hyperbolic ones. No difference can cancel in them."""
    a = _square(name, a)
    n, zeros = a.shape[-1], np.zeros_like(a)
    both = functions.expm(np.block([[zeros, a], [sign * a, zeros]]))
    return both[..., :n, :n], both[..., :n, n:]


for _names, _sign in ((("cosm", "sinm", "tanm"), -1), (("coshm", "sinhm", "tanhm"), 1)):
    for _name, _pick in zip(_names, (lambda even, odd: even, lambda even, odd: odd, np.linalg.solve)):
        form_of(getattr(scipy, _name))(lambda A, form=(_name, _sign), pick=_pick: pick(*_even_and_odd(A, *form)))
