"""Truncated Taylor series in a few variables, over NumPy's arrays, traced arrays or the values of a kernel."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

Orders = tuple[int, ...]  # how often each variable is differentiated


def _splits(orders: Orders) -> list[tuple[Orders, Orders]]:
    """The pairs that add up to `orders`, of which the first starts at zero."""
    lower = itertools.product(*(range(n + 1) for n in orders))
    return [(part, tuple(n - k for n, k in zip(orders, part))) for part in lower]


def _total(terms: Sequence[Any]) -> Any:
    return sum(terms[1:], terms[0])


class Jet:
    """The coefficients, by their orders. What is not a Jet is a constant, and stands on the right of an operator."""

    def __init__(self, terms: dict[Orders, Any]) -> None:
        self.terms = terms
        self.origin, self.orders = min(terms), max(terms)

    @staticmethod
    def variables(orders: Orders, *values: Any) -> list["Jet"]:
        """One for each value, with the terms that the derivative of these orders needs."""
        zero, found = values[0] - values[0], []
        for i, x in enumerate(values):
            terms = {k: zero + int(k[i] == sum(k) == 1) if any(k) else x for k, _ in _splits(orders)}
            found.append(Jet(terms))
        return found

    @property
    def value(self) -> Any:
        return self.terms[self.origin]

    @property
    def derivative(self) -> Any:
        """The highest one."""
        return self.terms[self.orders] * math.prod(map(math.factorial, self.orders))

    def map(self, function: Callable[..., Any], *others: "Jet") -> "Jet":
        return Jet({k: function(x, *(y.terms[k] for y in others)) for k, x in self.terms.items()})

    def __add__(self, other: Any) -> "Jet":
        if isinstance(other, Jet):
            return self.map(lambda a, b: a + b, other)
        return Jet({**self.terms, self.origin: self.value + other})

    def __neg__(self) -> "Jet":
        return self.map(lambda a: -a)

    def __sub__(self, other: Any) -> "Jet":
        return self + -other

    def __mul__(self, other: Any) -> "Jet":
        if not isinstance(other, Jet):
            return self.map(lambda a: a * other)
        return Jet({k: _total([self.terms[i] * other.terms[j] for i, j in _splits(k)]) for k in self.terms})

    def reciprocal(self) -> "Jet":
        terms = {self.origin: 1 / self.value}
        for k in list(self.terms)[1:]:
            terms[k] = -terms[self.origin] * _total([self.terms[i] * terms[j] for i, j in _splits(k)[1:]])
        return Jet(terms)

    def change(self, derivatives: Sequence[Any]) -> "Jet":
        """`f(self) - f(self.value)`, from the first derivative of `f` and those after it."""
        step = Jet({**self.terms, self.origin: self.value - self.value})
        found = step * (derivatives[-1] / math.factorial(len(derivatives)))
        for n in range(len(derivatives) - 1, 0, -1):
            found = (found + derivatives[n - 1] / math.factorial(n)) * step
        return found

    def growth(self) -> "Jet":
        """`exp(self - self.value)`."""
        return self.change([1] * sum(self.orders)) + 1
