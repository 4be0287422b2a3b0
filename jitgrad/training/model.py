"""The user's model: a Module, or a nest of Modules and Variables."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jitgrad.errors import error
from jitgrad.nn.module import Module
from jitgrad.trace.nests import flatten_containers
from jitgrad.trace.scope import current
from jitgrad.trace.variable import Variable


def require_model(model: Any) -> None:
    """Raises unless there is something to train, and nothing else."""
    leaves = flatten_containers(model)[0]
    if not leaves or not all(isinstance(x, Module | Variable) for x in leaves):
        raise error(TypeError, f"the model must be a Module, or a nest of them and of Variables, not {model!r:.60}")


def variables_of(nest: Any) -> list[Variable]:
    """All those in a nest and in its Modules, in an order that is the same on every rank."""
    held = ([*x.parameters(), *x.buffers()] if isinstance(x, Module) else [x] for x in flatten_containers(nest)[0])
    return list(dict.fromkeys(x for part in held for x in part if isinstance(x, Variable)))


def confined(step: Callable[..., Any], variables: frozenset[Variable], *batch: Any) -> Any:
    """The step, unless it trains a Variable that neither a checkpoint nor the best weights would hold."""
    output = step(*batch)
    for variable in current().writes:
        if variable.trainable and variable not in variables:
            found = f"the step trains a Variable of shape {variable.shape} that is not in the model"
            raise error(ValueError, f"{found}, so it would not be saved: give all the parts as a list or a dict")
    return output


@contextlib.contextmanager
def in_mode(model: Any, training: bool) -> Iterator[None]:
    """A model that is training already keeps any part that the user has put in eval mode."""
    roots = [x for x in flatten_containers(model)[0] if isinstance(x, Module)]
    before = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            if not (training and root.training):
                root.train(training)
        yield
    finally:
        for module, mode in before:
            if module.training != mode:  # parents come first; a user's `train` may do more than set the flag
                module.train(mode)
