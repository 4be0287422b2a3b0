"""Gives a routine or a named call its gradient, which is written in functions that its own module cannot import."""

from collections.abc import Callable

from jitgrad.graph.primitive import PRIMITIVES, Rule


def gradient_of(*names: str, elementwise: bool = False, **traits: object) -> Callable[[Rule], Rule]:
    """Registers a `Primitive.derivative`. The traits, which say how a mask passes, are those of `markers.Call`."""

    def register(rule: Rule) -> Rule:
        for name in names:
            vars(PRIMITIVES[name]).update(traits, derivative=rule, pointwise=elementwise)
        return rule

    return register
