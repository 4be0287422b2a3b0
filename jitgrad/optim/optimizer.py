"""What all optimizers share: finding gradients, keeping state, and compiling a step."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jitgrad.compiled import Compiled
from jitgrad.errors import error
from jitgrad.gradients.transforms import variable_gradients
from jitgrad.trace.array import as_array, recorded
from jitgrad.trace.inputs import flatten
from jitgrad.trace.variable import Variable


def require_within(name: str, value: float, below: float = math.inf) -> float:
    if not 0 <= value < below:
        raise error(ValueError, f"{name} must be at least 0 and below {below}, not {value}")
    return float(value)


class Optimizer:
    """The base of optimizers. A subclass defines `update`.

    `variables` is any nest of Variables. Left out, it is every trainable Variable that the loss depends on.
    """

    def __init__(self, variables: Any, lr: float) -> None:
        self.variables: tuple[Variable, ...] | None = None
        if variables is not None:
            leaves = flatten(list(variables) if isinstance(variables, Iterator) else variables)[0]
            strays = {type(leaf).__name__ for leaf in leaves if not isinstance(leaf, Variable)}
            if strays or not leaves:
                raise error(TypeError, f"an optimizer needs jg.Variable objects, not {min(strays, default='nothing')}")
            self.variables = tuple(leaves)
        self._rate = Variable(require_within("lr", lr), trainable=False)
        self._slots: dict[tuple[Variable, str], Variable] = {}

    @property
    def lr(self) -> float:
        """The learning rate. A new one takes effect at the next step, with no compile."""
        return float(self._rate)

    @lr.setter
    def lr(self, value: Any) -> None:
        self._rate.assign(require_within("lr", value) if isinstance(value, int | float) else value)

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
            gradient = as_array(given).astype(variable.dtype)
            if gradient.shape != variable.shape:
                raise error(ValueError, f"a gradient of shape {gradient.shape} is for a Variable of {variable.shape}")
            totals[variable] = totals[variable] + gradient if variable in totals else gradient
        for variable, gradient in totals.items():
            self.update(variable, gradient, as_array(self._rate))

    def minimize(self, loss: Callable[..., Any], *, has_aux: bool = False, backend: str = "cpu") -> Compiled:
        """Compiles a step: it takes `loss`'s arguments, updates the variables, and returns the loss from before.

        With `has_aux`, `loss` returns `(value, aux)`, and so does the step.
        """

        def step(*args: Any, **kwargs: Any) -> Any:
            output, pairs = variable_gradients(lambda: loss(*args, **kwargs), self.variables, has_aux)
            if not pairs:
                raise error(ValueError, "the loss depends on none of the optimizer's trainable Variables")
            self.apply_gradients(pairs)
            return output

        return Compiled(step, backend)
