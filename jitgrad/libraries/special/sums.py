"""The sums of `graph.parameters` as primitives."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.graph import series
from jitgrad.graph.external import External, placeholders
from jitgrad.graph.jets import Orders
from jitgrad.graph.primitive import Rule
from jitgrad.trace.functions.ufuncs import apply

Form = Callable[..., Any]


def summed(definition: Form, orders: Orders, count: int, rule: Rule | None = None) -> Form:
    """Defines the primitive for these orders, which takes `count` arrays."""
    op = f"{definition.__name__}_{'_'.join(map(str, orders))}"
    evaluate = np.errstate(all="ignore")(lambda *inputs: definition(series.NUMPY, orders, *inputs))
    External(
        op, evaluate=evaluate, expression=f"{definition.__name__}({orders}, {placeholders(count)})", derivative=rule
    )
    return lambda *operands: apply(op, *(x.node for x in operands))


@functools.cache
def derivative(definition: Form, orders: Orders) -> Form:
    """For a definition with an order for each argument, so that its derivatives are of the same family."""

    def part(position: int, dy: Any, y: Any, *operands: Any) -> Any:
        return dy * derivative(definition, tuple(n + (i == position) for i, n in enumerate(orders)))(*operands)

    def rule(*values: Any) -> list[Form]:
        return [functools.partial(part, position, *values) for position in range(len(orders))]

    return summed(definition, orders, len(orders), rule)


def slope_in(definition: Form, *orders: int) -> Form:
    return lambda y, *operands: derivative(definition, orders)(*operands)
