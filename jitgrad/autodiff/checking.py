"""Checks of gradients against finite differences."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from jitgrad.autodiff.jacobians import jvp, vjp
from jitgrad.errors import TraceError, error
from jitgrad.follow import followed
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import scoped
from jitgrad.trace.holder import Holder, with_parameters
from jitgrad.trace.inputs import flatten, host_array, is_array, is_number_list, subscripts
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable

Flat = Callable[..., tuple[Any, ...]]  # from floating-point arrays to floating-point arrays

_MODES = ("forward", "reverse")


def _is_floating(x: Any) -> bool:
    if not (is_array(x) or is_number_list(x) or isinstance(x, float | complex)):
        return False
    return (x.dtype if isinstance(getattr(x, "dtype", None), np.dtype) else host_array(x).dtype).kind in "fc"


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.result_type(x, np.float64))


def _traced(function: Flat, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The function sees traced arrays whichever input moves, so it runs the same code and cannot change them."""
    return function(*(x if isinstance(x, Variable) else Array(lift(x), shared=True) for x in inputs))


class _Checker:
    def __init__(self, inputs: list[Any], names: list[str], step: float | None, tolerance: float | None) -> None:
        self.inputs, self.names, self.step, self.tolerance = inputs, names, step, tolerance
        self.random = np.random.default_rng(0)

    def directions(self, likes: Sequence[Any]) -> tuple[np.ndarray, ...]:
        draw = self.random.standard_normal
        found = (draw(x.shape) + 1j * draw(x.shape) if x.dtype.kind == "c" else draw(x.shape) for x in likes)
        return tuple(np.asarray(direction, x.dtype) for direction, x in zip(found, likes))

    @contextmanager
    def restoring(self) -> Iterator[None]:
        held = {x: x.numpy() for x in self.inputs if isinstance(x, Variable)}
        try:
            yield
        finally:
            for variable, value in held.items():
                variable.assign(value)

    def values(self, function: Flat, index: int, shift: Any) -> list[np.ndarray]:
        """The results with one input shifted."""
        inputs, x = list(self.inputs), self.inputs[index]
        with self.restoring():
            inputs[index] = x.assign(x + shift) if isinstance(x, Variable) else np.asarray(x + shift)
            return [np.array(y) for y in scoped(_traced)(function, inputs)]

    def slope(self, function: Flat, mode: str, index: int, direction: Any, weights: tuple[Any, ...]) -> float:
        """The derivative of the weighted sum of the results, as one input moves in a direction."""

        def alone(x: Any) -> tuple[Any, ...]:
            return _traced(function, [*self.inputs[:index], x, *self.inputs[index + 1 :]])

        with self.restoring():
            if mode == "reverse":
                return np.vdot(vjp(alone, self.inputs[index])[1](weights)[0], direction).real
            return sum(np.vdot(*x).real for x in zip(weights, jvp(alone, [self.inputs[index]], [direction])[1]))

    def compare(self, function: Flat, modes: Sequence[str], label: str) -> None:
        for i, (name, direction) in enumerate(zip(self.names, self.directions(self.inputs))):
            centre = self.values(function, i, 0)
            precision = max(float(np.finfo(x.dtype).eps) for x in (direction, *centre))
            step, tolerance = self.step or precision ** (1 / 3), self.tolerance or 4 * precision ** (1 / 3)
            above, below = (self.values(function, i, shift * direction) for shift in (step, -step))
            weights = self.directions(centre)
            slopes = [(w.conj() * (_widened(a) - b)).real / (2 * step) for w, a, b in zip(weights, above, below)]
            expected = sum(map(np.sum, slopes))
            rounding = 8 * precision / step * sum(np.sum(abs(w * y)) for w, y in zip(weights, centre))
            scale = np.sqrt(sum(np.sum(slope**2) for slope in slopes))
            for mode in modes:
                found = self.slope(function, mode, i, direction, weights)
                if not abs(found - expected) <= tolerance * max(scale, step) + rounding:
                    message = f"along a random direction it is {found}, but finite differences give {expected}"
                    raise error(AssertionError, f"the {mode}{label} derivative for {name} is wrong: {message}")

    def check(self, function: Flat, order: int, modes: Sequence[str], label: str = "") -> None:
        self.compare(function, modes, label)
        for mode in modes if order > 1 else ():
            self.check(self.derivative(function, mode), order - 1, modes, f"-over-{mode}{label}")

    def derivative(self, function: Flat, mode: str) -> Flat:
        if mode == "forward":
            tangents = self.directions(self.inputs)
            return lambda *inputs: jvp(function, inputs, tangents)[1]
        weights = self.directions(self.values(function, 0, 0))
        return lambda *inputs: vjp(function, *inputs)[1](weights)


def check_grads(
    function: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    modes: Sequence[str] = _MODES,
    step: float | None = None,
    tolerance: float | None = None,
) -> None:
    """Raises AssertionError unless the derivatives of `function(*args)` agree with central differences, up to `order`.

    Each floating-point leaf of `args` is moved in a random direction, the same on every run; other leaves are held.
    Arrays are checked in float64, and Variables in their own dtype. `modes` are "forward" and "reverse", and higher
    orders check each over each. `step` and the relative `tolerance` default to what the precision allows.
    """
    if active.scope:
        raise error(TraceError, "check_grads needs values: call it outside jit, grad and tapes")
    if not isinstance(args, tuple | list):
        raise error(TypeError, "check_grads takes a tuple of arguments: write check_grads(f, (x,))")
    if order < 1 or not modes or not {*modes} <= {*_MODES}:
        raise error(ValueError, f"order must be 1 or more and modes some of {_MODES}, not {order} and {modes!r}")
    leaves, structure = flatten(tuple(args))
    count, paths = len(leaves), structure.paths()
    for path, holder in [(path, x) for path, x in zip(paths, leaves) if isinstance(x, Holder)]:
        for name, parameter in with_parameters(holder).items():  # the function finds these through their Module
            leaves.append(parameter)
            paths.append((*path, name))
    places = [i for i, x in enumerate(leaves) if _is_floating(x)]

    def flat(*inputs: Any) -> tuple[Any, ...]:
        given = dict(enumerate(leaves)) | dict(zip(places, inputs))
        results = tuple(
            filter(_is_floating, flatten(followed(function)(*structure.unflatten(map(given.get, range(count)))))[0])
        )
        if not results:
            raise error(TypeError, "the function has no floating-point result to check")
        return results

    if not places:
        raise error(TypeError, "check_grads found no floating-point argument")
    inputs = [leaves[i] if isinstance(leaves[i], Variable) else _widened(host_array(leaves[i])) for i in places]
    names = ["args" + subscripts(paths[i]) for i in places]
    _Checker(inputs, names, step, tolerance).check(flat, order, modes)
