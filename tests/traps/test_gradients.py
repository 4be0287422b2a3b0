"""Gradients that autodiff libraries are known to get wrong."""

import numpy as np
import pytest
from oracles import assert_same, eagerly, fetched, finite_differences, normal, raises_here

import jitgrad as jg
from jitgrad import nn


def chosen_twice(x):
    root = np.sqrt(x)
    return np.where(x > 0.5, root, 1) + np.where(x > 2, root, 1)


def chosen_twice_through_a_view(x):
    root, column = np.sqrt(x)[:, None], x[:, None]
    return np.where(column > 0.5, root, 1) + np.where(column > 2, root, 1)


def chosen_after_joining(x):
    return np.where(np.concatenate([x, x]) > 0.5, np.concatenate([np.sqrt(x), x]), 1)


def scanned(function, x):
    return jg.scan(lambda carry, x: (carry, function(x)), 0.0, x)[1]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.where(x > 0.5, np.sqrt(x), 1), 0.25),
        (lambda x: np.where(x < 0.5, 1, np.sqrt(x)), 0.25),
        (lambda x: np.where(x > 0, x * np.log(x), 0), np.log(4) + 1),
        (lambda x: np.where(x != 0, np.sin(x) / x, 1), np.cos(4) / 4 - np.sin(4) / 16),
        (lambda x: np.where(x < 9, np.where(x > 0, 1 / x, 0), np.log(x - 9)), -1 / 16),
        (lambda x: np.where(x > 0, np.sqrt(x).astype(np.float32), 0), 0.25),
        (lambda x: np.where(np.stack([x, x]) > 0, np.sqrt(x), 0), 0.5),
        (lambda x: np.maximum(np.log(x), 0), 0.25),
        (lambda x: nn.relu(np.log(x)), 0.25),
        (chosen_twice, 0.5),
        (chosen_twice_through_a_view, 0.5),
        (chosen_after_joining, 1.25),
        (lambda x: np.sqrt(np.clip(x, 1, 9)), 0.25),
        (lambda x: np.clip(np.log(x), -5, 5), 0.25),
        (lambda x: np.max(np.log(x)), 0.25),
        (lambda x: np.sum(np.sqrt(x), where=x > 0), 0.25),
        (lambda x: np.nansum(np.sqrt(x - 3)), 0.5),
        (lambda x: np.sqrt(x) * (x > 0), 0.25),
        (lambda x: np.sqrt(x)[1], 0.25),
        (lambda x: np.sqrt(x)[None][0, 1:] + np.sqrt(x)[::-1][:1], 0.5),
        (lambda x: np.log(x)[[1, 1]], 0.5),
        (lambda x: np.log(x)[np.argmax(x)], 0.25),
        (lambda x: np.where(x[::-1] > 0, np.log(x)[[1, 0]], 0), 0.25),
        (lambda x: np.tril(np.sqrt(x[:, None] * np.ones(2)), -1), 0.25),
        (lambda x: np.where(x[:, None] > 0, np.log(x)[:, None] @ np.ones((1, 3)), 0), 0.75),
        (lambda x: np.where(x > 0, np.ones((3, 1)) @ np.log(x)[None], 0), 0.75),
        (lambda x: np.where(x > 0, nn.logsumexp(np.stack([1 / x, 1 / x]), 0), 0), -1 / 16),
        (lambda x: np.where(x > 0, np.prod(np.stack([np.sqrt(x), x]), 0), 0), 3),
        (lambda x: np.where(x > 0, scanned(np.sqrt, x), 0), 0.25),
        (lambda x: scanned(lambda y: np.where(y > 0, y, 0), np.sqrt(x)), 0.25),
        (lambda x: scanned(lambda y: np.where(y > 0, np.sqrt(y), 0), x), 0.25),
        (lambda x: np.where(x > 0, jg.vmap(np.sqrt)(x), 0), 0.25),
        (lambda x: jg.vmap(lambda y: jg.cond(y > 0, np.sqrt, np.zeros_like, y))(x), 0.25),
    ],
)
def test_a_branch_that_is_not_chosen_contributes_nothing(transform, function, expected):
    gradient = transform(jg.grad(lambda x: function(x).sum()))
    assert_same(gradient(np.array([0.0, 4.0])), np.array([0.0, expected]))


