"""An exported graph as steps of array code, and their interpreter.

PyTorch writes in place, also through views. Here no array changes: a view is computed from its base when it is read,
and a write to it makes a new value of that base.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.graph.symbolic import hint
from jitgrad.pytorch.operators import RESHAPING, TABLE
from jitgrad.pytorch.operators.table import cast
from jitgrad.trace import stable
from jitgrad.trace.array import as_array
from jitgrad.trace.functions.creation import positions
from jitgrad.trace.variable import Variable


class Result(NamedTuple):
    """What PyTorch says of a tensor. A length that may vary is None."""

    dtype: np.dtype
    shape: tuple[int | None, ...]


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One op, whose arguments hold earlier steps. An input of the graph is a step with no function."""

    name: str
    function: Any = None
    args: Any = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    result: Any = None  # a Result, a list of them, or None for a number
    place: str = ""  # in the model
    has_gradient: bool = True  # not under `torch.no_grad`
    base: "Step | None" = None  # the tensor of which it is a view
    target: "Step | None" = None  # the tensor that it writes to


def _conformed(value: Any, step: Step, result: Any) -> Any:
    """In PyTorch's dtype. Another shape than PyTorch's would mean that the op was misread."""
    if isinstance(result, list):
        return [_conformed(x, step, part) for x, part in zip(value, result, strict=True)]
    if result is None or value is None:
        return value
    value = as_array(value) if step.base else cast(value, result.dtype)
    if value.ndim != len(result.shape) or any(n not in (None, hint(m)) for n, m in zip(result.shape, value.shape)):
        raise error(TraceError, f"this use of {step.name} is not supported: PyTorch gives it the shape {result.shape}")
    return value if step.has_gradient else stable.constant(value)


def _keeping_gradient(new: Any, old: Any) -> Any:
    """A write that autograd does not see changes the values, and leaves the gradient's path as it was."""
    return stable.surrogate(as_array(new), as_array(old)) if new.dtype.kind in "fc" else new


# For views that do more than move elements: the new value of the base, from that of the view and its own old one.
_WRITTEN_BACK: dict[str, Callable[[Any, Any], Any]] = {
    "detach": _keeping_gradient,
    "real": lambda new, old: complex_of(new, old.imag) if old.dtype.kind == "c" else new,
    "imag": lambda new, old: complex_of(old.real, new),
    **dict.fromkeys(("conj", "_conj"), lambda new, old: np.conj(new)),
    "view_as_real": lambda new, old: TABLE["view_as_complex"](new),
    "view_as_complex": lambda new, old: TABLE["view_as_real"](new),
}


class _Run:
    def __init__(self, inputs: Mapping[Step, Any]) -> None:
        self._inputs, self._values, self._views = inputs, dict(inputs), dict[Step, Any]()

    def read(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(map(self.read, x))
        if not isinstance(x, Step):
            return x
        if x.base and x not in self._views:
            self._views[x] = self._computed(x)
        return self._views[x] if x in self._views else self._values[x]

    def _computed(self, step: Step) -> Any:
        args, kwargs = self.read(step.args), {name: self.read(x) for name, x in step.kwargs.items()}
        try:
            return _conformed(step.function(*args, **kwargs), step, step.result)
        except Exception as failure:
            failure.add_note(f"from {step.name} {step.place}")
            raise

    def _write(self, step: Step, value: Any) -> None:
        if step.base is None:
            if isinstance(variable := self._inputs.get(step), Variable):
                variable.assign(value)
            self._values[step], self._views = value, {}
            return
        old = as_array(self.read(step.base))
        if step.name in RESHAPING:
            new = value.reshape(old.shape)
        elif step.name in _WRITTEN_BACK:
            new = _WRITTEN_BACK[step.name](value, old)
        elif step.name in ("slice", "select"):
            new = TABLE[f"{step.name}_scatter"](old, value, *self.read(step.args[1:]))
        else:  # the same view of the elements' numbers says where each one goes
            self._views = {step.base: positions(old.size).reshape(old.shape)}
            new = old.flatten()
            new[self.read(step).ravel()] = value.ravel()
            new, self._views = new.reshape(old.shape), {}
        self._write(step.base, new)

    def take(self, step: Step) -> None:
        value = self._computed(step)
        if step.target is None:
            self._values[step] = value
        else:
            self._write(step.target, value if step.has_gradient else _keeping_gradient(value, self.read(step.target)))


class Graph(NamedTuple):
    """The steps that are not views, in order, and what they start from and end in."""

    variables: dict[Step, str]  # by their names in the model
    constants: dict[Step, np.ndarray]
    arguments: list[Step]
    steps: list[Step]
    outputs: list[Any]

    def run(self, variable: Callable[[str], Variable], arguments: list[Any]) -> list[Any]:
        inputs: dict[Step, Any] = {step: variable(name) for step, name in self.variables.items()}
        inputs |= {step: as_array(x) for step, x in self.constants.items()}
        run = _Run(inputs | dict(zip(self.arguments, arguments, strict=True)))
        for step in self.steps:
            run.take(step)
        return [as_array(x) if isinstance(x, Variable) else x for x in run.read(self.outputs)]
