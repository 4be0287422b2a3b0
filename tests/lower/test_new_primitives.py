"""A primitive that is defined by its record alone goes through every transform and every pass."""

import numpy as np
import pytest
from oracles import assert_same, eagerly, normal

import jitgrad as jg
from jitgrad.graph import build
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.primitives.arithmetic import Elementwise
from jitgrad.graph.primitives.routines import Routine
from jitgrad.graph.primitives.views import View
from jitgrad.inspection.costs import flops
from jitgrad.lower.program import Fused, Matmul
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import scoped

X, WEIGHTS = normal(4, 5), normal(5, 5)


class Mirror(View):
    """The last axis in reverse."""

    def evaluate(self, x):
        return x[..., ::-1]

    def restride(self, strides, source):
        return (source[-1] - 1) * strides[-1], (*strides[:-1], -strides[-1])

    def transpose(self, node, dy):
        return [build.apply("mirror", dy)]


@pytest.fixture(autouse=True)
def records():
    before = dict(PRIMITIVES)
    Elementwise("lifted_root", evaluate=lambda x: np.sqrt(x + 9), derivative=lambda dy, y, x: (dy / (2 * y),))
    Mirror("mirror")
    Routine(
        "rotate",
        function=lambda x, by: [np.roll(x, by, -1)],
        derivative=lambda dys, ys, x, wanted, by: (rotate(dys[0], -by),),
        flops=lambda x, by: 123,
    )
    assert len(PRIMITIVES) == len(before) + 3, "a name is taken"
    yield
    for name in PRIMITIVES.keys() - before:
        del PRIMITIVES[name]


@scoped
def lifted_root(x):
    return Array(build.apply("lifted_root", lift(x)))


@scoped
def mirror(x):
    return Array(build.apply("mirror", lift(x)))


@scoped
def rotate(x, by=1):
    return Array(build.items(build.routine("rotate", [lift(x)], [(x.shape, x.dtype)], by=by))[0])


def new(x):
    return rotate(mirror(lifted_root(x @ WEIGHTS) * x))


def old(x):
    y = (np.sqrt(x @ WEIGHTS + 9) * x)[..., ::-1]
    return np.concatenate([y[..., -1:], y[..., :-1]], -1)


def scanned(f):
    return lambda xs: jg.scan(lambda h, x: (np.tanh(f(h) + f(x) + f(xs[0])), h), xs[1], xs)[1]


def gradient(f):
    return jg.grad(lambda x: np.sin(f(x)).sum())


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": gradient,
    "second order": lambda f: gradient(gradient(f)),
    "vmap": jg.vmap,
    "vmap of grad": lambda f: jg.vmap(gradient(f)),
    "scan": scanned,
    "grad of scan": lambda f: gradient(scanned(f)),
}
RUNS = pytest.mark.parametrize("run", [eagerly, jg.jit(backend="numpy")], ids=["eager", "numpy"])


@RUNS
@pytest.mark.parametrize("name", TRANSFORMS)
def test_they_agree_with_the_same_function_in_numpys_terms(name, run):
    assert_same(run(TRANSFORMS[name](new))(X), TRANSFORMS[name](old)(X), 1e-11)


def test_they_fuse_fold_and_count_by_their_traits():
    instructions = jg.jit(new, backend="numpy").program(X).instructions
    assert isinstance(instructions[0], Matmul)
    assert "lifted_root" in [step.op for step in instructions[0].epilogue.steps]
    assert flops(instructions[-2]) == 123
    (kernel,) = jg.jit(lambda x: mirror(x) * lifted_root(7.0), backend="numpy").program(X).instructions
    assert isinstance(kernel, Fused)
    assert kernel.constants == [4]


@RUNS
def test_they_take_empty_arrays(run):
    assert_same(run(lambda x: mirror(lifted_root(x)))(X[:0]), X[:0])


@RUNS
def test_debug_nans_names_one_and_follows_the_others(run):
    x = np.array([0.0, -10.0, 1.0])
    with jg.debug_nans(), pytest.raises(FloatingPointError, match=r"lifted_root\(-10.0\) = nan at \[1\]"):
        np.asarray(run(lambda x: rotate(mirror(lifted_root(x))))(x))
