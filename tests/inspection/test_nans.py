import threading

import numpy as np
import pytest
from oracles import normal, traces_of

import jitgrad as jg
from jitgrad import nn, optim

X = np.array([4.0, 0.0, -1.0])
INF = np.inf


def report(function, *args):
    with jg.debug_nans(), pytest.raises(FloatingPointError) as caught:
        function(*args)
    return str(caught.value)


def two_faults(x):
    first = np.sqrt(x)
    second = np.log(x - 9)
    return second.sum(), first * 2


def one_discarded(x):
    hidden = np.where(x > 0, np.log(x), 0)
    return hidden + 1 / x


def overflow_then_nan(x):
    large = np.exp(x * 1000)
    return large - large


def swallowed(x):
    squares = (x * 1e200) * (x * 1e200)
    return x / np.sqrt(squares.sum())


def steep(x):
    root = np.sqrt(abs(x) + x)
    return root.sum() * 2


def scanned(x):
    def step(total, value):
        total = total + 1 / value
        return total, total

    return jg.scan(step, 0.0, x)[1]


def steep_scan(x):
    def step(total, value):
        return total + np.sqrt(value + 1), None

    return jg.scan(step, 0.0, x)[0]


def squaring(x):
    return jg.while_loop(lambda c: c[0] < 20, lambda c: (c[0] + 1, c[1] * c[1]), (0, x[0]))[1]


@jg.custom_gradient
def clumsy(x):
    return x * 2, lambda dy: dy / x


def moved(x):
    y = np.zeros((2, 3), like=x)
    y[0], y[1] = np.log(x), np.arccosh(x + 1)
    return np.cumsum(np.concatenate([y[0, :1], y.T[np.array([2, 0]), 1]]) @ np.ones((3, 2)))


def fully_masked(x):
    return nn.softmax(np.where(x > 9, x, -INF))


FAULTS = {
    "the earlier of two": (two_faults, "sqrt made NaN in the forward pass: sqrt(-1.0) = nan at [2]", "first = np.sqrt"),
    "after a harmless one": (one_discarded, "divide made an infinity in the forward pass", "return hidden + 1 / x"),
    "the overflow before a NaN": (overflow_then_nan, "exp made an infinity in the forward", "large = np.exp"),
    "an overflow that a division hides": (swallowed, "multiply made an infinity", "squares = "),
    "only the element that matters": (lambda x: np.log(x)[2], "log(-1.0) = nan at [2]", "np.log(x)[2]"),
    "through copies and products": (moved, "arccosh made NaN", "y[0], y[1] ="),
    "through a sort": (lambda x: np.median(np.sqrt(x)), "sqrt made NaN", "np.median"),
    "a gradient": (jg.grad(steep), "the gradient of sqrt made an infinity in the backward pass", "root = np.sqrt"),
    "a loss with a finite gradient": (jg.grad(lambda x: np.log(x - 5).sum()), "log made NaN in the forward", "x - 5"),
    "a checkpoint": (jg.grad(jg.checkpoint(steep)), "gradient of sqrt", "root = np.sqrt"),
    "a custom gradient": (jg.grad(lambda x: clumsy(x).sum()), "in the backward pass: divide(1.0, 0.0)", "test_nans"),
    "a scan": (scanned, "in step 1 of the scan", "total = total + 1 / value"),
    "a scan's gradient": (jg.grad(steep_scan), "gradient of sqrt made an infinity in the backward", "value + 1"),
    "a while_loop": (squaring, "in step 8 of the while_loop", "c[1] * c[1]"),
    "a cond": (lambda x: jg.cond(x[0] > 0, np.log, np.sqrt, x), "log made an infinity", "jg.cond"),
    "vmap": (lambda x: jg.vmap(lambda y: np.arcsin(y))(x), "arcsin(4.0) = nan", "np.arcsin(y)"),
    "a cast": (lambda x: (x * 1e100).astype(np.float32), "astype made an infinity", "astype"),
    "a row that is all masked": (fully_masked, "softmax made NaN", "nn.softmax"),
    "a masked label": (
        lambda x: nn.cross_entropy(np.where(x > 0, x, -INF)[None], np.array([1])),
        "cross_entropy made an infinity",
        "nn.cross_entropy",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_op_is_named_with_its_pass_and_line(transform, name):
    function, claim, line = FAULTS[name]
    message = report(transform(function), X)
    assert claim in message
    assert line in message.splitlines()[1]


MASK = np.array([0, -INF, 0])


def attended(x):
    q = np.stack([x, x + 1, x * x])[None, None]
    hidden = np.array([[0, -INF, 0], [-INF, -INF, -INF], [0, 0, 0]])
    return nn.attention(q, q, q, hidden).sum() + nn.attention(q, q, q, causal=True).sum()


HARMLESS = [
    lambda x: np.where(x > 0, np.sqrt(x) + np.log(x), 1).sum(),
    lambda x: nn.softmax(x + MASK)[0] + nn.log_softmax(np.where(x >= 0, x, -INF))[1],
    lambda x: nn.softmax(x + np.log(jg.stop_gradient(abs(x))))[0],
    lambda x: nn.logsumexp(nn.logsumexp(np.stack([x + MASK, x + MASK]), axis=0)) + nn.logsumexp(x * 1000),
    lambda x: nn.max_pool2d(x.reshape(1, 1, 1, 3), 3, padding=1).sum(),
    lambda x: (nn.sigmoid(x * 1000) + nn.softplus(x * 1000) + 1 / (1 + np.exp(-1000 * x))).sum(),
    lambda x: np.linalg.norm(x * 0) + np.std(x * 0) + np.logaddexp(x, MASK).sum(),
    lambda x: np.nansum(x + np.array([0, np.nan, 0])),
    lambda x: jg.cond(x[0] > 0, lambda: x.sum(), lambda: np.log(x).sum() + jg.grad(lambda y: np.log(y).sum())(x)[0]),
    lambda x: jg.scan(lambda top, y: (np.maximum(top, y), None), -INF, x)[0],
    attended,
]


def test_what_is_harmless_by_design_passes_with_unchanged_results(transform):
    def everything(x):
        masks = x + MASK, np.where(x > 0, x, INF), nn.log_softmax(x + MASK), nn.logsumexp((x + MASK)[None], axis=0)
        clamped = np.maximum(np.log(abs(x)), -100), np.nan_to_num(x / x), np.isnan(x / x)
        return *(y for f in HARMLESS for y in jg.value_and_grad(f)(x)), *masks, *clamped

    function = transform(everything)
    with jg.debug_nans():
        found = function(X)
    for a, b in zip(found, function(X), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-12)


def test_a_nan_that_came_in_is_not_blamed_on_an_op(transform, request):
    eager = request.node.callspec.params["transform"] == "eager"
    model, scale = nn.Sequential(nn.Linear(3, 2)), jg.Variable(np.ones(2))
    function = transform(lambda batch: model(batch["x"]) * scale)
    message = report(function, {"x": np.array([1, np.nan, 2])})
    assert f"NaN was already in {'an argument' if eager else 'the argument `batch[' + repr('x') + ']`'}" in message
    scale.assign([1, INF])
    assert "an infinity was already in " + ("a Variable" if eager else "the Variable `scale`") in report(
        function, {"x": X}
    )
    model[0].bias.assign(np.nan)
    scale.assign(1)
    assert ("a Variable" if eager else "the Variable `0.bias`") in report(function, {"x": X})


def test_eager_code_names_a_variable_by_the_model_in_sight():
    model = nn.Sequential(nn.Linear(3, 2))
    model[0].bias.assign(np.nan)
    with jg.debug_nans(), pytest.raises(FloatingPointError, match=r"already in the Variable `0\.bias`"):
        model(X)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 1.0}])
