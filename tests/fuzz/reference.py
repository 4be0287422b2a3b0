"""What a script means, in NumPy alone: loops are Python's, and derivatives are finite differences.

`run` works in long double. With a seed it also disturbs each inexact value by a few roundings of its declared dtype,
and changes the step of each difference. How far such runs stray is how much error the program itself allows.
"""

import functools
import itertools
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from fuzz import linalg
from fuzz.kinks import Kinks, routed
from numpy.lib.stride_tricks import sliding_window_view

WIDE = np.longdouble
SMALL = 6  # the gradient of a larger array is only known along a direction
NOISE = 4  # roundings
STEPS = 3.1e-7, 2.1e-5  # for scripts with first derivatives only, and with second ones
NARROWED = 2  # the seed of the run that disturbs nothing, and rounds each value to its declared dtype


class Variable(np.ndarray):
    def assign(self, value):
        self[...] = np.copy(value)


def _windows(x, size, stride, padding, dilation, fill):
    """What each position in a window sees of the padded array."""
    x = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)], constant_values=fill)
    counts = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(x.shape[2:], size, stride, dilation)]
    if min(counts) < 1:
        raise ValueError("the window does not fit")
    for at in np.ndindex(*size):
        key = (slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in zip(at, dilation, counts, stride))
        yield at, x[:, :, *key]


def _mixed(x, w):
    """Channels through weights (groups, channels, outputs)."""
    parts = [np.moveaxis(part, 1, -1) @ each for part, each in zip(np.split(x, len(w), 1), w)]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1)


def conv(x, w, b, stride, padding, dilation, groups):
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    y = sum(_mixed(seen, w[..., *at]) for at, seen in _windows(x, w.shape[3:], stride, padding, dilation, 0))
    return y if b is None else y + b.reshape(-1, *(1,) * len(stride))


def conv_transpose(x, w, b, stride, padding, dilation, groups):
    spread = np.zeros((*x.shape[:2], *((n - 1) * s + 1 for n, s in zip(x.shape[2:], stride))), x.dtype)
    spread[:, :, *(slice(None, None, s) for s in stride)] = x
    size = w.shape[2:]
    w = np.flip(w, range(2, w.ndim)).reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    margins = [d * (k - 1) for d, k in zip(dilation, size)]
    y = conv(spread, w.reshape(-1, *w.shape[2:]), b, (1,) * len(size), margins, dilation, groups)
    if any(n <= 2 * p for n, p in zip(y.shape[2:], padding)):
        raise ValueError("nothing is left")
    return y[:, :, *(slice(p, n - p) for n, p in zip(y.shape[2:], padding))]


def max_pool(x, size, stride, padding, maximum):
    return functools.reduce(maximum, (y for _, y in _windows(x, size, stride, padding, (1,) * len(size), -np.inf)))


def avg_pool(x, size, stride, padding):
    return np.mean([y for _, y in _windows(x, size, stride, padding, (1,) * len(size), 0)], 0)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def attention(q, k, v, mask, causal, scale):
    scores = q @ k.mT * (scale or 1 / np.sqrt(q.dtype.type(q.shape[-1])))
    seen = np.tri(*scores.shape[-2:], dtype=bool) | (not causal)
    if mask is not None:
        seen, scores = (seen & mask, scores) if mask.dtype == bool else (seen & (mask > -np.inf), scores + mask)
    weights = np.where(seen, softmax(np.where(seen, scores, -np.inf), -1), 0)
    return weights @ np.where(seen.any(-2)[..., None], v, 0)


_LAYERS = itertools.product((conv, conv_transpose, avg_pool), (1, 2))
NN = {"softmax": softmax, "attention": attention} | {f"{f.__name__}{n}d": f for f, n in _LAYERS}


def direction(shape):
    """No element is small, so none can be wrong unseen."""
    numbers = np.random.default_rng(shape).uniform(-1, 1, shape)
    return numbers + np.copysign(0.5, numbers)


class Slope(NamedTuple):
    """A gradient's product with the `direction` of its shape."""

    value: np.ndarray


class Gradient:
    """One that would take too many differences to write out."""

    def __init__(self, shape, along):
        self.shape, self.along = shape, along

    def __array_function__(self, function, types, args, kwargs):
        return self.along(args[1]) if function is np.vdot else NotImplemented


