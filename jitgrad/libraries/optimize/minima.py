"""Minima. There the gradient is zero, except along the unknowns that a bound holds."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.linear import filled
from jitgrad.errors import TraceError
from jitgrad.follow import followed
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape
from jitgrad.libraries.forms import Original
from jitgrad.libraries.optimize.implicit import solution
from jitgrad.libraries.optimize.results import solved
from jitgrad.libraries.solving.closures import (
    Closure,
    applied,
    array_of,
    called,
    closed,
    floats_of,
    jacobians,
    shaped,
    traced_function,
    with_sources,
)
from jitgrad.libraries.solving.forms import Arguments, Result, extra_arguments, refuse, solver
from jitgrad.trace.array import Array, lift

_SLACK = 1e-2  # minimisers stop much further from their solutions than root finders do
_IGNORING_BOUNDS = ("bfgs", "cg", "newton-cg", "dogleg", "trust-ncg", "trust-krylov", "trust-exact")
# The robust losses of `least_squares`, as functions of a squared residual.
_LOSSES: dict[str, Callable[[Any], Any]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _gradient(y: Node, x: Node, seed: Node | None = None) -> Node:
    return filled(pullback([y], [seed or build.constant(1, y.dtype)], [x]), [x])[0]


def stationary_squares(body: Body, inputs: Nodes) -> Node:
    inputs, (x,) = with_sources(inputs, [0])
    residuals = applied(body, inputs)[0]
    return _gradient(residuals, x, residuals)


def _stationary(body: Body, inputs: Nodes) -> Node:
    inputs, (x,) = with_sources(inputs, [0])
    return _gradient(applied(body, inputs)[0], x)


def _stationary_within(body: Body, inputs: Nodes) -> Node:
    """The last inputs are the bounds. One holds an unknown if a Newton step along that alone would cross it."""
    (*inputs, low, high), (source,) = with_sources(inputs, [0])
    x, slope = Array(source), Array(_stationary(body, inputs))
    curvature = abs(np.diagonal(Array(jacobians(slope.node, [source])[0]))).reshape(x.shape)
    above, below = x - Array(low), x - Array(high)
    return lift(np.where(above * curvature < slope, above, np.where(below * curvature > slope, below, slope)))


def minimum(x: Array, success: Array | bool, objective: Closure, bounds: Any) -> Array:
    limits = [] if bounds is None else [lift(np.broadcast_to(floats_of(side), x.shape)) for side in bounds]
    conditions = functools.partial(_stationary_within if limits else _stationary, objective.body)
    return solution(x, success, _SLACK, conditions, [*objective.operands, *limits])


def sides(bounds: Any) -> Any:
    """The lower and the upper bounds, from a pair for each unknown."""
    if bounds is None or isinstance(bounds, optimize.Bounds):
        return bounds and (bounds.lb, bounds.ub)
    ends = enumerate((-np.inf, np.inf))
    return [[end if pair[i] is None else pair[i] for pair in bounds] for i, end in ends]


def least(x: Array, success: Array | bool, residuals: Closure, given: Arguments) -> tuple[Array, Closure]:
    """`x` as the minimum of a sum of squares, under the options of `least_squares`; and that cost."""
    scale, bounds = given.get("f_scale", 1.0), given.get("bounds")
    rho = _LOSSES.get(given.get("loss", "linear"), _LOSSES["linear"])  # SciPy refuses any other name
    cost = closed(lambda x: [lift(scale**2 / 2 * rho(np.square(Array(residuals(x)[0]) / scale)).sum())], x.shape)
    return minimum(x, success, cost, sides(bounds) if isinstance(bounds, optimize.Bounds) else bounds), cost


def refuse_options(name: str, given: Arguments) -> None:
    for key in ("callback", "constraints", "workers", "full_output", "retall", "nan_policy"):
        if given.get(key):
            refuse(name, key)
    for key in ("method", "loss"):
        if callable(given.get(key)):
            refuse(name, f"a function as its {key}")


def traced_objective(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], shape: Shape, gives_gradient: bool = False
) -> Closure:
    """The user's function, which returns a scalar, or that and its gradient."""

    def objective(x: Array) -> list[Array]:
        found = followed(function)(x, *args)
        value, *rest = map(array_of, found if gives_gradient else [found])
        return [shaped(value, (), name), *rest]

    return traced_function(name, objective, shape)


@solver(optimize.minimize)
def _minimize(original: Original, given: Arguments) -> Result:
    refuse_options("minimize", given)
    args, x0 = extra_arguments(given), np.atleast_1d(floats_of(given["x0"]))
    given |= {"x0": x0, "fun": traced_objective("minimize", given["fun"], args, x0.shape, given.get("jac") is True)}
    for key in ("jac", "hess", "hessp"):
        if callable(derivative := given.get(key)):
            shapes = [x0.shape] * (1 + (key == "hessp"))
            given[key] = traced_function("minimize", lambda *xs, f=derivative: [called(f, *xs, *args)], *shapes)
    result = solved("minimize", original, given, x0.shape, "x success status message nfev nit")
    bounds = None if str(given.get("method")).lower() in _IGNORING_BOUNDS else given.get("bounds")
    result.x = minimum(result.x, result.success, given["fun"], sides(bounds))
    result.fun = Array(given["fun"](result.x.node)[0])
    return result


@solver(optimize.minimize_scalar)
def _minimize_scalar(original: Original, given: Arguments) -> Result:
    name, args = "minimize_scalar", extra_arguments(given)
    refuse_options(name, given)
    given["fun"] = traced_objective(name, given["fun"], args, ())
    result = solved(name, original, given, (), "x success message nfev nit")
    result.x = minimum(result.x, result.success, given["fun"], given.get("bounds"))
    result.fun = Array(given["fun"](result.x.node)[0])
    return result


@solver(optimize.least_squares)
def _least_squares(original: Original, given: Arguments) -> Result:
    name, x0 = "least_squares", np.atleast_1d(floats_of(given["x0"]))
    refuse_options(name, given)
    args, keywords = tuple(given.pop("args", ())), given.pop("kwargs", None) or {}

    def trace(function: Any, shape: Any) -> Closure:
        return traced_function(name, lambda x: [shape(array_of(followed(function)(x, *args, **keywords)))], x0.shape)

    residuals = trace(given["fun"], np.atleast_1d)
    given |= {"x0": x0, "fun": residuals}
    if callable(given.get("jac")):
        given["jac"] = trace(given["jac"], np.atleast_2d)
    result = solved(name, original, given, x0.shape, "x success status message nfev")
    result.x, cost = least(result.x, result.success, residuals, given)
    x = build.marker("identity", result.x.node)
    result.fun, result.cost = Array(residuals(x)[0]), Array(cost(x)[0])
    if given.get("loss", "linear") == "linear":
        with contextlib.suppress(TraceError):  # the function may have no gradient
            result.jac = Array(jacobians(result.fun.node, [x])[0])
    return result
