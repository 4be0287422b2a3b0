import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, traces_of

import jitgrad as jg
from jitgrad import nn, optim

X, W = normal(2, 3), normal(3, 3)


@jg.register_gradient("sevens")
def sevens(dy, y, x, *others):
    return np.full_like(x, 7), *[None] * len(others)


OPS = [
    ("relu", nn.relu),
    ("softmax", lambda x: np.log(nn.softmax(x))),
    ("cross_entropy", lambda x: nn.cross_entropy(x, np.arange(2))),
    ("matmul", lambda x: x @ W),
    ("matmul", lambda x: x.dot(W)),
    ("sign", np.sign),
    ("round", lambda x: x.round()),
    ("floor", np.floor),
    ("abs", abs),
    ("multiply", lambda x: x * 2),
    ("power", lambda x: x**2),
    ("clip", lambda x: np.clip(x, -1, 1)),
    ("max", lambda x: np.amax(x, 0)),
    ("norm", np.linalg.norm),
    ("split", lambda x: np.split(x, 2)[0]),
]


def test_any_named_op_takes_the_rule_and_keeps_its_value(transform):
    def run(x):
        found = []
        for name, op in OPS:
            with jg.gradient_override_map({name: "sevens"}):
                found.append(jg.value_and_grad(lambda x, op=op: op(x).sum())(x))
        return found

    assert_same(transform(run)(X), [(op(X).sum(), np.full_like(X, 7)) for _, op in OPS])


def test_only_ops_that_run_in_the_block_change_and_the_inner_block_wins(transform):
    def loss(x):
        before = np.sin(x)
        with jg.gradient_override_map({"sin": lambda dy, y, x: (10 * dy,), "cos": lambda dy, y, x: (100 * dy,)}):
            outer = np.sin(x)
            with jg.gradient_override_map({"sin": lambda dy, y, x: (1000 * dy,)}):
                inner = np.sin(x) + np.cos(x)
        return before + outer + inner + np.sin(x)

    assert_same(transform(jg.grad(loss))(0.0), 1112.0)


def test_an_override_reaches_neither_the_insides_of_other_ops_nor_their_rules(transform):
    second = jg.grad(lambda x: jg.grad(lambda x: np.var(np.tanh(x)))(x).sum())
    expected = second(X)
    with jg.gradient_override_map({"multiply": "sevens"}):
        assert_same(transform(second)(X), expected)


def test_a_rule_may_leave_broadcasting_alone_and_is_itself_differentiable(transform):
    with jg.gradient_override_map({"multiply": lambda dy, y, a, b: (dy * y, dy * a)}):
        first = transform(jg.grad(lambda a, b: (a * b).sum(), (0, 1)))(X[0], X)
        second = transform(jg.grad(jg.grad(lambda a: a * 3)))(2.0)
    assert_same((first, second), (((X[0] * X).sum(0), np.stack([X[0]] * 2)), 6.0))


def test_the_rule_travels_with_loops_batches_and_checkpoints(transform):
    def loss(xs):
        with jg.gradient_override_map({"sign": lambda dy, y, x: (dy * x,)}):
            looped = jg.scan(lambda total, x: (total + np.sign(x), None), 0.0, xs)[0]
            return looped + (jg.vmap(np.sign)(xs) + jg.checkpoint(np.sign)(xs)).sum()

    assert_same(transform(jg.grad(loss))(X[0]), 3 * X[0])


def test_a_function_compiled_earlier_follows_the_block_and_traces_once_for_it(backend):
    model = jg.jit(lambda x: nn.relu(x), backend)
    traces = traces_of(gradient := jg.jit(jg.grad(model), backend))
    for _ in range(2):
        assert [float(gradient(2.0)) for _ in range(2)] == [1, 1]
        with jg.gradient_override_map({"relu": "sevens"}):
            assert [float(gradient(2.0)) for _ in range(2)] == [7, 7]
    assert len(traces) == 2


def test_a_compiled_step_sees_the_block_and_what_its_rule_reads(backend):
    v, scale = jg.Variable(1.0), [1.0]
    step = optim.SGD([v], lr=1.0).minimize(lambda: np.sign(v) + 0 * v, backend=backend)
    step()
    with jg.gradient_override_map({"sign": lambda dy, y, x: (dy * scale[0],)}):
        step()
        scale[0] = 10.0
        step()
    step()
    assert v.numpy() == -10


def test_registering_a_name_again_reaches_compiled_code():
    @jg.jit(backend="numpy")
    def slope(x):
        with jg.gradient_override_map({"sign": "changing"}):
            return jg.grad(np.sign)(x)

    for value in (1.0, 2.0):
        jg.register_gradient("changing")(lambda dy, y, x, value=value: (dy * value,))
        assert slope(3.0) == value


@pytest.mark.parametrize(
    ("rules", "kind", "message"),
    [
        ({"Relu": sevens}, ValueError, "no op named 'Relu'.*'relu'"),
        ({"relu": "seven"}, ValueError, "no registered gradient named 'seven'.*'sevens'"),
        ({"relu": 3}, TypeError, "function or a name"),
        ({"relu": lambda dy, y, x: (dy, dy)}, TypeError, "each of 1 inputs"),
        ({"relu": lambda dy, y, x: (dy.T,)}, ValueError, r"shape \(3, 2\) for an input of \(2, 3\)"),
    ],
)
def test_a_bad_name_or_rule_is_an_error(rules, kind, message):
    with raises_here(kind, message), jg.gradient_override_map(rules):
        jg.grad(lambda x: nn.relu(x).sum())(X)
    assert jg.grad(nn.relu)(1.0) == 1
