"""Linear systems, which run as SciPy's own Python, but for its shortcuts at zero and one.

A coefficient that is being differentiated has a gradient there as it has anywhere else.
"""

from typing import Any

import numpy as np
from scipy import signal

from jitgrad.follow.calls import holds_traced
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
from jitgrad.libraries.forms import expect
from jitgrad.trace.array import carries_gradient, lift


def _is_differentiated(x: Any) -> bool:
    return holds_traced(x) and carries_gradient(lift(array(x)))


def _first(denominator: Any) -> Any:
    first = np.ravel(array(denominator))[0]
    expect(first != 0, "a denominator that is being differentiated cannot begin with zero")
    return first


@replaces(signal.normalize)
def _normalised(original: Any, b: Any, a: Any) -> Any:
    """SciPy drops leading zeros."""
    if _is_differentiated(a):
        _first(a)
    if not _is_differentiated(b):
        return as_written(original)(b, a)
    scale, a = as_written(original)(1.0, a)
    return (b := np.atleast_2d(array(b)) * scale)[0 if len(b) == 1 else ...], a


@replaces(signal.lfiltic)
def _initial_state(original: Any, b: Any, a: Any, y: Any, x: Any = None) -> Any:
    """SciPy does not divide by a first coefficient of one."""
    if _is_differentiated(a):
        b, a = array(b) / (first := _first(a)), array(a) / first
    return as_written(original)(b, a, y, x)


@replaces(signal.freqresp)
def _response(original: Any, system: Any, w: Any = None, n: int = 10000) -> Any:
    """SciPy goes by way of the roots, which have no derivative if one is repeated or a numerator begins with zero."""
    if isinstance(system, list | tuple):
        system = callee(signal.lti)(*system)
    if isinstance(system, signal.StateSpace) and isinstance(system, signal.lti) and system.D.shape == (1, 1):
        system = callee(system.to_tf)()
    return as_written(original)(system, w, n)


def _has_input(x: Any) -> Any:
    return _is_differentiated(x) or callee(np.any)(x)


OWN_HOOKS[(f"{signal.lsim.__module__}.lsim",)] = with_hooks(callee=lambda f: _has_input if f is np.any else callee(f))
follow_names(signal, "lti StateSpace TransferFunction bode cont2discrete dlsim freqresp impulse lsim ss2tf step tf2ss")
follow_methods(signal.lti, ("bode", "freqresp", "impulse", "output", "step"))
