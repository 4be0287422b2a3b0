"""Linear systems, which run as SciPy's own Python, but for its shortcuts at zero and one.

A coefficient that is being differentiated has a gradient there as it has anywhere else.
"""

from typing import Any

import numpy as np
from scipy import linalg, signal

from jitgrad.libraries.following import (
    OWN_HOOKS,
    array,
    as_written,
    callee,
    follow_methods,
    follow_names,
    replaces,
    with_hooks,
)
from jitgrad.libraries.forms import Original, expect, is_differentiated
from jitgrad.libraries.poly import with_imaginary_parts


def _first(denominator: Any) -> Any:
    first = np.ravel(array(denominator))[0]
    expect(first != 0, "a denominator that is being differentiated cannot begin with zero")
    return first


@replaces(signal.normalize)
def _normalised(original: Original, b: Any, a: Any) -> Any:
    """SciPy drops leading zeros."""
    if is_differentiated(a):
        _first(a)
    if not is_differentiated(b):
        return as_written(original)(b, a)
    scale, a = as_written(original)(1.0, a)
    return (b := np.atleast_2d(array(b)) * scale)[0 if len(b) == 1 else ...], a


@replaces(signal.lfiltic)
def _initial_state(original: Original, b: Any, a: Any, y: Any, x: Any = None) -> Any:
    """SciPy does not divide by a first coefficient of one."""
    if is_differentiated(a):
        b, a = array(b) / (first := _first(a)), array(a) / first
    return as_written(original)(b, a, y, x)


@replaces(signal.freqresp)
def _response(original: Original, system: Any, w: Any = None, n: int = 10000) -> Any:
    """SciPy goes by way of the roots, which have no derivative if one is repeated or a numerator begins with zero."""
    if isinstance(system, list | tuple):
        system = callee(signal.lti)(*system)
    if isinstance(system, signal.StateSpace) and isinstance(system, signal.lti) and system.D.shape == (1, 1):
        system = callee(system.to_tf)()
    return as_written(original)(system, w, n)


def _has_input(x: Any) -> Any:
    return is_differentiated(x) or callee(np.any)(x)


@replaces(signal.zpk2tf)
def _transfer_function(original: Original, z: Any, p: Any, k: Any) -> tuple[Any, Any]:
    """SciPy drops the imaginary parts for roots in conjugate pairs."""
    b, a, z, p = (np.atleast_1d(array(x)) for x in (*as_written(original)(z, p, k), z, p))
    if z.ndim == 1:
        b = with_imaginary_parts(b, z, array(k))
    else:
        b = np.stack([with_imaginary_parts(*row) for row in zip(b, z, np.broadcast_to(array(k), len(z)))])
    return b, with_imaginary_parts(a, p)


@replaces(signal.lsim)
def _simulated(original: Original, system: Any, U: Any, T: Any, X0: Any = None, interp: bool = True) -> Any:
    """SciPy lets `X0` decay from time zero until the first time, but skips that step if the first time is zero."""
    if X0 is not None and is_differentiated(T):
        model = system if isinstance(system, signal.lti | signal.dlti) else callee(signal.lti)(*system)
        start, A = np.ravel(array(T))[0], array(callee(model.to_ss)().A)
        X0 = np.dot(np.broadcast_to(array(X0), len(A)), callee(linalg.expm)(A.T * np.where(start == 0, start, 0)))
    return as_written(original)(system, U, T, X0, interp)


OWN_HOOKS[(f"{signal.lsim.__module__}.lsim",)] = with_hooks(callee=lambda f: _has_input if f is np.any else callee(f))
follow_names(signal, "lti StateSpace TransferFunction bode cont2discrete dlsim freqresp impulse lsim ss2tf step tf2ss")
follow_methods(signal.lti, ("bode", "freqresp", "impulse", "output", "step"))
