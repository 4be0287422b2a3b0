"""What all optimizers share: finding gradients, keeping state, and compiling a step."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jitgrad.autodiff.transforms import loss_and_aux, require_floating, variable_gradients
from jitgrad.compiled import Compiled
from jitgrad.errors import error
from jitgrad.trace.array import Array, as_array, lift, recorded
from jitgrad.trace.inputs import flatten, is_array
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable


def require_within(name: str, value: float, below: float = math.inf) -> float:
    if not 0 <= value < below:
        raise error(ValueError, f"{name} must be at least 0 and below {below}, not {value}")
    return float(value)


def _variables_in(nest: Any) -> Iterable[Variable]:
    for leaf in flatten(nest)[0]:
        if isinstance(leaf, Variable):
            yield leaf
        elif isinstance(leaf, Iterable) and not (isinstance(leaf, str) or is_array(leaf)):
            yield from _variables_in(tuple(leaf))  # a generator, a set or a dict's values
        else:
            raise error(TypeError, f"an optimizer needs jg.Variable objects, not {type(leaf).__name__}")


def _keyed_paths(nest: Any) -> list[tuple[Any, ...]] | None:
    """Where the leaves are, if their order alone would not tell: a dict is flattened by its sorted keys."""
    paths = flatten(nest)[1].paths()
    return None if all(type(key) is int for path in paths for key in path) else paths


class Optimizer:
    """The base of optimizers. A subclass defines `update`.

    `variables` is any nest of Variables. Left out, it is every trainable Variable that the loss depends on.
    """

    def __init__(self, variables: Any, lr: float) -> None:
        self.variables = None if variables is None else tuple(_variables_in(variables))
        if self.variables == ():
            raise error(ValueError, "an optimizer needs at least one Variable")
        self._paths = _keyed_paths(variables)
        self._rate = Variable(require_within("lr", lr), trainable=False)
        self._slots: dict[tuple[Variable, str], Variable] = {}

    @property
    def lr(self) -> Any:
        """The learning rate, a float (a traced one in compiled code). A new one takes effect with no compile."""
        return Array(lift(self._rate), weak=True) if active.scope else float(self._rate)

    @lr.setter
    def lr(self, value: Any) -> None:
        self._rate.assign(value if isinstance(value, Operand) else require_within("lr", value))

    def slot(self, variable: Variable, name: str, like: Any = None) -> Variable:
        """State kept for a variable. It starts at zero, with the shape and dtype of the variable or of `like`."""
        if (variable, name) not in self._slots:
            like = variable if like is None else like
            self._slots[variable, name] = Variable(np.zeros(like.shape, like.dtype), trainable=False)
        return self._slots[variable, name]

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        """Assigns the variable and its slots their next values. `lr` is a float64 scalar."""
        raise NotImplementedError

    @recorded
    def compute_gradients(self, loss: Callable[..., Any], *batch: Any) -> list[tuple[Any, Variable]]:
        """A `(gradient, variable)` pair for each trainable variable that `loss(*batch)` depends on."""
        return variable_gradients(lambda: loss(*batch), self.variables, has_aux=False)[1]

    @recorded
    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Updates each variable once, with the sum of its gradients."""
        totals: dict[Variable, Any] = {}
        for given, variable in pairs:
            if not isinstance(variable, Variable):
                raise error(
                    TypeError, f"a pair must be (gradient, variable), but one ends in {type(variable).__name__}"
                )
            require_floating(variable, "a trainable Variable")
            gradient = as_array(given).astype(variable.dtype)
            if gradient.shape != variable.shape:
                raise error(ValueError, f"a gradient of shape {gradient.shape} is for a Variable of {variable.shape}")
            totals[variable] = totals[variable] + gradient if variable in totals else gradient
        for variable, gradient in totals.items():
            self.update(variable, gradient, as_array(self._rate))

    def _paired(self, gradients: Any) -> list[tuple[Any, Variable]]:
        """The caller's own gradients, each with its trainable variable."""
        assert self.variables is not None
        gradients = tuple(gradients) if type(gradients) is list else gradients  # a list of numbers would be one array
        leaves = flatten(gradients)[0]
        if len(leaves) != len(self.variables):
            raise error(ValueError, f"jac gave {len(leaves)} gradients for {len(self.variables)} variables")
        if _keyed_paths(gradients) != self._paths:
            raise error(ValueError, "jac must give its gradients in the structure of the optimizer's variables")
        return [(gradient, variable) for gradient, variable in zip(leaves, self.variables) if variable.trainable]

    def minimize(
        self,
        loss: Callable[..., Any],
        jac: Callable[..., Any] | bool | None = None,
        has_aux: bool = False,
        backend: str = "cpu",
    ) -> Compiled:
        """Compiles a step: it takes `loss`'s arguments, updates the variables, and returns the loss from before.

        With `has_aux`, `loss` returns `(value, aux)`, and so does the step. `jac` is the caller's own gradient, as in
        SciPy: a function of the same arguments that returns one gradient for each of the optimizer's variables, or
        True when `loss` returns `(value, gradients)`, or with `has_aux`, `((value, aux), gradients)`.
        """
        if not callable(loss):
            raise error(TypeError, f"minimize needs a function that computes the loss, not {type(loss).__name__}")
        if not (jac is None or isinstance(jac, bool) or callable(jac)):
            raise error(TypeError, f"jac must be a function or True, not {type(jac).__name__}")
        if jac and (self.variables is None or len(set(self.variables)) < len(self.variables)):
            raise error(ValueError, "with jac, give the optimizer its variables, each once, in the gradients' order")
        # Not a closure, which a deep copy would share: the copy's step would train the original's Variables.
        return Compiled(functools.partial(self._step, loss, jac, has_aux), backend)

    def _step(self, loss: Callable[..., Any], jac: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not jac:
            output, pairs = variable_gradients(lambda: loss(*args, **kwargs), self.variables, has_aux)
        else:
            both = loss(*args, **kwargs) if jac is True else (loss(*args, **kwargs), jac(*args, **kwargs))
            if not (isinstance(both, tuple | list) and len(both) == 2):
                raise error(TypeError, "with jac=True the loss must return a pair (value, gradients)")
            value, aux = loss_and_aux(both[0], has_aux)
            output, pairs = (value, aux) if has_aux else value, self._paired(both[1])
        if not pairs:
            raise error(ValueError, "the loss depends on none of the optimizer's trainable Variables")
        self.apply_gradients(pairs)
        return output
