"""The older ways to ask for a minimum: `curve_fit`, `leastsq`, and `fmin` with its kin."""

import functools
import inspect
from typing import Any

import numpy as np
from scipy import optimize

from jitgrad.follow.calls import callee, used
from jitgrad.graph import build
from jitgrad.libraries.forms import Original, expect
from jitgrad.libraries.optimize.minima import least, minimum, refuse_options, sides, traced_objective
from jitgrad.libraries.optimize.results import solved
from jitgrad.libraries.solving.closures import (
    FLOAT,
    array_of,
    called,
    floats_of,
    jacobians,
    traced_function,
)
from jitgrad.libraries.solving.forms import Arguments, extra_arguments, solver
from jitgrad.libraries.solving.host import COUNT, on_host
from jitgrad.linalg import solve_triangular
from jitgrad.trace.array import Array
from jitgrad.trace.stable import surrogate


def _run(original: Original, **given: Any) -> Any:
    found = original(**given)
    return found[2] | {"x": found[0]} if type(found) is tuple else {"x": found}


@solver(optimize.fmin, optimize.fmin_powell, optimize.fmin_bfgs, optimize.fmin_cg, optimize.fmin_l_bfgs_b)
@solver(optimize.brent, optimize.golden, optimize.fminbound)
def _minimised(original: Original, given: Arguments) -> Any:
    name, key, args = original.__name__, "f" if "f" in given else "func", extra_arguments(given)
    refuse_options(name, given)
    function, fprime, shape = given[key], given.get("fprime"), ()
    if "x0" in given:
        given["x0"] = floats_of(given["x0"]).ravel()
        shape = given["x0"].shape
    has_details = original is optimize.fmin_l_bfgs_b
    gives_gradient = has_details and not (fprime or given.get("approx_grad"))
    given[key] = traced_objective(name, function, args, shape, gives_gradient)
    if fprime:
        given["fprime"] = traced_function(name, lambda x: [called(fprime, x, *args)], shape)
    result = solved(name, functools.partial(_run, original), given, shape, "x" + " warnflag nit funcalls" * has_details)
    bounds = (given["x1"], given["x2"]) if "x1" in given else sides(given.get("bounds"))
    x = minimum(vars(result).pop("x"), True, given[key], bounds)
    return (x, Array(given[key](x.node)[0]), result) if has_details else x


@solver(optimize.leastsq)
def _leastsq(original: Original, given: Arguments) -> Any:
    refuse_options("leastsq", given)
    args, x0 = extra_arguments(given), floats_of(given["x0"]).ravel()
    for key, shape in ("func", np.ravel), ("Dfun", np.atleast_2d):
        if function := given.get(key):
            given[key] = traced_function("leastsq", lambda x: [shape(called(function, x, *args))], x0.shape)  # noqa: B023
    x, status = on_host("leastsq", lambda given: original(**given), [(x0.shape, FLOAT), COUNT], given | {"x0": x0})
    return least(x, status <= 4, given["func"], {})[0], status


def _fitted(residuals: Any, size: int, count: int, given: Arguments) -> Any:
    def model(_: None, *p: float) -> Any:
        return residuals(np.array(p))

    names = [inspect.Parameter(f"p{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(size + 1)]
    vars(model)["__signature__"] = inspect.Signature(names)  # without `p0`, SciPy counts the parameters
    return optimize.curve_fit(model, None, np.zeros(count), **given)


@solver(optimize.curve_fit)
def _curve_fit(original: Original, given: Arguments) -> Any:
    """SciPy fits the weighted residuals to zero. It takes their Jacobian by differences, whatever `jac` is."""
    refuse_options("curve_fit", given)
    function, xdata, sigma = given.pop("f"), used(given.pop("xdata")), given.pop("sigma", None)
    ydata = floats_of(given.pop("ydata"))
    xdata = floats_of(xdata) if isinstance(xdata, list | tuple | np.ndarray | Array) else xdata
    if given.pop("check_finite", None) is not False:
        for values in filter(lambda x: isinstance(x, Array), (xdata, ydata)):
            expect(np.isfinite(values), "array must not contain infs or NaNs")
    if callable(given.get("jac")):
        del given["jac"]
    if given.get("p0") is None:
        parameters = inspect.signature(function).parameters.values()
        size = sum(x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters) - 1
        expect(size > 0, "curve_fit cannot tell the number of parameters: pass p0")
    else:
        size = floats_of(given["p0"]).size

    def weighted(p: Array) -> list[Array]:
        errors = array_of(callee(function)(xdata, *p)) - ydata
        if sigma is None or (spread := floats_of(sigma)).ndim < 2:
            return [(errors if sigma is None else errors / spread).ravel()]
        return [solve_triangular(np.linalg.cholesky(spread), errors, lower=True)]

    residuals = traced_function("curve_fit", weighted, (size,))
    count = residuals.body.results[0].size
    outputs = [((size,), FLOAT), ((size, size), FLOAT)]
    p, covariance = on_host("curve_fit", _fitted, outputs, residuals, size, count, given)
    p = least(p, True, residuals, given)[0]
    errors = residuals(source := build.marker("identity", p.node))[0]
    inverse = np.linalg.pinv(Array(jacobians(errors, [source])[0]))
    variance = 1 if given.get("absolute_sigma") else np.square(Array(errors)).sum() / (count - size)
    formula, spread = variance * inverse @ inverse.T, np.sqrt(np.diagonal(covariance))
    # SciPy has another formula for a robust loss, and may find another rank.
    holds = (abs(formula - covariance) <= 0.1 * np.outer(spread, spread)).all() & (
        given.get("loss", "linear") == "linear"
    )
    return p, surrogate(covariance, formula * np.where(holds, 1.0, np.nan))