def test_a_step_compiled_earlier_is_searched_without_a_new_trace_and_changes_nothing(backend, options):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))
    optimizer, x = optim.Adam(model, **options), normal(4, 3, dtype=np.float32)

    def loss(x, scale):
        return np.sqrt((model(x) * scale) ** 2 + scale).sum()

    def state():
        return {**model.state_dict(), **optimizer.state_dict(), **jg.random.state_dict()}

    traces = traces_of(step := optimizer.minimize(loss, backend=backend))
    step(x, 1.0), step(x, 1.0)
    count, start = len(traces), state()
    with jg.debug_nans():
        step(x, 1.0), step(x, 1.0)
    before = state()
    assert not np.array_equal(before["0.weight"], start["0.weight"])
    assert "the gradient of sqrt made an infinity in the backward pass" in report(step, x, 0.0)
    np.testing.assert_equal(state(), before)
    assert len(traces) == count
    assert np.asarray(step(x, 0.0)) == 0  # outside the block it goes unnoticed


def test_an_update_that_overflows_is_undone_in_every_variable(transform):
    first, second = jg.Variable(np.ones(2, np.float32)), jg.Variable(np.ones(2, np.float32))
    optimizer = optim.Adam([first, second])

    def step(scale):
        optimizer.apply_gradients(optimizer.compute_gradients(lambda: (first + scale * second).sum()))

    message = report(transform(step), np.float32(1e30))
    assert "in Adam made an infinity in the update" in message
    assert first.numpy().tolist() == second.numpy().tolist() == [1, 1]


def test_a_tape_reports_at_the_end_of_its_block_or_in_its_gradient():
    calls = jg.Variable(0)

    def record(x):
        with jg.GradientTape() as tape:
            calls.assign(calls + 1)
            x = tape.watch(x)
            discarded = np.log(x)
            y = np.sqrt(x).sum() + np.where(x > 0, discarded, 0).sum()
        return tape, y, x

    assert "sqrt made NaN in the forward pass" in report(record, X)
    assert calls.numpy() == 0
    with jg.debug_nans():
        record(abs(X))
    tape, y, x = record(abs(X))
    assert "the gradient of sqrt made an infinity in the backward pass" in report(tape.gradient, y, x)


def test_the_block_may_lie_inside_a_tape_but_not_inside_a_traced_function(transform):
    with pytest.raises(FloatingPointError, match="sqrt made NaN"), jg.GradientTape() as tape, jg.debug_nans():
        _ = np.sqrt(tape.watch(X))

    def careful(x):
        with jg.debug_nans():
            return np.log(x)

    with pytest.raises(jg.TraceError, match="around the call"):
        transform(careful)(X)


def test_the_block_nests_and_covers_only_its_own_thread(backend):
    logarithm, results = jg.jit(lambda x: np.log(x), backend=backend), []
    logarithm(X)
    with jg.debug_nans():
        other = threading.Thread(target=lambda: results.extend(logarithm(X) for _ in range(2)))
        other.start(), other.join()
        with jg.debug_nans(False):
            logarithm(X)
        with pytest.raises(FloatingPointError):
            logarithm(X)
    assert len(results) == 2
    logarithm(X)
    assert logarithm._enter is not jg.backends.interface.decline or backend == "numpy"


def test_a_nan_from_the_backend_alone_is_reported_and_undone():
    state = jg.Variable(np.ones(3))
    step = jg.jit(lambda: state.assign(state * 2), backend="numpy")
    step.compile()
    trace = next(iter(step._traces.values()))[0]
    trace.bindings[0].run = lambda: state._storage.write(np.nan) or [X]
    assert "other rounding" in report(step)
    assert state.numpy().tolist() == [1, 1, 1]
