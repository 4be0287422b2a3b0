"""Roots and fixed points."""

import functools
import warnings
from typing import Any

from scipy import optimize

from jitgrad.follow import followed
from jitgrad.graph.body import Body, Nodes
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape
from jitgrad.libraries.forms import Original
from jitgrad.libraries.optimize.implicit import solution
from jitgrad.libraries.optimize.minima import stationary_squares
from jitgrad.libraries.optimize.results import solved
from jitgrad.libraries.solving.closures import (
    FLOAT,
    Closure,
    applied,
    array_of,
    called,
    floats_of,
    shaped,
    traced_function,
)
from jitgrad.libraries.solving.forms import Arguments, Result, extra_arguments, refuse, solver
from jitgrad.libraries.solving.host import on_host
from jitgrad.trace.array import Array, lift

_SLACK = 1e-4  # at the least: the solvers' own tolerances are far smaller
_TOLERANCES = ("tol", "xtol", "rtol")
_OF_SCALAR = "root converged iterations function_calls flag"


def _slack(given: Arguments) -> Any:
    options = given | (given.get("options") or {})
    return _SLACK + 10 * sum(options[name] for name in _TOLERANCES if options.get(name) is not None)


def _value(body: Body, inputs: Nodes) -> Node:
    return applied(body, inputs)[0]


def _root(x: Array, converged: Any, function: Closure, given: Arguments) -> Array:
    return solution(x, converged, _slack(given), functools.partial(_value, function.body), function.operands)


def _trace_functions(name: str, given: Arguments, shape: Shape, several: bool = False) -> None:
    """Replaces a function and its derivatives, which all keep the shape, with closures. It may return `several`."""
    args = extra_arguments(given)

    def results(function: Any, x: Array) -> list[Array]:
        found = followed(function)(x, *args)
        return [shaped(array_of(y), shape, name) for y in (found if several else [found])]

    for key in ("f", "func", "fprime", "fprime2"):
        if callable(given.get(key)):
            given[key] = traced_function(name, functools.partial(results, given[key]), shape)


def _with_full_output(original: Original, **given: Any) -> Any:
    return original(**given, full_output=True)[1]


def _scalar(original: Original, given: Arguments, key: str) -> Any:
    is_full = given.pop("full_output", False)
    _trace_functions(original.__name__, given, ())
    result = solved(original.__name__, functools.partial(_with_full_output, original), given, (), _OF_SCALAR)
    result.root = _root(result.root, result.converged, given[key], given)
    result.root.weak = key == "f"
    return (result.root, result) if is_full else result.root


@solver(optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748)
def _bracketed(original: Original, given: Arguments) -> Any:
    return _scalar(original, given, "f")


def _solution_of(original: Original, given: Arguments) -> Array:
    """For a solver that returns only the solution, in the shape of `x0`."""
    return on_host(original.__name__, lambda given: [original(**given)], [(given["x0"].shape, FLOAT)], given)[0]


@solver(optimize.newton)
def _newton(original: Original, given: Arguments) -> Any:
    x0 = given["x0"] = floats_of(given["x0"])
    if not x0.shape:
        return _scalar(original, given, "func")
    if given.get("full_output"):
        refuse("newton", "full_output for an array")
    _trace_functions("newton", given, x0.shape)
    return _root(_solution_of(original, given), True, given["func"], given)


@solver(optimize.root_scalar)
def _root_scalar(original: Original, given: Arguments) -> Result:
    several = any(given.get(key) and not callable(given[key]) for key in ("fprime", "fprime2"))
    _trace_functions("root_scalar", given, (), several)
    result = solved("root_scalar", original, given, (), _OF_SCALAR)
    result.root = _root(result.root, result.converged, given["f"], given)
    return result


def _moved(body: Body, inputs: Nodes) -> Node:
    return lift(Array(_value(body, inputs)) - Array(inputs[0]))


@solver(optimize.fixed_point)
def _fixed_point(original: Original, given: Arguments) -> Array:
    x0 = given["x0"] = floats_of(given["x0"])
    _trace_functions("fixed_point", given, x0.shape)
    x, (body, operands) = _solution_of(original, given), given["func"]
    return solution(x, True, _slack(given), functools.partial(_moved, body), operands)


def _trace_system(name: str, given: Arguments, function: str, jacobian: str) -> Shape:
    """Replaces a function of a vector and its Jacobian with closures. Returns the shape of the unknowns."""
    args, x0 = extra_arguments(given), floats_of(given["x0"])
    given["x0"] = x0 = x0.ravel() if given.get("method", "hybr") in ("hybr", "lm") else x0
    is_joint = bool(given.get(jacobian)) and not callable(given[jacobian])

    def residuals(x: Array) -> list[Array]:
        found = followed(given[function])(x, *args)
        values, *rest = map(array_of, found if is_joint else [found])
        return [shaped(values, x.shape, name) if given.get("method") != "lm" else values.ravel(), *rest]

    given[function] = traced_function(name, residuals, x0.shape)
    if callable(given.get(jacobian)):
        given[jacobian] = traced_function(name, lambda x: [called(given[jacobian], x, *args)], x0.shape)
    return x0.shape


def _fsolve(warns: bool, **given: Any) -> Any:
    x, details, status, message = optimize.fsolve(**given, full_output=True)
    if warns and status != 1:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return details | {"x": x, "status": status, "message": message}


@solver(optimize.fsolve)
def _system(original: Original, given: Arguments) -> Any:
    is_full, shape = given.pop("full_output", False), _trace_system("fsolve", given, "func", "fprime")
    result = solved("fsolve", functools.partial(_fsolve, not is_full), given, shape, "x status message nfev")
    x = _root(result.x, result.status == 1, given["func"], given)
    if not is_full:
        return x
    return x, Result(nfev=result.nfev, fvec=Array(given["func"](x.node)[0])), result.status, result.message


@solver(optimize.root)
def _general(original: Original, given: Arguments) -> Result:
    if given.get("callback") is not None:
        refuse("root", "callback")
    given["method"] = given.get("method", "hybr").lower()
    shape = _trace_system("root", given, "fun", "jac")
    result, function = solved("root", original, given, shape, "x success status message nfev"), given["fun"]
    if given["method"] == "lm":  # which also succeeds at a least sum of squares that is not zero
        conditions = functools.partial(stationary_squares, function.body)
        result.x = solution(result.x, result.success, _slack(given), conditions, function.operands)
    else:
        result.x = _root(result.x, result.success, function, given)
    result.fun = Array(function(result.x.node)[0])
    return result
