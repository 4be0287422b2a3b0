"""Arrays as people build them, and the builtins: each gives NumPy's value, and the gradient of that."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import finite_differences, normal

import jitgrad as jg

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass", "ignore:Arrays of 2-dimensional vectors")

A = normal(4, 4)
X = np.array([0.3, -1.2, 2.1, 0.7])
OTHER = np.array([1.4, 0.2, -0.6, -2.5])  # in another order, and with other signs


def filled(x):
    y = np.zeros(4)
    y[1:] = x[:3] ** 2
    return y


def changed(change):
    """A plain matrix after `change(matrix, x)`, with a view of it that was taken before."""

    def function(x):
        y = np.arange(16.0).reshape(4, 4)
        column = y[:, 1]
        change(y, x)
        return y, column

    return function


def set_flat(key, value):
    def change(y, x):
        y.flat[key] = value(x)

    return changed(change)


def ridge(x):
    gram = np.outer(x, x)
    gram.flat[::5] += x[0]
    return gram


def aliases(x):
    y = x * 2
    same, own, whole = np.asarray(y), np.array(y), np.ascontiguousarray(y)
    gaps, single = np.ascontiguousarray(y[::2]), np.asarray(y, np.float32)
    y[0] = 5.0
    return same, own, whole, gaps, single.astype(float).round(2), same is y


def zero_dimensional(x):
    y = np.asarray(x[0])
    other = y
    y += 1
    return other, isinstance(y, np.ndarray)


def iterated_while_written(x):
    y = np.ones(4)
    seen = []
    for i, (value, other) in enumerate(zip(y, reversed(y))):
        y[(i + 1) % 4] = value * x[i]
        seen.append(value + other)
    return seen


def through_nditer(x):
    y = np.ones(4)
    for i, element in enumerate(np.nditer(y, op_flags=["readwrite"])):
        element[...] = x[i]
    return y


def records(x):
    table = np.zeros(3, [("mass", float), ("count", np.int64), ("position", float, 2)])
    table["count"] = 2
    table["mass"] = x[:3]
    table["position"][1] = x[2:]
    table[2]["mass"] *= x[3]
    table[0] = (x[1], 7, x[:2])
    row = table[1]
    return table["mass"] * table["count"], table["position"], row["mass"], row[2]


def objects(x):
    y = np.empty(2, object)
    y[0], y[1] = x[0], x[1] * 2
    return np.array(y, float), np.sum(y)


def old_matrices(x):
    m = np.matrix(np.eye(2))
    m[0, 1] = x[0]
    rotation = np.matrix([[x[1], -x[2]], [x[2], x[1]]])
    return np.asarray(m * rotation * m.T), np.asarray(np.bmat([[m, rotation]]))


class Tagged(np.ndarray):
    def __new__(cls, values, tag):
        self = np.asarray(values).view(cls)
        self.tag = tag
        return self

    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)

    def scaled(self):
        return np.asarray(self) * self.tag


class Turn(np.ndarray):
    """A complex number, as a pair."""

    def __new__(cls, values):
        values = np.array(values, float)
        return super().__new__(cls, values.shape, float, values)

    def __mul__(self, other):
        return Turn([self[0] * other[0] - self[1] * other[1], self[0] * other[1] + self[1] * other[0]])


def subclassed(x):
    y, plain = Tagged(x * 2, 3.0), Tagged(np.ones(4), 5.0)
    y[0] = x[1]
    plain += x
    return (y + 1).scaled(), np.exp(y)[1:].scaled(), (plain * x).scaled(), y.copy().scaled(), isinstance(y, Tagged)


@dataclasses.dataclass(frozen=True)
class Body:
    position: np.ndarray
    mass: float = 1.0

    def __post_init__(self):
        object.__setattr__(self, "position", np.array(self.position))


def deep_copied(x):
    first = {"body": Body([0.0, 1.0]), "y": filled(x)}
    first["body"].position[0] = x[0]
    second = copy.deepcopy(first)
    first["body"].position[1] = x[1]
    first["y"] *= 2
    return first["body"].position, second["body"].position, second["y"], copy.copy(first["y"])


@functools.singledispatch
def halved(x):
    return x


@halved.register(np.ndarray)
def _(x):
    return x / 2


def sorted_in_place(x):
    items = [x[0], x[1], 0.5, x[2]]
    items.sort(key=lambda v: math.cos(v))
    return items


def windowed(x):
    window = collections.deque([0.0] * 3, maxlen=3)
    for _ in range(5):
        window.append(sum(window) * 0.1 + x[0])
    return np.array(window), np.mean(window)


def reshaped_in_place(x):
    traced, plain = x * 2, filled(x)
    traced.shape, plain.shape = (2, 2), (4, 1)
    plain[1] = traced[1, 1]
    return traced, plain


def other_dtypes(x):
    whole, flags = np.zeros(4, int), np.zeros(4, bool)
    whole[0], whole[1:], flags[:] = x[2], x[1:] * 3, x > 0
    return whole, flags


CASES = {
    "deque": windowed,
    "shape": reshaped_in_place,
    "other dtypes": other_dtypes,
    "options": lambda x: (
        np.zeros_like(x, order="C"),
        x.astype(float, "C"),
        x.sum(0, None, None, True),
        np.vstack([x], casting="no"),
    ),
    "nan_to_num": changed(lambda y, x: (np.divide(x, [1, np.inf, np.nan, 2], y[0]), np.nan_to_num(y, copy=False))),
    "two outputs": changed(lambda y, x: (np.modf(x, y[0]), np.divmod(x, 0.45, out=(y[1], y[2])))),
    "running": lambda x: (np.maximum.accumulate(x), np.minimum.accumulate(A * x, 1), np.logaddexp.accumulate(x)),
    "running past NaN": lambda x: (np.fmax.accumulate(x), np.fmin.accumulate(np.r_[np.nan, x])[1:]),
    "trim_zeros": lambda x: np.trim_zeros(np.maximum(x, 0)),
    "nanargmax": lambda x: (np.nanargmax(x), np.nanargmin(A * x, axis=1)),
    "in a plane": lambda x: (np.cross(x[:2], [x[2], 1]), np.cross(A[:, :2] * x[0], x[1:])),
    "array times matrix": lambda x: (np.asarray(A * np.matrix(x).T), np.asarray(np.bmat(x))),
    "rotation": lambda x: np.array([[np.cos(x[0]), -np.sin(x[0])], [np.sin(x[0]), 1]]),
    "rows": lambda x: np.array([x, A[0], [1, 2, x[0], 4]], ndmin=3),
    "relatives": lambda x: [f(x) for f in (np.asarray, np.asanyarray, np.asfortranarray, np.asarray_chkfinite)],
    "require": lambda x: np.require(np.outer(x, x).T, float, "C"),
    "aliases": aliases,
    "0-d": zero_dimensional,
    "like": lambda x: (np.array([x[0], 1.0], like=x), np.asarray(A, like=x)[x.argmax()], np.zeros(2, like=x)),
    "C's integers": lambda x: (np.intc(x[2]), np.long(x[2]), np.longlong(x[2]), np.ulonglong(abs(x[2]))),
    "scalar types": lambda x: (np.float64(x[0]), np.int32(x[2]), np.bool_(x[1]), np.float64([x[0], 1]), np.double(x)),
    "reductions of lists": lambda x: (np.sum([x[0], x[1]]), np.mean([x, x * x], axis=0), np.max((x[0], 0.5, x[1]))),
    "ufuncs of lists": lambda x: (np.exp([x[0], 1]), np.add([x[0], 1], A[0, :2]), np.add.reduce([x, x])),
    "operators on lists": lambda x: (A @ [x[0], 1, 2, x[1]], [x[0], x[1]] * A[0, :2], A[0] - list(x), x * list(x)),
    "linalg of lists": lambda x: (np.linalg.norm([x[0], x[1]]), np.linalg.solve([[x[0], 1], [2, x[2]]], [1, x[1]])),
    "products of lists": lambda x: (np.dot([x[0], 1], [2, x[1]]), np.cross([x[0], 0, 1], x[1:]), np.diag([x[0], 1])),
    "joined lists": lambda x: (np.stack([[x[0], 1], [x[1], 2]]), np.concatenate(([x[0]], x, [1])), np.hstack([1, x])),
    "other arguments": lambda x: (
        np.interp(0.5, [0, 1], [x[0], x[1]]),
        np.where(A[0] > 0, [*x], 0),
        np.clip(A, 0, x[2]),
    ),
    "select": lambda x: np.select([x > 1, x < 0], [x * x, -x], x[0]),
    "einsum": lambda x: np.einsum("ij,j", A, [x[0], 1, 2, 3]),
    "methods": lambda x: (A.dot(x), A.dot([x[0], 1, 2, 3]), A.clip(x[0], 3), A[0].take(x.argmax()), np.ndarray.sum(x)),
    "take": lambda x: (np.take(A, x.argmax(), 0), A[x.argmin()], A[:, x.argsort()], np.take([5, 6, 7, 8], x.argmax())),
    "r_": lambda x: (np.r_[x[0], 1, x, 0:3], np.r_["0,2", x, x], np.r_[[x[0], 2], 0:1:3j]),
    "c_": lambda x: (np.c_[x, A], np.c_[np.ones(4), x]),
    "creation": lambda x: (np.full(3, x[0]), np.full((2, 4), x), np.full_like(A, x[1]), np.linspace(0, x[0], 5)),
    "arange": lambda x: (np.arange(x[0], x[0] + 0.95, 0.2), np.arange(0, 4 * abs(x[0]), abs(x[0]) * 1.1)),
    "fromiter": lambda x: np.fromiter((v * v for v in x), float),
    "growing": lambda x: np.delete(np.insert(np.append(np.append([], x[0]), [x[1], 2]), 1, x[2]), 0),
    "ix_": lambda x: (A[np.ix_(x.argsort()[:2], [0, 1])], np.outer(x, x)[np.ix_([0, 2], [1, 3])]),
    "NumPy's own Python": lambda x: (np.ediff1d(x), np.polyder(x), np.polymul(x, x), np.resize(x, 6), np.nancumsum(x)),
    "more of it": lambda x: (np.geomspace(1, x[0] + 2, 4), np.unwrap(x * 3), np.isreal(x), np.polyadd(x, [1, 2])),
    "polynomials": lambda x: (np.poly1d(x)(2.0), np.polynomial.Polynomial(x)(A), np.polynomial.Chebyshev([1, 2, 3])(x)),
    "polynomial functions": lambda x: (np.polynomial.polynomial.polyval(A, x), np.polynomial.legendre.legval(x, x)),
    "shadows in lists": lambda x: (np.sum([filled(x), A[0]]), np.vstack((filled(x), A)), filled(x).sum()),
    "out": changed(lambda y, x: np.multiply(A, x, out=y)),
    "out by position": changed(lambda y, x: (np.add(y[0], x, y[1]), np.dot(A, x, y[2]), x.cumsum(out=y[3]))),
    "out of a reduction": changed(lambda y, x: (np.sum(A * x, axis=0, out=y[0]), y.clip(x[0], 9, out=y))),
    "out where": changed(lambda y, x: np.divide(1, x, out=y[0], where=x > 0)),
    "out, then plain": changed(lambda y, x: (np.exp(x, out=y[0]), np.negative(A[0], out=y[1]), y[2].fill(1))),
    "fill": changed(lambda y, x: y[1].fill(x[0])),
    "sort": changed(lambda y, x: (np.copyto(y[0], x), y[0].sort())),
    "put": changed(lambda y, x: (np.put(y, [1, 5], [x[0], x[1]]), y.put(9, x[2]))),
    "putmask": changed(lambda y, x: (np.putmask(y, x[0] < A, A * x), np.place(y, A > 1, x[1]))),
    "fill_diagonal": changed(lambda y, x: np.fill_diagonal(y, x)),
    "add.at": changed(lambda y, x: np.add.at(y[:, 1], [0, 0, 2, 3], x)),
    "dunder methods": changed(
        lambda y, x: (y.__setitem__(0, x), y.__iadd__(x), operator.setitem(y, 1, A.__matmul__(x)))
    ),
    "flat element": set_flat(9, lambda x: x[0]),
    "flat slice": set_flat(slice(None, None, 5), lambda x: x[:2]),
    "flat of a traced array": lambda x: (ridge(x), sum(ridge(x).flat), np.array(ridge(x).flat), filled(x).flat[2]),
    "ndenumerate": lambda x: [i * value for (i,), value in np.ndenumerate(filled(x))],
    "iterators": iterated_while_written,
    "nditer": through_nditer,
    "records": records,
    "array of records": lambda x: np.array([(x[0], 1), (2, x[1])], [("a", float), ("b", float)])["b"],
    "objects": objects,
    "matrices": old_matrices,
    "subclass": subclassed,
    "subclass with operators": lambda x: np.asarray((Turn(x[:2]) + Turn([1, 2])) * Turn(x[2:])),
    "dataclass": lambda x: dataclasses.replace(Body([x[0], 1.0]), position=[x[1], x[2]]).position,
    "copies": deep_copied,
    "float": lambda x: (float(x[0]) * np.ones(2, np.float32) > 0, x[1].item() ** 2, x.item(2), filled(x).item(1)),
    "tolist": lambda x: (x.tolist() * 2, np.outer(x, x).tolist(), filled(x).tolist()),
    "int": lambda x: (int(x[2]) * x, round(x[2]), math.floor(x[1]), math.ceil(x[0]), math.trunc(x[1]), bool(x[0])),
    "arithmetic": lambda x: (abs(x[1]), pow(x[0], 2), divmod(x[2], 0.4), round(x[0], 3), operator.mul(x[0], filled(x))),
    "max": lambda x: (
        max(x),
        min(x),
        max(x[0], 0.5),
        min(0, x[1], x[2]),
        max([*x, *x * 2, *-x]),
        max(v * v for v in x),
    ),
    "max with a key": lambda x: (max(x, key=abs), min(range(4), key=lambda i: x[i]), max([], default=x[0])),
    "max of tuples": lambda x: max((v, i) for i, v in enumerate(x)),
    "sum": lambda x: (sum(x), sum(A * x), sum(x > 0), sum([x, filled(x)], 1), sum([(x[0],), (x[1],)], ())),
    "long sum": lambda x: sum(math.sin(k * x[0]) for k in range(500)),
    "fsum": lambda x: (math.fsum([1e16, x[0], -1e16]), math.fsum(x), math.prod(x), math.prod([*x, *x, *x], start=2)),
    "any": lambda x: (any(x > 2), all(x > -2), any(v > 2 for v in x), all([x[0] > 0, True]), any(v > 9 for v in x)),
    "sorted": lambda x: (sorted(x), sorted([x[0], 1.0, x[1]], reverse=True), sorted(x, key=abs), sorted_in_place(x)),
    "collections": lambda x: (list(x), tuple(filled(x)), list(A * x), dict(zip("abcd", filled(x)))),
    "map": lambda x: (list(map(math.exp, x)), list(map(lambda a, b: np.array([a, b]), x, filled(x)))),
    "filter": lambda x: sum(filter(lambda v: math.sin(v) > 0, x)),
    "reduce": lambda x: (functools.reduce(lambda a, b: math.hypot(a, b), x), functools.reduce(np.dot, [A, A, list(x)])),
    "itertools": lambda x: (
        list(itertools.accumulate(x, max)),
        list(itertools.starmap(math.atan2, itertools.pairwise(x))),
    ),
    "getters": lambda x: (operator.itemgetter(1, 2)(filled(x)), operator.attrgetter("T.real")(filled(x))),
    "vectorize": lambda x: np.vectorize(lambda a, b: math.sqrt(a) if a > 0 else a * b)(x, A),
    "vectorize a closure": lambda x: np.vectorize(lambda a: (math.exp(a * x[0]), a > 0))(normal(200)),
    "apply_along_axis": lambda x: np.apply_along_axis(lambda row: np.array([[row[0] * x[0]], [max(row)]]), 0, A * x),
    "piecewise": lambda x: np.piecewise(x, [x < 0, x > 1], [lambda v: -v, np.log, 2.0]),
    "piecewise by plain masks": lambda x: np.piecewise(x, [A[0] > 0], [lambda v: v - v.sum(), x[0]]),
    "fromfunction": lambda x: np.fromfunction(lambda i, j: i * float(x[0]) + j, (2, 3)),
    "singledispatch": lambda x: (halved(x), halved(x[0])),
    "errstate": lambda x: np.errstate(all="ignore")(lambda: np.array([x[0], 1]))(),
    "testing": lambda x: (np.testing.assert_allclose(x * 2, x + x), np.testing.assert_array_less(x, 9), x)[-1],
    "positions": lambda x: (np.unravel_index(np.outer(x, A[0]).argmax(), (4, 4)), np.digitize(x, [0, 1])),
    "choose": lambda x: np.choose((x > 0) * 1, [x * x, A[0]]),
    "pinv": lambda x: (np.linalg.pinv((A * x)[:2]), np.linalg.pinv((A + x)[:, :3])),
    "lstsq": lambda x: (np.linalg.lstsq((A + x)[:, :2], x), np.polyfit(A[0], x, 2), np.polyfit(x, A[0], 1)),
}
if np.lib.NumpyVersion(np.__version__) >= "2.5.0":  # which has no cross product in a plane
    del CASES["in a plane"]


def leaves(nest):
    if isinstance(nest, dict):
        nest = list(nest.values())
    return [y for x in nest for y in leaves(x)] if isinstance(nest, list | tuple) else [nest]


def summed(function):
    def loss(x):
        return sum((np.sin(np.asarray(y, float)).sum() * (i + 1) for i, y in enumerate(leaves(function(x)))), x[0])

    return loss


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("case", CASES)
def test_values_are_numpys(transform, case):
    function = CASES[case]
    traced = transform(lambda x: leaves(function(x)))
    for x in (X, OTHER):
        for found, expected in zip(traced(x), leaves(function(x)), strict=True):
            assert np.shape(found) == np.shape(expected)
            assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("case", [x for x in CASES if x not in ("arithmetic", "fsum")])
def test_gradients_match_differences(case):
    loss = summed(CASES[case])
    expected = finite_differences(loss, X)[0]
    for gradient in (jg.grad(loss), jg.jit(jg.grad(loss), "numpy")):
        assert_allclose(gradient(X), expected, rtol=1e-5, atol=1e-6)