class Transforms:
    """Stands for the module `jitgrad`."""

    def __init__(self, seed=0, step=STEPS[0]):
        self._seed, self.kinks, self.visits = seed, Kinks(), Counter()  # how often each name has been disturbed
        self._step = WIDE(step * (np.random.default_rng(seed).uniform(0.5, 1) if seed else 1))

    def tanh(self, x, eps):
        """Its slope is computed as 1 - y**2, which is off by a rounding of 1 however small it is."""
        tilted = self.kinks.differencing and self._seed > 8
        return np.tanh(x) + np.clip(x, -20, 20) * eps * (self._seed % 5 - 2) if tilted else np.tanh(x)

    def scan(self, f, carry, xs, length, reverse):
        rows = [None] * length
        for i in range(length)[:: -1 if reverse else 1]:
            carry, rows[i] = f(carry, [x[i] for x in xs])
        return carry, [np.stack(column) for column in zip(*rows)]

    def cond(self, condition, if_true, if_false):
        return if_true() if condition else if_false()

    def while_loop(self, test, body, carry, max_steps):
        while test(carry):
            carry = body(carry)
        return carry

    def checkpoint(self, f):
        return f

    def vmap(self, f, in_axes, out_axes):
        def mapped(*xs):
            rows = [f(*row) for row in zip(*(np.moveaxis(x, axis, 0) for x, axis in zip(xs, in_axes)))]
            return [np.stack(column, out_axes) for column in zip(*rows)]

        return mapped

    def _differences(self, f, xs):
        """A function from directions to the slope along them. Every run meets the same errors and the same choices."""
        visits, choices = self.visits, []

        def run(tape, xs):
            self.visits = visits.copy()
            with tape(choices):
                return f(*xs)

        def along(directions):
            step = self._step / max(1, *(np.abs(d).max(initial=0) for d in directions))
            points = ([x + d * h if np.any(d) else x for x, d in zip(xs, directions)] for h in (step, -step))
            sides = [run(self.kinks.repeating, point) for point in points]
            return (sides[0] - sides[1]) / (2 * step)

        return run(self.kinks.recording, xs), along

    def jvp(self, f, xs, directions):
        value, along = self._differences(f, xs)
        return value, along(directions)

    def grad(self, f, argnums):
        def gradients(*xs):
            xs = list(map(np.copy, xs))  # the function may write to the arrays that they came from
            along = self._differences(f, xs)[1]

            def gradient(i):
                def slope(d):
                    return along([d if j == i else 0 for j in range(len(xs))])

                if xs[i].size > SMALL:
                    return Gradient(xs[i].shape, slope)
                return np.array([slope(d.reshape(xs[i].shape)) for d in np.eye(xs[i].size)], WIDE).reshape(xs[i].shape)

            return gradient(argnums) if isinstance(argnums, int) else list(map(gradient, argnums))

        return gradients


def namespace(transforms, float32, float64):
    names = {"np": np, "sliding_window_view": sliding_window_view, "like": np.zeros(1), "kinks": transforms.kinks}
    pool = functools.partial(max_pool, maximum=transforms.kinks.first_maximum)
    nn = SimpleNamespace(relu=transforms.kinks.relu, max_pool1d=pool, max_pool2d=pool, **NN)
    return names | {"jg": transforms, "nn": nn, "taped": transforms.grad, "float32": float32, "float64": float64}


def _uneven(phases, eps, x):
    return x * (1 + eps * (2 * phases("terms", x.shape)[0] - 1))


def run(script, seed=0):
    """The outputs and then the Variables, after each call."""
    generator, special = np.random.default_rng(seed), any(x.kind == "special" for x in script.inputs)
    transforms = Transforms(seed, STEPS[script.order > 1])

    @functools.cache
    def phases(name, shape):
        return generator.random((2, *shape) if seed % 4 else 2)  # equal values may also round alike

    def errors(name, shape):
        """They differ from one step of a loop to the next."""
        transforms.visits[name] += 1
        fractions = (phases(name, shape) + transforms.visits[name] * 0.618034) % 1
        return (2 * fractions - 1) * NOISE * max(1, script.terms.get(name, 1) / 16) ** 0.5

    def rounded(x, name):
        dtype = script.types[name][1]
        if isinstance(x, Gradient):
            return Slope(x.along(direction(x.shape)))
        if dtype.kind != "f":
            return x
        x, limits = np.asarray(x, WIDE), np.finfo(dtype)
        if not seed and not special:  # only then is overflow likely
            return x
        if seed == NARROWED:  # real roundings saturate, cancel exactly, and lean one way where an operand is shared
            x = x + transforms.kinks.fixed(np.where(np.isfinite(x), x.astype(dtype) - x, 0))
        elif seed:
            relative, absolute = errors(name, x.shape)
            # A sum that cancels, or a derivative such as 1 - tanh(x)**2, has an error that does not shrink with it.
            floor = limits.tiny * (x != 0)
            if name[0] == "d":
                floor = limits.eps * np.abs(x).max(initial=1)
            elif name in script.terms:
                floor = limits.eps * np.abs(x).max(initial=0, where=np.isfinite(x)) / NOISE * (x != 0)
            plain = x.astype(float)
            exact = (np.rint(plain * 16) / 16 == x) & (abs(plain) < 2048) & (name[0] != "d")
            x = np.where(exact | np.isinf(x), x, x + x * (relative * limits.eps) + absolute * floor)
        narrow = x.astype(dtype)
        return np.where(np.isinf(narrow) | (narrow == 0), narrow, x)

    names = namespace(transforms, WIDE, WIDE) | {"rounded": rounded, "linalg": linalg}
    if seed:  # equal weights on whole numbers may cancel exactly here, but each product rounds
        noise = functools.partial(_uneven, phases, np.finfo(script.coarsest).eps)
        names["nn"].attention = lambda q, k, v, *rest: attention(q, k, noise(v), *rest)
    names |= {x.name: rounded(x.value(), x.name) for x in script.named("c")}
    names |= {x.name: rounded(x.value(), x.name).view(Variable) for x in script.named("s")}
    names["tanh"] = functools.partial(transforms.tanh, eps=np.finfo(script.coarsest).eps)
    exec(routed(script.function(rounding=True).replace("np.tanh", "tanh").replace("np.linalg", "linalg")), names)
    values = []
    for call in range(script.calls):
        arrays = (rounded(x.value(call), x.name) for x in script.named("a"))
        values += names["main"](names["like"], *arrays, **script.numbers(call))
        values += [np.array(names[x.name]) for x in script.named("s")]
    return values
