"""Shapes that depend on data, against NumPy and finite differences."""

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, finite_differences, normal, traces_of

import jitgrad as jg
from jitgrad import nn
from jitgrad.lower.program import Fused, Matmul, Routine, kernel_of

WEIGHTS = normal(3, 3, seed=9)


def updated(x, k):
    r = x.copy()
    r[r > 0] = np.sqrt(r[r > 0]) * 2
    r[r < 0] *= r[r < 0]
    return r


def by_rows(x, k):
    y, chosen = np.zeros_like(x), x[:, 0] > 0
    y[chosen] = x[chosen] @ WEIGHTS
    return y


def in_a_branch(x, k):
    r, large = x * 1, x > 1
    if large.any():
        r[large] = r[large] - np.sum(r[large] ** 2)
    return r


def cholesky(x, k):
    a = x @ x.T + 3 * np.eye(len(x))
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
    return a


def elimination(x, k):
    a = x @ x.T + 3 * np.eye(len(x))
    for i in range(len(a)):
        a[i + 1 :, i] /= a[i, i]
        a[i + 1 :, i + 1 :] -= np.outer(a[i + 1 :, i], a[i, i + 1 :])
    return a


def levinson(x, k):
    r, y = x.ravel() / 99, np.zeros(x.size)
    for i in range(len(r)):
        reflection = -(r[i] + np.flip(r[:i]) @ y[:i])
        y[:i] += reflection * np.flip(y[:i])
        y[i] = reflection
    return y


def masks_in_a_loop(x, k):
    total = 0.0
    for row in np.concatenate([x, x * 2]):
        positive = row[row > 0]
        total = total / 2 + np.sum(np.log(positive)) + len(positive) + np.sum(positive**2) / max(positive.size, 1)
    return total


def symmetric(x, k):
    a = np.zeros((len(x), len(x), 2))
    for i in range(len(x)):
        a[i:, i, 1] = a[i, i:, 0] = x[i:] @ x[i] / 3
        a[i, :i, 1] += a[:i, i, 0] * np.arange(len(x))[:i]
    return a


def kept_and_moved(x, k):
    """The same values, reduced where they lie and taken by their ranks."""
    y = x[x[:, 0] > -9 + 9 * (k > 1)] @ WEIGHTS[0]
    return np.sum(y * np.cumsum(y)) + np.sum(np.sort(y) == np.max(y, initial=-99)) + y @ y


def binned(x, k):
    y = np.zeros(5)
    np.add.at(y, np.nonzero(x > 0)[1], np.log(x[x > 0]))
    return y


PROGRAMS = {
    "ends": lambda x, k: np.sum(x[k:] * x[k:, ::-1]) + np.sum(x[k:, 0] * x[k:, 1][::-1]) + x[k:].T @ x[k:, 2],
    "softmax": lambda x, k: nn.softmax(x[k:], 1).T @ nn.logsumexp(x[k:], 1),
    "elements": lambda x, k: x[x > 0],
    "rows": lambda x, k: x[x[:, 0] > 0] @ WEIGHTS,
    "columns": lambda x, k: x[:, x[0] > 0].T.ravel(),
    "pairs": lambda x, k: x[x[:, 0] > 0, 1] @ np.log(x[x[:, 0] > 0, :1]),
    "joined": lambda x, k: np.concatenate([x[x > 0], np.sqrt(-x[x < 0]), x[0]]),
    "ordered": lambda x, k: np.diff(np.sort(x[x > 0]).cumsum()[::-1]),
    "twice": lambda x, k: (y := x[x > 0])[y < 1] * np.ones(len(y[y < 1])),
    "places": lambda x, k: np.argwhere(x > 0) * x[np.where(x > 0)][:, None],
    "distinct": lambda x, k: np.concatenate([y.ravel() * x[0, 0] for y in np.unique(np.round(x), True, True, True)]),
    "bounds": lambda x, k: np.concatenate([x[:k], x[k::2] * 2, x[2:k][::-1]]),
    "product": lambda x, k: x[:k, 0] @ x[:k],
    **{x.__name__: x for x in (updated, by_rows, in_a_branch, cholesky, elimination, levinson, masks_in_a_loop)},
    **{x.__name__: x for x in (symmetric, kept_and_moved, binned)},
}


def cases():
    """With several elements chosen, and with one, none and all."""
    x = normal(14, 3)
    one = np.where(np.arange(x.size).reshape(x.shape) == 0, abs(x), -abs(x))
    return zip([x, normal(14, 3, seed=5), one, -abs(x), abs(x)], np.array([5, 9, 1, 0, 14]))


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_trace_gives_numpys_values_and_their_gradient_at_every_length(backend, name):
    function = PROGRAMS[name]

    def loss(x, k):
        return np.sum(np.sin(function(x, k)))

    traces = traces_of(compiled := jg.jit(lambda x, k: (function(x, k), jg.grad(loss)(x, k)), backend))
    for i, (x, k) in enumerate(cases()):
        value, gradient = compiled(x, k)
        assert_same(value, function(x, k), 1e-9)
        if i in (0, 2):
            assert_same(gradient, finite_differences(lambda x, k=k: loss(x, k), x)[0], 1e-5)
        assert np.isfinite(gradient).all()
    assert len(traces) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x[x > 0].max(),
        lambda x, k: x[x > 0][1],
        lambda x, k: np.squeeze(x[x > 0]),
        lambda x, k: np.median(x[x > 0]) if (x > 0).any() else x[0, 0],
        lambda x, k: x[x > 0][:2] + x[x < 0][:2],
        lambda x, k: np.array(x[x > 0].tolist()),
        lambda x, k: x[: k - 3],
    ],
)
def test_what_needs_the_length_itself_gives_what_numpy_gives_or_raises(function):
    compiled = jg.jit(function, "numpy")
    for x, k in cases():
        try:
            expected = function(x, k)
        except (ValueError, IndexError) as failure:
            with pytest.raises(type(failure)):
                compiled(x, k)
        else:
            assert_same(compiled(x, k), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.nonzero(x), np.flatnonzero(x), np.extract(x > 0, x), np.compress(x[0] > 0, x, 1)),
        lambda x: (np.unique_all(x), np.unique_counts(x), np.unique_inverse(x), np.union1d(x, x[0] + 0.5)),
        lambda x: (np.sort(np.unique_values(x)), np.unique(np.where(x > 0, np.nan, x))),
    ],
)
def test_the_functions_that_select_match_numpy(transform, function):
    assert_matches_numpy(transform, function, np.round(normal(4, 3)) + 0.0)


