"""Integrals. SciPy integrates the function, and its derivatives too, by Leibniz's rule."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import integrate, special

from jitgrad.autodiff.bundles import with_rule
from jitgrad.autodiff.loops.replay import placed
from jitgrad.errors import TraceError
from jitgrad.follow.calls import callee, follows
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Risk
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.libraries.forms import Original
from jitgrad.libraries.solving.closures import (
    FLOAT,
    Closure,
    applied,
    called,
    closed,
    floats_of,
    jacobians,
    shaped,
    traced_function,
    with_sources,
)
from jitgrad.libraries.solving.forms import Arguments, extra_arguments, refuse, solver
from jitgrad.libraries.solving.host import on_host
from jitgrad.libraries.solving.jumps import Switches
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift
from jitgrad.trace.functions.complex import interleaved
from jitgrad.trace.inputs import flatten
from jitgrad.trace.nests import Structure
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active

_TOLERANCE = 1.49e-8  # SciPy's default, both absolute and relative
_JUMP = "the integrand jumps at a place that moves with what is differentiated: split the integral there"
_OF_QUAD = ("epsabs", "epsrel", "limit", "points", "weight", "wvar", "maxp1", "limlst")

Options = tuple[Structure, tuple[Any, ...]]  # those of `quad`, with None for each that is an operand


def _converged(function: Callable[[float], Any], a: float, b: float, options: Arguments) -> float:
    """The integral, or NaN. An integral that cancels to about zero cannot meet a relative tolerance, and need not."""
    value, error, _, *complaint = integrate.quad(function, a, b, full_output=True, **options)
    is_close = error <= 1e3 * max(options["epsabs"], options["epsrel"] * abs(value))
    return value if not complaint or (is_close and "roundoff" in complaint[0].lower()) else np.nan


def _each_element(function: Any, jumps: Any, a: float, b: float, options: Arguments, scales: np.ndarray) -> list[Any]:
    """Each element has its own tolerance. They mostly share their points, so the function is evaluated once at each."""
    values: dict[float, np.ndarray] = {}

    def element(i: int, x: float) -> Any:
        return (values[x] if x in values else values.setdefault(x, function(x).ravel()))[i]

    options = {"epsabs": _TOLERANCE, "epsrel": _TOLERANCE} | options
    tolerances = enumerate(options["epsabs"] / scales.ravel())
    found = [_converged(functools.partial(element, i), a, b, options | {"epsabs": x}) for i, x in tolerances]
    if jumps and any(itertools.starmap(jumps, itertools.pairwise(sorted(values)))):
        raise TraceError(_JUMP)
    return [np.reshape(found, scales.shape)]


def _integral(value: Array, integrand: Closure, a: Node, b: Node, options: Arguments) -> Array:
    """The value of an integral, with its gradient."""
    leaves, structure = flatten(options)
    traced = [lift(x) for x in leaves if isinstance(x, Operand)]
    plain = structure, tuple(None if isinstance(x, Operand) else x for x in leaves)
    rule = functools.partial(_leibniz, integrand.body, plain)
    return with_rule(rule, [value], [a, b, *integrand.operands, *traced])[0]


def _at_limit(integrand: Closure, x: Node) -> Array:
    """An infinite limit does not move."""
    zeros = build.zeros(integrand.body.results[0])
    return Array(bodies.cond(lift(np.isinf(Array(x))), lambda: [zeros], lambda: integrand(x))[0])


def _derivatives(integrand: Closure, a: Node, b: Node, options: Arguments, places: Sequence[int]) -> Array:
    """The integral of the Jacobian by the operands in these places, side by side."""
    body, operands = integrand

    def jacobian(x: Node) -> Nodes:
        inputs, sources = with_sources(operands, places)
        return [build.concatenate(jacobians(applied(body, [x, *inputs])[0], sources), 1)]

    slopes, switches = closed(jacobian, ()), Switches(body, [0], [1 + i for i in places])
    jumps = closed(lambda x, y: [switches.jumps([x], [y], operands)], (), ()) if switches else None
    shape = slopes.body.results[0].shape
    # By a large operand the derivative is small, and so must the absolute tolerance be.
    scales = np.broadcast_to(np.concatenate([np.maximum(abs(Array(operands[i])), 1).ravel() for i in places]), shape)
    (value,) = on_host("quad", _each_element, [(shape, FLOAT)], slopes, jumps, a, b, options, scales)
    return _integral(value, slopes, a, b, options)


def _leibniz(body: Body, plain: Options, dys: Any, ys: Any, *arrays: Array, wanted: Sequence[Risk]) -> Any:
    (dy,), (a, b, *rest), count = dys, [x.node for x in arrays], len(body.parameters) - 1
    integrand, traced = Closure(body, rest[:count]), map(Array, rest[count:])
    options = plain[0].unflatten([next(traced) if x is None else x for x in plain[1]])
    if options.get("weight") and (any(wanted[:2]) or any(wanted[2 + count :])):
        refuse("quad", "a weight and a gradient for its limits or wvar", "put the weight in the integrand")
    parts = {
        i: lift(sign * (dy * _at_limit(integrand, x)).sum())
        for i, (x, sign) in enumerate([(a, -1), (b, 1)])
        if wanted[i]
    }
    if places := [i for i in range(count) if wanted[2 + i] and rest[i].size]:
        gradient = dy.ravel() @ _derivatives(integrand, a, b, options, places)
        pieces = np.split(gradient, list(itertools.accumulate(rest[i].size for i in places))[:-1])
        parts |= {2 + i: lift(piece.reshape(rest[i].shape)) for i, piece in zip(places, pieces)}
    return placed(parts, len(arrays))


def _run(original: Original, function: Any, a: float, b: float, options: Arguments) -> Any:
    return original(function, a, b, **options)


def _integrated(
    original: Original, function: Callable[[Array], Array], a: Any, b: Any, given: Arguments
) -> tuple[Any, ...]:
    """The integral and the estimate of its error."""
    name, limits = original.__name__, [lift(shaped(floats_of(x), (), original.__name__)) for x in (a, b)]
    integrand = traced_function(name, lambda x: [function(x)], ())
    outputs = [(integrand.body.results[0].shape, FLOAT), ((), FLOAT)]
    value, error = on_host(name, functools.partial(_run, original), outputs, integrand, *limits, given)
    options = {key: x for key, x in given.items() if key in _OF_QUAD}
    value = _integral(value, integrand, limits[0], limits[1], options)
    value.weak = error.weak = original is integrate.quad
    return value, Array(build.marker("stop_gradient", error.node), error.weak)


def _quad(function: Callable[[Array], Array], a: Any, b: Any, given: Arguments) -> tuple[Any, ...]:
    return _integrated(integrate.quad, lambda x: shaped(function(x), (), "quad"), a, b, given)


@solver(integrate.quad)
def _single(original: Original, given: Arguments) -> Any:
    if given.pop("full_output", False):
        refuse("quad", "full_output")
    args, function, a, b = extra_arguments(given), given.pop("func"), given.pop("a"), given.pop("b")
    if not given.pop("complex_func", False):
        return _quad(lambda x: called(function, x, *args), a, b, given)
    real = _quad(lambda x: called(function, x, *args).real, a, b, given)
    return tuple(map(complex_of, real, _quad(lambda x: called(function, x, *args).imag, a, b, given)))


@solver(integrate.quad_vec)
def _vector(original: Original, given: Arguments) -> Any:
    for key, usual in ("full_output", False), ("workers", 1):
        if given.pop(key, usual) != usual:
            refuse("quad_vec", key)
    args, function, a, b, kinds = extra_arguments(given), given.pop("f"), given.pop("a"), given.pop("b"), []

    def real(x: Array) -> Array:
        kinds.append((y := called(function, x, *args)).dtype.kind)
        return interleaved(y) if y.dtype.kind == "c" else y

    value, error = _integrated(original, real, a, b, given)
    return complex_of(value[..., 0], value[..., 1]) if "c" in kinds else value, error


@solver(integrate.dblquad, integrate.tplquad)
def _multiple(original: Original, given: Arguments) -> Any:
    """The estimate of the error is that of the outermost integral."""
    args, function = extra_arguments(given), given.pop("func")
    pairs = [("a", "b"), ("gfun", "hfun"), ("qfun", "rfun")]
    limits = [(given.pop(low), given.pop(high)) for low, high in pairs if low in given]

    def inner(*outer: Array) -> tuple[Any, ...]:
        if len(outer) == len(limits):
            return (called(function, *outer[::-1], *args),)
        a, b = (called(x, *outer) if callable(x) else x for x in limits[len(outer)])
        return _quad(lambda x: inner(*outer, x)[0], a, b, given)

    return inner()


@solver(integrate.nquad)
def _nested(original: Original, given: Arguments) -> Any:
    if given.get("full_output"):
        refuse("nquad", "full_output")
    args, ranges, options = tuple(given.get("args") or ()), given["ranges"], given.get("opts") or {}

    def inner(*outer: Array) -> tuple[Any, ...]:
        if (level := len(ranges) - len(outer) - 1) < 0:
            return (called(given["func"], *outer, *args),)
        both = ranges[level], options if isinstance(options, dict) else options[level]
        (a, b), chosen = (callee(x)(*outer, *args) if callable(x) else x for x in both)
        return _quad(lambda x: inner(x, *outer)[0], a, b, dict(chosen))

    return inner()


@follows(integrate.fixed_quad, hooked=True)
def _fixed(original: Original, func: Any, a: Any, b: Any, args: Any = (), n: int = 5) -> Any:
    """A weighted sum, which needs no rule."""
    if active.scope is None or any(not isinstance(x, Operand) and np.isinf(x) for x in (a, b)):
        return NotImplemented
    points, weights = special.roots_legendre(n)
    values = callee(func)((b - a) * (points + 1) / 2 + a, *args)
    return (b - a) / 2 * callee(np.sum)(callee(np.multiply)(weights, values), axis=-1), None
