"""Seeded random programs, which run on plain NumPy arrays as well as under `jit`.

Every value is a small whole number, so results agree exactly whatever the order of a sum, and a comparison never
hangs on rounding. Gradients come from eager `grad` in the plain run, which does not go through the lowering.
"""

import math
import random
import warnings

import numpy as np
from lower.checker import checked

import jitgrad as jg
from jitgrad import nn
from jitgrad.lower.expand import Tuning

DTYPES = [np.float32] * 4 + [np.float64] * 3 + [np.int64, np.int32, np.int8, np.uint8, bool]
LENGTHS = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33, 70)
LARGEST_VALUE, LARGEST_SIZE, LARGEST_RANK = 500, 6000, 5

SPLITTING = Tuning(
    reduction_parts=lambda results, length, along_rows: 2 + length % 3,
    matmul_parts=lambda batch, rows, columns, depth, transposed: 2 + depth % 3,
)


def whole(x):
    """Rounds at a fraction that exact arithmetic is unlikely to land on."""
    return np.floor(x + 0.3771)


def real(x):
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def run(steps, values, variables=()):
    """Each step takes the values so far and the Variables, and gives one more value."""
    values = list(values)
    for step in steps:
        values.append(step(values, variables))
    return values


def assign(variable, value):
    value = np.broadcast_to(value.astype(variable.dtype), variable.shape)
    if isinstance(variable, jg.Variable):
        variable.assign(value)
    else:
        variable[...] = value.copy()
    return np.copy(variable)


