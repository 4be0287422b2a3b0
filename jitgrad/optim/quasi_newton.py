"""SciPy's L-BFGS-B on the parameters of a model."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.autodiff.transforms import variable_gradients
from jitgrad.compiled import jit
from jitgrad.errors import TraceError, error
from jitgrad.follow import followed
from jitgrad.optim.groups import variables_in
from jitgrad.trace.flat import ravel
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable


def _assign(variables: tuple[Variable, ...], vector: Any) -> None:
    for variable, value in zip(variables, ravel(variables)[1](vector)):
        variable.assign(value)


def _value_and_gradient(loss: Callable[..., Any], variables: tuple[Variable, ...], vector: Any, *args: Any) -> Any:
    _assign(variables, vector)
    value, pairs = variable_gradients(lambda: followed(loss)(*args), variables, False)
    if not pairs:
        raise error(ValueError, "the loss depends on none of the trainable Variables")
    gradients = {variable: gradient for gradient, variable in pairs}
    return value, ravel([gradients[x] if x in gradients else np.zeros_like(x) for x in variables])[0].astype(np.float64)


def lbfgs(
    variables: Any,
    loss: Callable[..., Any],
    *args: Any,
    callback: Callable[..., Any] | None = None,
    backend: str = "cpu",
    **options: Any,
) -> Any:
    """Minimizes `loss(*args)` by SciPy's L-BFGS-B, leaves the solution in `variables`, and returns SciPy's result.

    `variables` is a Module, or any nest of Modules and Variables. `callback` and the `options`, such as `maxiter`,
    `maxcor`, `ftol` and `gtol`, are SciPy's. After an exception or Ctrl-C, the Variables have the best values so far.
    """
    from scipy.optimize import minimize

    if active.scope:
        raise error(TraceError, "lbfgs compiles the loss itself: call it outside jit, grad and any tape")
    if not callable(loss):
        raise error(TypeError, "lbfgs takes (variables, loss, *args), with a function for loss")
    trained = tuple(dict.fromkeys(x for x, _ in variables_in(variables) if x.trainable))
    if not trained:
        raise error(ValueError, "lbfgs needs at least one trainable Variable")
    compiled = jit(functools.partial(_value_and_gradient, loss, trained), backend)
    lowest, best = math.inf, ravel(trained)[0].astype(np.float64)

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal lowest, best
        value, gradient = compiled(vector, *args)
        if float(value) < lowest:
            lowest, best = float(value), vector.copy()
        return float(value), np.asarray(gradient)

    try:
        result = minimize(objective, best, jac=True, method="L-BFGS-B", callback=callback, options=options)
        best = result.x
    finally:
        _assign(trained, best)
    return result
