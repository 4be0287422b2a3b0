"""The functions of kernel expressions that are the same on every target."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from jitgrad.backends.native import floats, integers
from jitgrad.backends.native.vector import Value, alike, fma, where
from jitgrad.graph import parameters, special

Functions = dict[str, Callable[..., Value]]

_ON_INTEGERS: Functions = {
    name: getattr(integers, name)
    for name in ("absolute", "fmod", "gcd", "left_shift", "power", "quotient", "right_shift", "threefry")
}


def completed(on_floats: Functions) -> Functions:
    """A target's own functions of floats, and the functions that every target shares."""
    words = SimpleNamespace(**on_floats, fma=fma, where=where, rarely=floats.rarely, whole_power=integers.power)
    shared = {name: partial(definition, words) for name, definition in special.DEFINITIONS.items()}
    words = SimpleNamespace(**(shared | vars(words)), iterate=floats.iterate)
    on_floats = {**shared, "ldexp": floats.ldexp, **on_floats}

    def by_kind(name: str, *operands: Value) -> Value:
        return (on_floats if operands[0].dtype.kind == "f" else _ON_INTEGERS)[name](*operands)

    def on_jets(definition: Callable[..., Value], orders: tuple[int, ...], *operands: Value) -> Value:
        return definition(words, orders, *alike(*operands))

    iterated = {name: partial(on_jets, definition) for name, definition in parameters.DEFINITIONS.items()}
    return {**{name: partial(by_kind, name) for name in on_floats | _ON_INTEGERS}, **iterated}
