"""Random nests of loops and branches, which read and write two buffers by index, beside the same loops in Python."""

import random
from functools import partial

import numpy as np
import pytest
from loop_programs import as_scan, as_while, branch, in_python
from oracles import assert_same, normal

import jitgrad as jg

LENGTH, WIDTH = 18, 2


class Maker:
    """Each statement is a function of the way to run loops, the data, the loops' indices and the state."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def index(self):
        shift, scale, fixed = self.random.randrange(-9, 9), self.random.randrange(1, 4), self.random.random() < 0.15
        return lambda at: shift if fixed else (at[-1] * scale + at[0] + shift) % LENGTH

    def read(self):
        i, column = self.index(), self.random.randrange(WIDTH)
        return self.random.choice(
            [
                lambda x, at, s: x[i(at)],
                lambda x, at, s: s[0][i(at)],
                lambda x, at, s: s[0][i(at)],
                lambda x, at, s: s[1][i(at), column],
                lambda x, at, s: s[1][i(at)].sum(),
                lambda x, at, s: s[2],
                lambda x, at, s: s[0].mean() if column else s[0][1:4].sum(),
            ]
        )

    def value(self):
        a, b, c = self.read(), self.read(), self.read()
        return lambda *given: np.sin(a(*given) * b(*given) / 2 + c(*given) / 2)

    def write(self):
        i, value, kind = self.index(), self.value(), self.random.randrange(7)

        def run(each, x, at, state):
            (y, table, total), v = state, value(x, at, state)
            if kind == 0:
                y[i(at)] = v
            elif kind == 1:
                y[i(at)] += v
            elif kind == 2:
                table[i(at)] = table[i(at) - 1] * v
            elif kind == 3:
                table[i(at), 1] = v
            elif kind == 4:
                old = y[i(at)] * 1
                y[i(at)] = v
                table[i(at), 0] = old * y[i(at) - 1] / 2
            elif kind == 5:
                y[i(at)], y[i(at) - 2] = y[i(at) - 2] * v, y[i(at)] * 1
            return y, table, total / 2 + v if kind == 6 else total

        return run

    def loop(self, depth):
        body, steps, kind = self.block(depth - 1), self.random.randrange(4), self.random.randrange(3)

        def run(each, x, at, state):
            own = each if each is in_python else as_while if kind else as_scan
            stop = at[-1] % 3 if kind == 2 else steps
            return own(0, stop, lambda j, state: body(each, x, [*at, j], state), state)

        return run

    def choice(self, depth):
        value, sides = self.value(), [self.block(depth - 1, self.random.randrange(3)) for _ in range(2)]
        return lambda each, x, at, s: branch(each, value(x, at, s) > 0.01, *(partial(f, each, x, at) for f in sides), s)

    def block(self, depth, length=2):
        kinds = [self.write, *[partial(kind, depth) for kind in (self.loop, self.choice) if depth]]
        statements = [self.random.choice(kinds)() for _ in range(length)]

        def run(each, x, at, state):
            for statement in statements:
                state = statement(each, x, at, state)
            return state

        return run


def random_loss(seed):
    body = Maker(seed).block(2)

    def loss(each, x):
        state = np.cos(x), np.stack([x, x * x / 4], 1), x[0] * 1
        y, table, total = each(0, 4, lambda i, state: body(each, x, [i], state), state)
        return (y * normal(LENGTH)).sum() + (table[seed % 3 :] ** 2).sum() * (seed % 5 > 0) + total

    return loss


def check(seed, transform):
    loss, (x, v) = random_loss(seed), normal(2, LENGTH, seed=seed)
    rolled = partial(loss, as_while if seed % 2 else as_scan)
    slope = (loss(in_python, x + 1e-6 * v) - loss(in_python, x - 1e-6 * v)) / 2e-6
    value, gradient = transform(jg.value_and_grad(rolled))(x)
    assert_same((value, gradient @ v), (loss(in_python, x), slope), 1e-6)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_values_and_gradients_are_those_of_python(transform, seed):
    check(seed, transform)