class Author:
    """Writes steps, running each on example values and keeping those that NumPy accepts. The first value is a
    floating-point array, which makes others through `like=`."""

    def __init__(self, choices, lengths, values, variables=()):
        self.choices, self.lengths, self.values, self.variables = choices, lengths, list(values), variables
        self.steps = []

    def write(self, count, kinds):
        while len(self.steps) < count:
            variables = [x.copy() for x in self.variables]
            try:
                step = self.choices.choice(kinds)(self)
                value = step(self.values, variables)
            except jg.TraceError:
                raise
            except (ValueError, TypeError, IndexError, OverflowError):
                continue
            small = value.size <= LARGEST_SIZE and value.ndim <= LARGEST_RANK and value.dtype != np.float16
            if small and np.all(abs(value.astype(float)) <= LARGEST_VALUE):
                self.steps.append(step)
                self.values.append(value)
                self.variables = variables
        return self.steps

    def pick(self, suits=lambda x: True):
        """A value and its number. Recent ones are likelier, which makes chains."""
        numbers = [i for i, x in enumerate(self.values) if suits(x)]
        number = numbers[-1 - int(self.choices.random() ** 2.5 * len(numbers))]
        return number, self.values[number]

    def partner(self, x):
        return self.pick(lambda y: all(1 in pair or pair[0] == pair[1] for pair in zip(x.shape[::-1], y.shape[::-1])))

    def shape(self):
        while True:
            shape = tuple(self.choices.choices(self.lengths, k=self.choices.choice((0, 1, 1, 2, 2, 2, 2, 3, 3, 4))))
            if math.prod(shape) <= LARGEST_SIZE:
                return shape

    def array(self, shape, dtype):
        numbers = np.random.default_rng(self.choices.getrandbits(32)).integers(-3, 4, shape)
        return np.array(abs(numbers) // 2 if np.dtype(dtype).kind in "bu" else numbers, dtype)

    def axes(self, x):
        return tuple(self.choices.sample(range(x.ndim), self.choices.randint(min(1, x.ndim), x.ndim)))

    def leaf(self):
        shape, dtype = self.choices.choice((self.shape(), self.pick()[1].shape)), self.choices.choice(DTYPES)
        captured, length = self.array(shape, dtype), self.choices.choice(self.lengths)
        makers = (
            lambda v, _: np.asarray(captured, like=v[0]),
            lambda v, _: np.full(shape, length % 3, dtype, like=v[0]),
            lambda v, _: np.arange(length, like=v[0]),
        )
        return self.choices.choice(makers)

    def unary(self):
        i, dtype = self.pick()[0], self.choices.choice(DTYPES)
        functions = (
            np.negative,
            abs,
            np.copy,
            nn.relu,
            np.logical_not,
            lambda x: x * 1,
            lambda x: 2 - x,
            lambda x: x % 3,
            lambda x: x // 2,
            lambda x: x > 0,
            lambda x: x.astype(np.int64).astype(dtype),
            lambda x: x.astype(np.float32),
            lambda x: x.astype(np.float64),
            lambda x: whole(3 * np.tanh(real(x))),
        )
        function = self.choices.choice(functions)
        return lambda v, _: function(v[i])

    def binary(self):
        i, x = self.pick()
        j = self.partner(x)[0]
        function = self.choices.choice((np.add, np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.less))
        return lambda v, _: function(v[i], v[j])

    def choice(self):
        i, x = self.pick()
        j, k = self.partner(x)[0], self.partner(x)[0]
        return lambda v, _: np.where(v[k] > 0, v[i], v[j])

    def window(self):
        i, x = self.pick()
        key = []
        for length in x.shape:
            start, stop = sorted(self.choices.randint(0, length) for _ in range(2))
            parts = (slice(None), slice(None), slice(None, None, -1), slice(None, None, 2), slice(stop, None, -2))
            key.append(self.choices.choice((*parts, slice(start, stop + 1), start)))
        if self.choices.random() < 0.3:
            key.insert(self.choices.randint(0, len(key)), None)
        return lambda v, _: v[i][tuple(key)]

    def transposition(self):
        i, x = self.pick()
        order = self.choices.sample(range(x.ndim), x.ndim)
        return lambda v, _: np.transpose(v[i], order)

    def reshaping(self):
        i, x = self.pick()
        cut, length = self.choices.randint(0, x.ndim), self.choices.choice(self.lengths)
        shape = self.choices.choice((x.shape[::-1], (*x.shape[:cut], -1), (-1, *x.shape[cut:]), (length, -1), (-1, 2)))
        return lambda v, _: v[i].reshape(shape)

    def broadcasting(self):
        i, x = self.pick()
        shape = [
            self.choices.choice(self.lengths) if n == 1 else n for n in (1,) * self.choices.randint(0, 1) + x.shape
        ]
        return lambda v, _: np.broadcast_to(v[i], shape)

    def reduction(self):
        i, x = self.pick()
        axes, keep = self.axes(x), self.choices.random() < 0.6
        functions = (
            lambda x: x.sum(axes, keepdims=keep),
            lambda x: x.sum(axes, keepdims=keep),
            lambda x: x.max(axes, keepdims=keep),
            lambda x: x.min(axes, keepdims=keep),
            lambda x: x.any(axes, keepdims=keep),
            lambda x: np.sign(x).prod(axes, keepdims=keep),
            lambda x: x.argmax(axes[0], keepdims=keep),
            lambda x: x - x.max(axes, keepdims=True),
            lambda x: whole(x - real(x).mean(axes, keepdims=True)),
            lambda x: whole(4 * nn.softmax(x, axes)),
        )
        function = self.choices.choice(functions)
        return lambda v, _: function(v[i])

    def product(self):
        i, x = self.pick(lambda x: x.ndim > 0)
        j, y = self.pick(lambda y: x.shape[-1] in y.shape[-2:])
        flips = y.ndim > 1 and (y.shape[-2] != x.shape[-1] or (y.shape[-1] == y.shape[-2] and j % 2))
        return lambda v, _: v[i] @ (v[j].mT if flips else v[j])

    def indexing(self):
        i, x = self.pick(lambda x: x.ndim > 0 and x.size > 0)
        axis, j = self.choices.randrange(x.ndim), self.pick(lambda y: y.size <= 100)[0]
        before, length = (slice(None),) * axis, x.shape[axis]
        functions = (
            lambda x, index: x[(*before, index % length)],
            lambda x, index: x[(*before, index % length - length)],
            lambda x, index: x[(*before, index % length, -(index % 2))],
            lambda x, index: np.take_along_axis(x, index % length, axis),
            lambda x, index: np.take_along_axis(x, x.argmin(axis, keepdims=True), axis),
        )
        function = self.choices.choice(functions)
        return lambda v, _: function(v[i], v[j].astype(np.int64))

    def joining(self):
        x = self.pick(lambda x: x.ndim > 0)[1]
        axis = self.choices.randrange(x.ndim)

        def suits(y):
            return y.ndim == x.ndim and y.shape[:axis] + y.shape[axis + 1 :] == x.shape[:axis] + x.shape[axis + 1 :]

        numbers = [self.pick(suits)[0] for _ in range(self.choices.randint(1, 3))]
        return lambda v, _: np.concatenate([v[i] for i in numbers], axis)

    def gradient(self):
        numbers = [self.pick(lambda x: x.dtype.kind == "f")[0], self.pick()[0], self.pick()[0]]
        inner = Author(self.choices, self.lengths, [np.asarray(self.values[i]) for i in numbers[:2]])
        inner.values.append(inner.values[0])
        steps = inner.write(self.choices.randint(1, 6), ARRAY_STEPS)

        def loss(x, other):
            values = run(steps, [x, jg.stop_gradient(other), x])
            return sum((real(y).ravel() * (np.arange(y.size, like=x) % 3 - 1)).sum() for y in values[-3:])

        return lambda v, _: whole(jg.grad(loss)(v[numbers[0]], v[numbers[1]]))

    def read(self):
        k = self.choices.randrange(len(self.variables))
        return lambda _, variables: np.copy(variables[k])

    def assignment(self):
        k, other = (self.choices.randrange(len(self.variables)) for _ in range(2))
        i = self.partner(self.variables[k])[0]
        sources = (
            lambda v, own, other: v[i],
            lambda v, own, other: v[i],
            lambda v, own, other: own - v[i],
            lambda v, own, other: own - v[i].sum(),
            lambda v, own, other: own - own.max(tuple(range(own.ndim))[:1]),
            lambda v, own, other: own[::-1],
            lambda v, own, other: own.T,
            lambda v, own, other: own @ own,
            lambda v, own, other: other,
            lambda v, own, other: own + other,
        )
        source = self.choices.choice(sources)
        return lambda v, variables: assign(variables[k], source(v, variables[k], variables[other]))


ARRAY_STEPS = [
    *(Author.leaf, Author.choice, Author.transposition, Author.reshaping, Author.broadcasting, Author.joining),
    *(Author.unary, Author.window, Author.product, Author.indexing) * 2,
    *(Author.binary, Author.reduction) * 4,
]
ALL_STEPS = [*ARRAY_STEPS, *(Author.gradient, Author.read) * 2, *(Author.assignment,) * 4]


def random_program(seed, longest=20):
    """A function of Variables and arguments, with the first values of each."""
    choices = random.Random(seed)
    maker = Author(choices, choices.choices(LENGTHS, k=choices.randint(1, 3)), [])
    dtypes = [choices.choice((np.float32, np.float64)), *choices.choices(DTYPES, k=2)]
    arguments = [maker.array(maker.shape(), dtype) for dtype in dtypes]
    shapes = choices.choices([arguments[0].shape, maker.shape()], k=3)
    state = [maker.array(shape, choices.choice((np.float32, np.float64, np.int64))) for shape in shapes]
    steps = Author(choices, maker.lengths, arguments, state).write(choices.randint(2, longest), ALL_STEPS)
    count = len(arguments) + len(steps)
    outputs = [count - 1, *choices.choices(range(count), k=choices.randint(0, 5))]

    def function(variables, *arguments):
        values = run(steps, arguments, variables)
        return [values[i] for i in outputs]

    return function, state, arguments


def assert_agrees_with_plain_numpy(seed, backends, longest=20):
    with warnings.catch_warnings(action="ignore"):
        function, state, arguments = random_program(seed, longest)
        final = [x.copy() for x in state]
        expected = [*function(final, *arguments), *final, *arguments]
        for backend in backends:
            variables, given = [jg.Variable(x) for x in state], [x.copy() for x in arguments]
            compiled = jg.jit(function, backend=backend)
            program = checked(compiled.program(variables, *given))
            found = [*compiled(variables, *given), *(x.numpy() for x in variables), *given]
            for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                message = f"value {i} of seed {seed} on {backend}: {program}"
                np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), message, strict=True)