def test_a_parameter_is_safe_from_missing_data(transform):
    def loss(w, y):
        return np.where(np.isnan(y), 0, (w - y) ** 2).sum()

    assert_same(transform(jg.grad(loss))(1.0, np.array([np.nan, 3.0])), -4.0)


def test_the_mask_holds_at_second_order(transform):
    assert_same(transform(jg.grad(jg.grad(lambda x: np.where(x > 0.5, np.sqrt(x), x * x))))(0.0), 2.0)


@pytest.mark.parametrize("function", [lambda x: np.sqrt(x) ** 2, lambda x: np.where(x < 1, np.sqrt(x) ** 2, 0)])
def test_other_zeros_do_not_hide_an_infinite_derivative(transform, function):
    assert np.isnan(np.asarray(transform(jg.grad(function))(0.0)))


def test_rows_of_missing_data_do_not_reach_the_weights(transform):
    def loss(weights, x, valid):
        hidden = np.tanh(nn.layer_norm(x @ weights[0]))
        return np.where(valid, (nn.log_softmax(hidden @ weights[1]) @ weights[2]) ** 2, 0).sum()

    weights, x, valid = [normal(3, 4), normal(4, 2), normal(2)], normal(5, 3), np.arange(5) != 2
    x[2] = np.nan
    expected = jg.grad(loss)(weights, x[valid], valid[valid])
    assert_same(transform(jg.grad(loss))(weights, x, valid), expected)


def test_missing_targets_may_be_dropped_by_indexing(transform):
    y = np.array([np.nan, 3.0])
    assert_same(transform(jg.grad(lambda w: ((w - y) ** 2)[~np.isnan(y)].sum()))(1.0), -4.0)


def test_a_softmax_row_that_is_all_masked_can_be_dropped(transform):
    mask = np.array([[True, True], [False, False]])

    def loss(z):
        return np.where(mask, nn.softmax(z + np.where(mask, 0, -np.inf)), 0)[:, 0].sum()

    assert_same(transform(jg.grad(loss))(np.zeros((2, 2))), np.array([[0.25, -0.25], [0, 0]]))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.linalg.norm, [0, 0], [0, 0]),
        (np.std, [1, 1, 1, 1], [0, 0, 0, 0]),
        (abs, 0, 0),
        (nn.relu, 0, 0),
        (lambda x: np.sum(x ** np.arange(3)), 0, 1),
        (lambda x: 0.0**x, 2, 0),
        (lambda x: np.copysign(x, -1), 1e-30, -1),
        (np.prod, [0, 2], [2, 0]),
        (np.prod, [0, 0, 3], [0, 0, 0]),
        (np.max, [1, 2, 2, 2], [0, 1 / 3, 1 / 3, 1 / 3]),
        (lambda x: np.maximum(x, 0), 0, 0.5),
        (lambda x: np.minimum(x, x), 1, 1),
        (lambda x: x[[0, 0]].sum(), [1, 1], [2, 0]),
        (lambda x: x[:0].sum(), [1], [0]),
        (np.sum, [], []),
        (np.log10, 1000, 1 / (1000 * np.log(10))),
    ],
)
def test_gradients_at_kinks_ties_and_zeros(transform, function, x, expected):
    assert_same(transform(jg.grad(function))(np.float32(x)), np.float32(expected))


def test_each_gradient_has_its_inputs_shape_and_dtype(transform):
    a, b = normal(4, 1, dtype="float32"), normal(1, 4)
    found = transform(jg.grad(lambda a, b: (a * b).sum(), (0, 1)))(a, b)
    assert_same(found, (np.full_like(a, b.sum()), np.full_like(b, a.sum(dtype=float))))


def distances(x, norm):
    return norm(x[:, None] - x)


