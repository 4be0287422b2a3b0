"""A generated program, as source text that runs on jitgrad or on the NumPy stand-ins in `reference`."""

import linecache
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import jitgrad as jg

HEADER = """import numpy as np
from fuzz.scripts import array, taped
from numpy import float32, float64
from numpy.lib.stride_tricks import sliding_window_view

import jitgrad as jg
from jitgrad import nn
"""


def array(seed, shape, dtype, kind):
    """Floats are `whole` numbers, `real`, a `weight` that keeps a product's size, or `special`: some are not finite."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind != "f" or kind == "whole":
        numbers = generator.integers(-3, 4, shape)
        return np.array(abs(numbers) // 2 if dtype.kind in "bu" else numbers, dtype)
    numbers = np.array(generator.standard_normal(shape), dtype)
    if kind == "weight":
        numbers *= max(numbers.size, 1) ** -0.25
    if kind == "special" and numbers.size:
        count = generator.integers(0, 2 + int(math.log2(numbers.size)) // 2)
        numbers.flat[generator.integers(0, numbers.size, count)] = generator.choice([np.nan, np.inf, -np.inf, 0], count)
    return numbers


def taped(f, argnums):
    """As `jg.grad`, through a tape."""

    def gradients(*xs):
        with jg.GradientTape() as tape:
            xs = [tape.watch(x) if i in argnums else x for i, x in enumerate(xs)]
            y = f(*xs)
        return tape.gradient(y, [xs[i] for i in argnums])

    return gradients


class Input(NamedTuple):
    """Its name starts with `a` (an argument), `p` (a Python float), `s` (a Variable) or `c` (a captured array)."""

    name: str
    seed: int
    shape: tuple
    dtype: str
    kind: str

    def value(self, call=0):
        return array(self.seed + call, self.shape, self.dtype, self.kind)

    def source(self):
        call = " + call" * (self.name[0] in "ap")
        return f"array({self.seed}{call}, {self.shape}, {self.dtype!r}, {self.kind!r})"


class Line(NamedTuple):
    depth: int
    text: str
    rounded: tuple = ()  # the names that it gives values with a rounding error
    pinned: bool = False  # whether a shorter script would be senseless without it, as it keeps NaN out


def indented(lines, depth=0):
    return "".join(f"{'    ' * (line.depth + depth)}{line.text}\n" for line in lines)


def execute(source, names):
    """Tracebacks show the lines of the latest source."""
    linecache.cache["<fuzz>"] = len(source), None, source.splitlines(keepends=True), "<fuzz>"
    exec(compile(source, "<fuzz>", "exec"), names)
    return names


@dataclass
class Script:
    inputs: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    types: dict = field(default_factory=dict)  # the shape and dtype that NumPy gives each name
    terms: dict = field(default_factory=dict)  # how many a name's running sum may have
    calls: int = 1
    order: int = 0  # of its highest derivative
    # It runs `compiled`; or `eager`, on traced arrays; or as `plain` NumPy code that asks for an eager gradient.
    mode: str = "compiled"

    @property
    def size(self):
        return sum(math.prod(shape) for shape, _ in self.types.values())

    @property
    def coarsest(self):
        """Of its float dtypes."""
        narrow = any(dtype == np.float32 for _, dtype in self.types.values())
        return np.dtype(np.float32 if narrow else np.float64)

    @property
    def computes(self):
        """Whether any element of the outputs is more than an input."""
        return any(x[0] in "dv" and math.prod(self.types[x][0]) for x in self.outputs)

    def named(self, letter):
        return [x for x in self.inputs if x.name[0] == letter]

    def numbers(self, call):
        """Each is exact in float32, to which NumPy rounds a Python float that meets such an array."""
        return {x.name: float(np.float32(x.value(call))) for x in self.named("p")}

    def function(self, rounding=False):
        """The source of `main`. Its first argument is an array to give to `like=`."""
        lines = []
        for line in self.lines:
            if rounding and line.rounded and line.rounded[0] in self.terms:
                # Terms that are equal, or cancel exactly, still round on their way into a sum.
                line = line._replace(text=re.sub(r"\b[av]\d+\b(?! = )", r"rounded(\g<0>, '\g<0>')", line.text))
            lines.append(line)
            lines += [Line(line.depth, f"{x} = rounded({x}, {x!r})") for x in line.rounded if rounding]
            if rounding and (target := re.match(r"v\d+(?=\[.*\] [+*]= )|np\.add\.at\((v\d+)", line.text)):
                lines.append(Line(line.depth, "{0}[...] = rounded({0}, '{0}')".format(target[1] or target[0])))
        parameters = ", ".join(["like", *(x.name for x in self.named("a") + self.named("p"))])
        return f"def main({parameters}):\n{indented(lines, 1)}    return [{', '.join(self.outputs)}]\n"

    def source(self, backend, tuning):
        """A file that runs with tests/ on the path."""
        outer = [f"{x.name} = {x.source()}\n" for x in self.named("c")]
        outer += [f"{x.name} = jg.Variable({x.source()})\n" for x in self.named("s")]
        arguments = "".join(f"        {x.source()},  # {x.name}\n" for x in self.named("a"))
        calls = f"for call in range({self.calls}):\n    arguments = [\n        np.zeros(1),\n{arguments}    ]\n"
        numbers = "".join(f", {x.name}=float(float32({x.source()}))" for x in self.named("p"))
        run = f"ready = prepared(main, {self.mode!r}, {backend!r})\n{calls}"
        run += f"    with tuned({backend!r}, {tuning!r}):\n        print(ready(*arguments{numbers}))\n"
        return f"{HEADER}from fuzz.judge import prepared, tuned\n\n{''.join(outer)}\n\n{self.function()}\n\n{run}"
