"""Steps whose sizes are just under, at and just over each size at which jitgrad changes its method."""

from functools import partial
from typing import NamedTuple

from fuzz import hazards


class Threshold(NamedTuple):
    """An expression in new arrays, where `n` is near the size."""

    size: int
    expression: str
    shapes: tuple = ((5,),)  # None stands for `n`
    terms: bool = False  # whether it rounds `n` times, however wide its sums

    def __call__(self, a):
        a.require(a.kind != "special")
        n, dtype = self.size + a.randint(-1, 1), a.choice(a.floats)
        names = [a.shaped([length or n for length in shape], dtype, weight=True) for shape in self.shapes]
        name = a.let(self.expression.format(*names, n=n))
        if self.terms:
            a.script.terms[name] = 16 * n


def _assignments(a):
    """A chain of writes, which is read in pieces, as tiles or whole."""
    count, dtype = a.choice((4, 8, 64)) + a.randint(-1, 1), a.choice(a.floats)
    x = a.shaped((count, 2), dtype)
    target = a.view(f"{x}.copy()", False)
    a.do(f"for i in range({count}): {target}[i] = np.sin({a.choice((x, target))}[i - 1]) / 2")
    a.let(f"{target} * 1")


def _repeated_indices(a):
    """They are found by comparing all pairs, or by sorting."""
    count, dtype = 128 + a.randint(-1, 1), a.choice(a.floats)
    target = a.view(f"{a.shaped((7,), dtype)}.copy()", False)
    a.do(f"{target}[{a.new((count,), 'int64')}] = {a.shaped((count,), dtype)}")
    a.let(f"{target} * 1")


_COSINES = "sum(np.cos({0} / (i + 3)) for i in range({n})) / {n}"
_PRODUCT = "np.tanh({0} @ {1}).mean(0)"

SMALL = [
    _assignments,
    _repeated_indices,
    Threshold(16, "np.tanh({0}) ** {n}", terms=True),  # a chain of products, or pow
    Threshold(16, "np.convolve({0}, {1}, 'same')", ((40,), (None,))),  # shifted slices, or windows
    Threshold(32, "np.searchsorted(np.sort({1}, 0), {0})", ((9,), (None,))),  # comparisons, or bisection
    Threshold(6, "np.einsum(','.join(['i'] * {n}), *[np.tanh({0})] * {n})"),  # the best order, or a greedy one
    Threshold(7, "sliding_window_view({0}, {n}, 0).sum(-1)", ((20, 3),)),  # short windows
    Threshold(4, "{0} @ {1}", ((9, None), (None, None))),  # a tiny product is a fused sum
    Threshold(128, "np.sort({0}, 1)", ((2, None),)),  # one sorted block
    Threshold(16, _COSINES, terms=True),  # three ops a term: the largest tree of a kernel
    Threshold(43, _COSINES, terms=True),  # and its largest group
    Threshold(64, "np.sqrt(sum(({0} + i) ** 2 for i in range({n})))", terms=True),  # a hand-written norm
    Threshold(32, "np.log(sum(np.exp(np.tanh({0}) * i / 8) for i in range({n})))", terms=True),  # a rewritten formula
    Threshold(64, "nn.softmax({0}, 1)", ((3, None),)),  # short rows, of 16 vectors of each width
    Threshold(128, "nn.softmax({0}, 1)", ((3, None),)),
    Threshold(256, "nn.softmax({0}, 1)", ((3, None),)),
]

# Each of these makes a script by itself, which keeps its many elements affordable.
LARGE = [
    *(partial(hazards.reusing, size=size + extra) for size in (64 << 10, 256 << 10, 4 << 20) for extra in (0, 1)),
    *[partial(hazards.attention, times=hazards.LONG_TIMES)] * 12,
    *[partial(hazards.linear_algebra, sides=hazards.LONG_SIDES)] * 6,
    partial(hazards.linear_algebra, sides=(256, 257), forms=("cholesky",)),  # its gradient goes by halves
    Threshold(1 << 12, "({0} * {1}).mean()", ((None,), (None,))),  # small eager arrays
    Threshold(1 << 13, "({0}.T.reshape(-1) * {1}.reshape(-1)).mean()", ((None, 2), (2, None))),  # worth a copy
    Threshold(1 << 15, "({0} * {0}).mean()", ((None,),)),  # 256 KiB of float64
    Threshold(1 << 16, "({0} * {0}).mean()", ((None,),)),  # of float32, and a row's sum in parts
    Threshold(1 << 10, "np.tanh({0} @ {1}).mean()", ((None, 256), (256,))),  # a matrix that is read in bands
    Threshold(1 << 10, "np.tanh({1} @ {0}).mean()", ((None, 256), (None,))),
    Threshold(32, "({0} * {1}).mean(1)", ((None, 1), (1 << 16,))),  # too many rows for parts
    Threshold(512, "({0} * {0}).mean(0)", ((None, 128),)),  # the sums of columns in parts
    Threshold(1024, "({0} * {0}).mean(0)", ((256, None),)),
    Threshold(256, _PRODUCT, ((8, None), (None, 17))),  # weights that outweigh their batch
    Threshold(256, _PRODUCT, ((None, 256), (256, 5))),
    Threshold(512, _PRODUCT, ((130, None), (None, 5))),  # blocks of the depth
    Threshold(1024, _PRODUCT, ((32, None), (None, 32))),  # and parts of it
    Threshold(128, _PRODUCT, ((None, 520), (520, 5))),
    Threshold(256, _PRODUCT, ((7, 9), (9, None))),  # blocks of columns
    Threshold(48, _PRODUCT, ((None, 130), (130, 130))),  # a packed right side
    Threshold(1 << 13, "({0} @ {1}).mean(1)", ((5, 64), (64, None))),  # 4 MiB of float64, which are streamed
    Threshold(  # a loop's weight gradient over 4096 rows in all
        512,
        "jg.scan(lambda carry, row: ([np.tanh(carry[0] @ {1} / 2 + row[0])], []), [{0}[0]], [{0}], 8, False)[0][0]",
        ((8, None, 3), (3, 3)),
        terms=True,
    ),
]