NORMS = [
    lambda d: np.linalg.norm(d, axis=-1),
    lambda d: np.sqrt(np.sum(d**2, -1)),
    lambda d: (d * d).sum(-1) ** 0.5,
    lambda d: np.sqrt(d[..., 0] ** 2 + np.square(d[..., 1])),
    lambda d: np.sqrt(2 * np.mean(d**2, -1)),
    lambda d: np.sqrt(np.maximum((d**2).sum(-1), 0)),
    lambda d: np.hypot(d[..., 0], d[..., 1]),
]


def test_a_distance_of_zero_has_no_gradient_however_it_is_written(transform):
    x = np.array([[0.0, 0], [3, 4], [3, 4]])
    found = transform(lambda x: [jg.grad(lambda x, f=f: distances(x, f).sum())(x) for f in NORMS])(x)
    assert_same(found, [np.array([[-2.4, -3.2], [1.2, 1.6], [1.2, 1.6]])] * len(NORMS))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.sqrt(x @ x), 0),
        (lambda x: np.sqrt(np.var(x)), 0),
        (lambda x: np.sqrt(np.sum(x**2 / np.array([1, 2]))), 0),
        (lambda x: x[0] / np.maximum(np.linalg.norm(x), 0.5), [2, 0]),
        (lambda x: x[0] / (np.sqrt((x**2).sum()) + 0.5), [2, 0]),
        (lambda x: np.where(np.linalg.norm(x) > 0, x / np.linalg.norm(x), 0).sum(), 0),
    ],
)
def test_a_zero_vector_can_be_normalised(transform, function, expected):
    assert_same(transform(jg.grad(function))(np.zeros(2)), np.zeros(2) + expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.linalg.norm(x) ** 2,
        lambda x: np.linalg.norm(x) * np.linalg.norm(x),
        lambda x: 2 * (0.5 * np.linalg.norm(x) * np.linalg.norm(x)),
        lambda x: -4 * np.exp(-np.square(np.linalg.norm(x[None], axis=1) / 2))[0],
        lambda x: np.sqrt(np.sum(x**2)) ** 2,
        lambda x: np.hypot(*x) ** 2,
        lambda x: np.sum(abs(x) ** 2),
        lambda x: 2 * np.std(np.concatenate([x, -x])) ** 2,
    ],
)
def test_the_square_of_a_norm_has_its_curvature_at_zero(transform, function):
    assert_same(transform(jg.hessian(function))(np.zeros(2)), 2 * np.eye(2))


@pytest.mark.parametrize(
    ("function", "x", "value", "gradient"),
    [
        (lambda z: np.log(nn.softmax(z)), [0, 200], [-200, 0], [1, -1]),
        (lambda z: np.log(nn.softmax(z, axis=0)), [[0], [200]], [[-200], [0]], [[1], [-1]]),
        (lambda x: np.log(nn.sigmoid(x)), -300, -300, 1),
        (lambda x: 1 / (1 + np.exp(-x)), [-100, 0, 100], [0, 0.5, 1], [0, 0.25, 0]),
        (lambda x: np.log(1 / (1 + np.exp(-x))), -300, -300, 1),
        (nn.log_sigmoid, 0, -np.log(2), 0.5),
        (nn.logsumexp, [-np.inf, -np.inf], -np.inf, [0, 0]),
        (lambda z: np.log(np.exp(z).sum()), [-np.inf, -np.inf], -np.inf, [0, 0]),
        (nn.logsumexp, [1000, 1000], 1000 + np.log(2), [0.5, 0.5]),
        (lambda x: np.logaddexp(x, 0), [-200, 0, 200], [0, np.log(2), 200], [0, 0.5, 1]),
        (lambda z: nn.cross_entropy(z, np.float32([0, 1])), [-np.inf, 0], 0, [0, 0]),
        (lambda z: nn.cross_entropy(z[None], [1]), [-np.inf, 0], 0, [0, 0]),
    ],
)
def test_values_and_gradients_stay_finite_in_float32(transform, function, x, value, gradient):
    found = transform(lambda x: (function(x), jg.grad(lambda x: function(x).sum())(x)))(np.float32(x))
    assert_same(found, (np.float32(value), np.float32(gradient)))


