"""Writes a script line by line. Each line runs at once in NumPy, which vets it and gives its shapes and dtypes."""

import contextlib
import itertools
import math
import random
import re
from dataclasses import dataclass, replace

import numpy as np
from fuzz import reference
from fuzz.scripts import Input, Line, Script, indented

INTEGERS = ("int64", "int64", "int32", "int8", "uint8", "bool")
# Around the widths of vectors, register tiles and unrolled windows.
SHORT = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17)
MIDDLING = (24, 31, 32, 33, 48, 63, 64, 65, 70, 127, 128, 129, 130)
# Around the lengths at which rows stop being short, products are blocked and sums are split.
LONG = (96, 255, 256, 257, 300, 511, 512, 513, 600, 1024, 1030, 2100, 4100, 9000, 66000, 140000)
LARGEST_VALUE, LARGEST_RANK = 30_000, 5
MOST_PRODUCTS = 200  # multiplications in one step, for each element that a value may have


class Unsuitable(Exception):
    """The step that is being written has to be dropped."""


class _Shapes(reference.Transforms):
    """Gives examples in place of derivatives, which have no use at this precision."""

    def jvp(self, f, xs, directions):
        return (f(*xs),) * 2

    def grad(self, f, argnums):
        return lambda *xs: xs[argnums] if isinstance(argnums, int) else [xs[i] for i in argnums]


@dataclass
class Scope:
    pool: list  # the names that steps may use, the latest last
    depth: int = 0
    repeats: int = 1  # how often the reference runs a line here
    order: int = 0  # of the derivatives that are taken through it
    pure: bool = False  # whether Variables must stay as they are
    eager: bool = False  # whether Python may branch on values