def test_a_loop_over_triangles_is_rolled():
    assert len(jg.jit(cholesky, "numpy").program(normal(80, 3), 0).instructions) < 100


@pytest.mark.parametrize("function", [updated, by_rows, lambda x, k: x[x > 0].mean(), lambda x, k: x[k:].T @ x[k:]])
def test_a_selection_that_is_only_reduced_or_stored_back_is_not_moved(function):
    program = jg.jit(jg.grad(lambda x, k: np.sum(function(x, k) ** 2)), "numpy").program(normal(14, 3), np.int64(5))
    assert not any(isinstance(x, Routine) for x in program.instructions)
    steps = {step.op for x in program.instructions if isinstance(x, Fused | Matmul) for step in kernel_of(x).steps}
    assert not steps & {"gather", "scatter", "put"}


@pytest.mark.parametrize("rows", [lambda x, k: ~np.isnan(x).any(1), lambda x, k: slice(k, None)])
def test_what_is_not_selected_reaches_no_gradient(backend, rows):
    def loss(w, x, k):
        chosen = x[rows(x, k)]
        return np.sum(np.tanh(chosen @ w) ** 2) + np.sum(chosen.T @ chosen * w) + np.max(chosen * w[0])

    x, gradient = normal(9, 3), jg.grad(loss, (0, 1))
    x[:2] = [[np.nan, 1, np.inf], [0, np.nan, 2]]
    expected = gradient(WEIGHTS, x[2:], 0)
    found = jg.jit(gradient, backend)(WEIGHTS, x, np.int64(2))
    assert_same(found, (expected[0], np.pad(expected[1], ((2, 0), (0, 0)))), 1e-9)


def test_short_segments_of_a_long_array_cost_about_their_length_until_one_is_longer():
    def loss(x, starts):
        return sum(np.sum(np.sin(x[starts[i] : starts[i + 1]])) ** 2 for i in range(len(starts) - 1))

    x, traces = normal(4000), traces_of(compiled := jg.jit(jg.value_and_grad(loss), "numpy"))
    for longest, count in [(5, 1), (7, 1), (90, 2), (3000, 3), (4, 3), (600, 3), (2, 4)]:
        starts = np.cumsum([0, *np.arange(60) % 4, longest, 2])
        assert_same(compiled(x, starts), jg.value_and_grad(loss)(x, starts), 1e-9)
        assert len(traces) == count
        if count == 1:
            listing = compiled.program(x, starts).instructions
            sizes = [y.size for y in listing if isinstance(y, Fused) and any(z.op == "sin" for z in y.steps)]
            assert sizes[-1] <= 8 * len(starts)  # the first step is apart


def test_an_empty_selection_of_indices_needs_no_trace_of_its_own():
    def lookup(x, indices):
        return x[indices[indices > 0]].sum()

    x, traces = normal(5), traces_of(compiled := jg.jit(lookup, "numpy"))
    for indices in np.array([[1, 0, 4], [0, 0, 0], [2, 2, 3]]):
        assert_same(compiled(x, indices), lookup(x, indices))
    assert len(traces) == 1
    with pytest.raises(IndexError, match="index 7 "):
        compiled(x, np.array([0, 7, 1]))


@pytest.mark.parametrize("earlier", [90, 3000])
def test_the_sums_of_segments_do_not_depend_on_earlier_calls(earlier):
    def sums(x, starts):
        return np.array([x[starts[i] : starts[i + 1]].sum() for i in range(len(starts) - 1)])

    x, starts, used = normal(4000), np.arange(61), jg.jit(sums, "numpy")
    used(x, starts + earlier * (starts > 5))
    assert (used(x, 14 * starts // 4) == jg.jit(sums, "numpy")(x, 14 * starts // 4)).all()


def test_each_example_has_its_own_length_under_vmap(backend):
    x = normal(7, 5)
    found = jg.jit(jg.vmap(jg.grad(lambda row: np.log(row[row > 0]).sum())), backend)(x)
    assert_same(found, np.where(x > 0, 1 / x, 0))
    with pytest.raises(jg.TraceError, match="vmap"):
        jg.jit(jg.vmap(lambda row: row[row > 0]), backend)(x)


def test_lengths_may_depend_on_data_and_on_the_size_of_an_argument_at_once(backend):
    def loss(scores, labels):
        return nn.cross_entropy(scores[labels >= 0], labels[labels >= 0])

    traces = traces_of(compiled := jg.jit(jg.value_and_grad(loss), backend))
    for length in (9, 12, 30, 17):
        args = normal(length, 4), np.arange(length) % 5 - 1
        assert_same(compiled(*args), jg.value_and_grad(loss)(*args))
    assert len(traces) == 2


def test_a_selection_that_is_stored_outside_has_its_own_length():
    kept = []
    compiled = jg.jit(lambda x: kept.append(x[x > 0]), "numpy")
    for x, _ in cases():
        compiled(x)
        assert_same(kept[-1], x[x > 0])