ROWS, LABELS, MASK = np.arange(2), np.array([0, 2]), np.array([[True, True, False], [False, True, True]])
FORMULAS = [
    "exp(z) / exp(z).sum(1, keepdims=True)",
    "log(exp(z) / exp(z).sum())",
    "log(exp(z / 2) / np.sum(exp(z / 2), axis=1)[:, None])",
    "log((exp(z.T) / exp(z.T).sum(0)).T[ROWS, LABELS])",
    "log((e := exp(z - z.max(1, keepdims=True))) / e.sum(1, keepdims=True))",
    "(e := exp(z - z.max())) / e.sum(1, keepdims=True)",
    "log(softmax(z)[ROWS, LABELS])",
    "log(np.take_along_axis(softmax(z), LABELS[:, None], 1))",
    "log((softmax(z) * (LABELS[:, None] == np.arange(3))).sum(1))",
    "log(softmax(z).mean(0))",
    "log(softmax(z).prod(0))",
    "exp(z) * MASK / (exp(z) * MASK).sum(1, keepdims=True)",
    "(e := np.where(MASK, exp(z), 0)) / e.sum(1, keepdims=True)",
    "log(np.sum(exp(z), axis=1))",
    "log(np.mean(exp(z)))",
    "log(0.3 * exp(z[0]) + 0.7 * exp(z[1]))",
    "log(sum(exp(x) for x in z))",
    "log(np.sum(np.float32([0.2, 0.3, 0.5]) * exp(z), 1))",
    "-log(exp(z[:, 0]) / (exp(z[:, 0]) + exp(z[:, 1:]).sum(1)))",
    "log(1 + exp(z))",
    "np.log1p(exp(-z))",
    "log(1 + exp(z).sum(1))",
    "log(exp(z) + 1e-3)",
    "log(1 - sigmoid(z))",
    "np.log1p(-sigmoid(z))",
    "log(1 - 1 / (1 + exp(-z)))",
    "log(1 - exp(z) / (1 + exp(z)))",
    "exp(-z) / (1 + exp(-z))",
    "(exp(z) + 1.0) ** -1",
    "z / (1 + exp(-z))",
    "1 / (1 + 2 * exp(-z))",
    "log(MASK * sigmoid(z) + ~MASK * (1 - sigmoid(z)))",
    "(exp(z) - exp(-z)) / (exp(z) + exp(-z))",
    "log(np.cosh(z))",
    "log(np.expm1(abs(z)))",
    "log(exp(abs(z)) - 1)",
    "exp(z) / exp(z + 1)",
    "exp(z) * (1 / exp(z).sum(1, keepdims=True)) + exp(z) * (1 + exp(z)) ** -1",
    "log(exp(z) @ np.float32([0.2, 0.3, 0.5])) + log(exp(z) @ exp(z[:, ::-1].T / 20))",
    "log(np.concatenate([exp(z), 2 * exp(-z)]).sum(0))",
    "log(np.where(z > 0, 1 / (1 + exp(-z)), exp(z) / (1 + exp(z))))",
    "np.sinh(z) / np.cosh(z) + log(np.sqrt(exp(z)))",
    "log(1 - np.tanh(z) ** 2)",
    "np.log2(2.0**z + np.exp2(-z))",
]
FAR = np.array([[-120, 0.5, 110], [-130, -125, -126.5]])


def formula(source, **functions):
    return eval(f"lambda z: {source}", {**globals(), "exp": np.exp, "log": np.log, **functions})


def exactly(source):
    """The formula and its gradient, in plain NumPy with the range of float64 and no cancelling in `1 - sigmoid`."""
    source = source.replace("1 - 1 / (1 + exp(-z))", "sigmoid(-z)").replace("1 - exp(z) / (1 + exp(z))", "sigmoid(-z)")
    source = source.replace("1 - sigmoid(z)", "sigmoid(-z)").replace("np.log1p(-sigmoid(z))", "log(sigmoid(-z))")
    source = source.replace("1 - np.tanh(z) ** 2", "np.cosh(z) ** -2")
    function = formula(
        source, sigmoid=lambda z: 1 / (1 + np.exp(-z)), softmax=lambda z: np.exp(z) / np.exp(z).sum(1, keepdims=True)
    )
    return function(FAR), finite_differences(lambda z: weighted(function(z)), FAR)[0]