class Author(random.Random):
    def __init__(self, seed, eager=False):
        super().__init__(seed)
        self.script, self.scope, self._numbers = Script(), Scope([], eager=eager), itertools.count()
        self.large = not eager and self.chance(0.08)
        self.values = reference.namespace(_Shapes(), np.float32, np.float64)
        self.kind = self.choice(("whole", "special", *["real"] * (10 if eager else 3)))
        self.finite = self.kind != "special"  # whether each result must be
        self.floats = self.choice((["float32"], ["float32"], ["float64"], ["float32", "float64"]))
        self.lengths = [*self.choices(SHORT, k=self.randint(1, 3)), *self.choices(MIDDLING, k=self.chance(0.5))]
        self.lengths += [0] * self.chance(0.08) + [1] * self.chance(0.15)
        self.largest = 300_000 if self.large else 5000
        if self.large:
            self.lengths += [*self.choices(LONG, k=2), self.choice(MIDDLING)]

    def chance(self, probability):
        return self.random() < probability

    def name(self, letter="v"):
        return f"{letter}{next(self._numbers)}"

    def length(self):
        return self.choice(self.lengths)

    @property
    def room(self):
        """The most elements that a value may have here."""
        return min(self.largest, 4 * self.largest // self.scope.repeats)

    def shape(self, rank=None):
        ranks = [rank] if rank is not None else (0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4)
        shapes = [tuple(self.choices(self.lengths, k=self.choice(ranks))) for _ in range(8)]
        shapes = [x for x in shapes if math.prod(x) <= self.room] or [(2,) * (rank or 0)]
        return max(shapes, key=math.prod) if self.large else shapes[0]

    def dtype(self):
        return self.choice(INTEGERS if self.chance(0.15) else self.floats)

    def input(self, letter, shape, dtype, kind=None):
        self.require(math.prod(shape) <= 2 * self.largest)
        x = Input(self.name(letter), self.randrange(10**6), tuple(shape), str(dtype), kind or self.kind)
        self.script.inputs.append(x)
        self.bind(x.name, x.value().view(reference.Variable) if letter == "s" else x.value())
        return x.name

    def number(self):
        """A Python float from outside."""
        name = self.input("p", (), "float64", "real")
        self.values[name] = float(self.values[name])
        return name

    def new(self, shape, dtype=None, weight=False):
        """A new array from outside, which may lie in memory in another order or with gaps."""
        dtype, kind = dtype or self.choice(self.floats), "weight" if weight and self.kind == "real" else None
        if len(shape) > 1 and self.chance(0.25):
            order = self.sample(range(len(shape)), len(shape))
            stored = self.input("a", [shape[order.index(i)] for i in range(len(shape))], dtype, kind)
            return self.view(f"{stored}.transpose({order})", pooled=False)
        if shape and self.chance(0.1):
            step = self.choice((-1, 2, 3))
            stored = self.input("a", (*shape[:-1], shape[-1] * abs(step)), dtype, kind)
            return self.view(f"{stored}[..., ::{step}]", pooled=False)
        if self.chance(0.1):
            return self.view(f"np.asarray({self.input('c', shape, dtype, kind)}, like=like)", pooled=False)
        return self.input("a", shape, dtype, kind)

    def require(self, condition):
        if not condition:
            raise Unsuitable

    def bind(self, name, value):
        self.values[name], self.script.types[name] = value, (value.shape, value.dtype)

    def do(self, text, names=(), rounds=False):
        """Adds a line, which gives values to `names`."""
        try:
            exec(text, self.values)
        except (ValueError, TypeError, IndexError, OverflowError) as refusal:
            raise Unsuitable from refusal
        for name in names:
            x = self.values[name]
            self.require(isinstance(x, np.ndarray | np.generic) and x.dtype != np.float16 and x.ndim <= LARGEST_RANK)
            self.bind(name, x)
        rounded = tuple(x for x in names if rounds and self.values[x].dtype.kind == "f")
        self.script.lines.append(Line(self.scope.depth, text, rounded))

    def let(self, expression, rounds=True, pooled=True, letter="v"):
        name = self.name(letter)
        self.do(f"{name} = {expression}", [name], rounds)
        x = self.values[name]
        self.require(x.size <= self.room)
        if rounds:
            finite = np.isfinite(x)
            self.require(not self.finite or finite.all())
            self.require(np.max(abs(x.astype(float)), initial=0, where=finite) <= LARGEST_VALUE)
        # float32 sums are promised a wider total. Products are not.
        if re.search(r"@|einsum|conv|prod|attention" + r"|sum|mean|var" * (x.dtype == np.float64), expression):
            operands = [self.values[y] for y in re.findall(r"\b[adv]\d+\b", expression)]
            self.script.terms[name] = max(max((y.size // max(x.size, 1), *y.shape)) for y in operands)
            self.script.terms[name] **= 1 + ("prod" in expression)  # equal factors all round one way
        elif ".var(" in expression:  # its mean is rounded, so equal values need not give zero
            self.script.terms[name] = 1
        self.scope.pool += [name] * pooled
        return name

    def view(self, expression, pooled=True):
        """As `let`, for values that are only moved or chosen."""
        return self.let(expression, False, pooled)

    @contextlib.contextmanager
    def not_finite(self):
        """Lets values be infinite or NaN, for a step that keeps them to itself."""
        before, self.finite = self.finite, False
        try:
            yield
        finally:
            self.finite = before

    def pin(self):
        self.script.lines[-1] = self.script.lines[-1]._replace(pinned=True)

    def pick(self, suits=lambda x: True):
        """A name and its value. Recent ones are likelier, which makes chains."""
        names = [x for x in self.scope.pool if self.values[x].size <= self.room and suits(self.values[x])]
        self.require(names)
        name = names[-1 - int(self.random() ** 3 * len(names))]
        return name, self.values[name]

    def real(self, suits=lambda x: True):
        """As `pick`, for floats."""
        return self.pick(lambda x: x.dtype.kind == "f" and suits(x))

    def shaped(self, shape, dtype=None, weight=False):
        """A value of this shape, old or new."""
        if self.chance(0.5):
            with contextlib.suppress(Unsuitable):
                return self.pick(lambda x: x.shape == tuple(shape) and (dtype is None or x.dtype == dtype))[0]
        return self.new(tuple(shape), dtype or (None if weight else self.dtype()), weight)

    def partner(self, shape):
        """A value that broadcasts to the shape."""
        if self.chance(0.7):
            with contextlib.suppress(Unsuitable):
                return self.pick(lambda x: broadcasts(x.shape, shape))[0]
        return self.new([n if self.chance(0.7) else 1 for n in shape[self.choice((0, 0, 1, 2)) :]], self.dtype())

    def cast(self, name, dtype):
        given, dtype = self.values[name].dtype, np.dtype(dtype)
        if given == dtype:
            return name
        if dtype.kind == "f":
            return self.let(f"{name}.astype({dtype})")
        if given.kind == "f" and dtype.kind != "b":  # NumPy leaves the rest undefined
            name = f"np.clip(np.nan_to_num({name}), -99, 99).astype('int64')"
        return self.view(f"{name}.astype('{dtype}')")

    def fitted(self, name, shape, dtype):
        """A value of that dtype which broadcasts to the shape, made from the one named."""
        x = self.values[name]
        if x.size == math.prod(shape) and x.shape != shape:
            name = self.view(f"{name}.reshape({shape})")
        elif x.ndim and shape and x.shape[:-1] == shape[:-1] and x.shape != shape:
            self.require(x.size * shape[-1] <= MOST_PRODUCTS * self.room)
            name = self.let(f"{name} @ {self.new((x.shape[-1], shape[-1]), weight=True)}")
        elif not broadcasts(x.shape, shape):
            extra = max(0, x.ndim - len(shape))
            axes = tuple(i for i, n in enumerate(x.shape) if i < extra or n != shape[i - x.ndim])
            name = self.let(f"{name}.sum({axes}, keepdims=True)[{(0,) * extra}]")
        return self.cast(name, dtype)

    def write(self, count, steps):
        """Adds so many steps. One that fails leaves no trace."""
        script = self.script
        for _ in range(10 * count):
            lists = script.lines, script.inputs, script.outputs, self.scope.pool
            before = list(map(len, lists))
            try:
                self.choice(steps)(self)
            except Unsuitable:
                for each, length in zip(lists, before):
                    del each[length:]
                continue
            if not (count := count - 1):
                return

    def mentioned(self, start=0):
        """The names that the lines from `start` on read."""
        return set(re.findall(r"\b[acdsv]\d+\b(?! = )", indented(self.script.lines[start:])))

    def unused(self, since=0):
        """The values in the pool that nothing reads, or else the latest."""
        used = self.mentioned()
        return [x for x in self.scope.pool[since:] if x not in used] or self.scope.pool[-1:]

    @contextlib.contextmanager
    def function(self, repeats=1, order=0, pure=False, eager=False):
        """Lines go into a new function. What this yields names it, and takes its parameters and result."""
        outer, lines, name = self.scope, self.script.lines, self.name("f")
        start = len(lines)
        self.require(outer.depth < 3 and outer.order + order <= 2 and outer.repeats * repeats <= 100)

        def close(parameters, result):
            lines.insert(start, Line(outer.depth, f"def {name}({', '.join(parameters)}):"))
            lines.append(Line(outer.depth + 1, f"return {result}"))
            exec(indented(lines[start:], -outer.depth), self.values)
            return name

        self.scope = replace(outer, pool=list(outer.pool), depth=outer.depth + 1, repeats=outer.repeats * repeats)
        self.scope.order, self.scope.pure = outer.order + order, outer.pure or pure
        self.scope.eager, self.script.order = outer.eager and eager, max(self.script.order, self.scope.order)
        try:
            yield close
        finally:
            self.scope = outer


def broadcasts(shape, to):
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1]))
