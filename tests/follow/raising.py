"""Functions that raise at some points. They are not in a test module, where pytest would rewrite their asserts."""

import numpy as np


class OutOfRange(Exception):
    def __init__(self, name, limit):
        super().__init__(f"{name} is over {limit}")
        self.limit = limit


def literal(x):
    if x[0] < 0:
        raise ValueError("a {negative} scale")
    return x.sum()


def asserted(x):
    assert x[0] > 0 and x[2] < 5, "out of bounds"
    return x.sum()


def own_class(x):
    if not x[0] > 0:
        raise OutOfRange("x", 0)
    return x.sum()


def showing_an_int(x):
    count = 0
    for value in x:
        if value > 0.75:
            count += 1
    if x[0] < 0:
        raise KeyError(f"{count} are large")
    return x.sum()


def showing_a_float(x):
    if x[0] < 0:
        raise ValueError(f"the scale is {x[0]:.2f}")
    return x.sum()


def holding_a_float(x):
    if x[0] < 0:
        raise ValueError("a negative scale", 2 * x[0])
    return x.sum()


def in_a_long_loop(x):
    y = x[0]
    for _ in range(200):
        y = y + 0.002 * np.tanh(y)
        assert y > -0.6, "it has run away"
    return y


def before_a_loop_that_would_not_end(x):
    y = x[0]
    assert y > 0
    while y < 10:
        y = y * 2
    return (x[:2] if y > 15 else x).sum()


def from_a_helper(x):
    return 2 * literal(x) if x[1] > 0 else x[1]


def by_index(x):
    return x[1 if x[0] > 0 else 3]


def unbound(x):
    for value in x[:1]:
        if value < 0:
            continue
        count = 2
    return count * x[0]


def unbound_after_while(x):
    while x[0] > 0.1:
        x, steps = x / 2, 1
    return steps * x[0]