def weighted(y):
    return np.sum(y * np.arange(1, y.size + 1, dtype=y.dtype).reshape(y.shape))


def assert_stable(transform, source):
    function = formula(source, sigmoid=nn.sigmoid, softmax=nn.softmax)
    found = transform(lambda z: (function(z), jg.grad(lambda z: weighted(function(z)))(z)))(np.float32(FAR))
    assert_same(found, tuple(map(np.float32, exactly(source))), 2e-4)


@pytest.mark.parametrize("source", FORMULAS)
def test_a_formula_that_overflows_in_float32_has_its_value_and_gradient(source):
    assert_stable(eagerly, source)
    assert_stable(lambda function: jg.jit(function, "numpy"), source)


@pytest.mark.parametrize("source", FORMULAS[1::5])
def test_a_rewritten_formula_runs_on_every_backend(backend, source):
    assert_stable(lambda function: jg.jit(function, backend), source)


@pytest.mark.parametrize("source", FORMULAS)
def test_a_rewritten_formula_has_right_second_derivatives(source):
    jg.check_grads(formula(source, sigmoid=nn.sigmoid, softmax=nn.softmax), (normal(2, 3),), order=2)


def test_a_softplus_keeps_its_digits_when_it_is_small(transform):
    found = transform(lambda x: np.log(1 + np.exp(x)))(np.float32(-40))
    np.testing.assert_allclose(np.asarray(found), np.exp(-40), rtol=1e-6)


def test_a_softmax_that_is_already_shifted_is_left_alone():
    def loss(z):
        e = np.exp(z - z.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    program = jg.jit(loss, backend="numpy").program(normal(2, 3))
    assert [step.op for x in program.instructions for step in x.steps].count("exp") == 1


def test_a_rewrite_does_not_hide_an_argument_from_its_gradient(transform):
    assert_same(transform(lambda z: jg.grad(np.log)(nn.sigmoid(z)))(0.0), 2.0)


def test_a_value_inside_a_rewritten_formula_can_be_a_source(transform):
    def function(z, wrap):
        e = np.exp(z)
        p = e / e.sum()
        return jg.gradients(wrap(np.log)(p)[0], [p, e, z])

    expected = [np.array([2.0, 0]), np.array([0.5, -0.5]), np.array([0.5, -0.5])]
    assert_same(transform(lambda z: function(z, lambda f: f))(np.zeros(2)), expected)
    with raises_here(jg.TraceError, "stable rewrite"):
        transform(lambda z: function(z, jg.checkpoint))(np.zeros(2))


def test_attention_gives_zeros_and_finite_gradients_for_a_row_that_is_all_masked(transform):
    mask = np.array([[True, False], [False, False]])

    def function(*qkv):
        return nn.attention(*qkv, mask), jg.grad(lambda qkv: nn.attention(*qkv, mask).sum())(qkv)

    y, gradients = fetched(transform(function)(*[normal(1, 1, 2, 3, seed=i) for i in range(3)]))
    assert not y[0, 0, 1].any()
    assert np.isfinite(gradients).all()


def test_max_pooling_gives_a_tie_to_the_first(transform):
    found = transform(jg.grad(lambda x: nn.max_pool2d(x, 2).sum()))(np.ones((1, 1, 2, 2)))
    assert_same(found, np.array([[[[1.0, 0], [0, 0]]]]))


def unwatched(x):
    with jg.GradientTape() as tape:
        y = (tape.watch(x + 1) * 2).sum()
    return tape.gradient(y, {"w": np.ones(2)})


@pytest.mark.parametrize(
    ("function", "x", "kind", "message"),
    [
        (unwatched, np.ones(2), ValueError, r"never watched source\['w'\]"),
        (jg.grad(lambda x: x.sum() * 1.0), np.arange(2), TypeError, "argument 0 has dtype int64"),
        (jg.grad(lambda x: x * 2), np.ones(2), TypeError, r"scalar, not float64\[2\]"),
    ],
)
def test_what_has_no_gradient_is_an_error_that_names_it(transform, function, x, kind, message):
    with raises_here(kind, message):
        transform(function)(x)
