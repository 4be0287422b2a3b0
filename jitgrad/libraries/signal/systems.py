"""Linear systems, which run as SciPy's own Python, but for its shortcuts for zeros.

A zero that is being differentiated has a gradient like any other value.
"""

from typing import Any

import numpy as np
from scipy import signal

from jitgrad.follow.calls import holds_traced
from jitgrad.libraries.following import OWN_HOOKS, array, as_written, callee, follow_names, replaces, with_hooks
from jitgrad.trace.array import carries_gradient, lift


def _is_differentiated(x: Any) -> bool:
    return holds_traced(x) and carries_gradient(lift(array(x)))


@replaces(signal.normalize)
def _normalised(original: Any, b: Any, a: Any) -> Any:
    """SciPy drops the leading zeros of a numerator."""
    if not _is_differentiated(b):
        return as_written(original)(b, a)
    scale, a = as_written(original)(1.0, a)
    return (b := np.atleast_2d(array(b)) * scale)[0 if len(b) == 1 else ...], a


def _has_input(x: Any) -> Any:
    return _is_differentiated(x) or callee(np.any)(x)


OWN_HOOKS[(f"{signal.lsim.__module__}.lsim",)] = with_hooks(callee=lambda f: _has_input if f is np.any else callee(f))
follow_names(signal, "lti StateSpace TransferFunction bode cont2discrete dlsim freqresp impulse lsim ss2tf step tf2ss")
