import collections

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad.graph.primitive import PRIMITIVES

Pair = collections.namedtuple("Pair", "weight bias")


def test_argnums_selects_arguments_and_keywords_pass_through(transform):
    def loss(a, b, c, *, scale=1):
        return a * b * c * scale

    def gradients(*args):
        return jg.grad(loss)(*args), jg.grad(loss, -1)(*args, scale=2), jg.value_and_grad(loss, (2, 1))(*args)

    assert_same(transform(gradients)(2.0, 3.0, 5.0), (15.0, 12.0, (30.0, (6.0, 10.0))))


def test_aux_comes_back_beside_the_gradient(transform):
    def loss(x):
        return x * x, {"double": 2 * x}

    found = transform(lambda x: (jg.grad(loss, has_aux=True)(x), jg.value_and_grad(loss, has_aux=True)(x)))(3.0)
    assert_same(found, ((6.0, {"double": 6.0}), ((9.0, {"double": 6.0}), 6.0)))


def test_a_gradient_has_its_arguments_structure(transform):
    x = normal(3)
    nest = {"layers": [Pair(x, x)], "unused": np.ones(2, np.float32), "absent": None}
    found = transform(jg.grad(lambda p: (p["layers"][0].weight * 2 + p["layers"][0].bias).sum()))(nest)
    expected = {"layers": [Pair(np.full(3, 2.0), np.ones(3))], "unused": np.zeros(2, np.float32), "absent": None}
    assert_same(found, expected)


def test_gradients_nest_to_any_order(transform):
    assert_same(transform(jg.grad(jg.grad(jg.grad(jg.grad(lambda x: x**5)))))(2.0), 240.0)


def test_nested_gradients_do_not_confuse_their_sources(transform):
    assert_same(transform(jg.grad(lambda x: x * jg.grad(lambda y: x + y)(x)))(3.0), 1.0)
    assert_same(transform(jg.grad(lambda x: x * jg.grad(lambda y: x * y)(x)))(3.0), 6.0)


def test_a_variable_as_an_argument_counts_every_use(transform):
    v, other = jg.Variable(3.0), jg.Variable(5.0)
    gradient = jg.grad(lambda p: p["v"] ** 2 * v * other)
    assert_same(transform(gradient)({"v": v}), {"v": 135.0})
    assert_same(transform(jg.grad(lambda v: gradient({"v": v})["v"]))(v), 90.0)


def test_a_variable_that_changes_is_differentiated_where_it_was_read(transform):
    def loss(v):
        before = v * v
        v.assign(10.0)
        return before + v * v

    assert_same(transform(jg.grad(loss))(jg.Variable(3.0)), 26.0)


def test_stop_gradient_keeps_values_and_cuts_paths(transform):
    def loss(x):
        held, count, scale = jg.stop_gradient((x, 2, 0.5))
        return x * held * scale, count * np.int8(1)

    assert_same(
        transform(jg.value_and_grad(loss, has_aux=True))(np.float32(3)), ((np.float32(4.5), 2), np.float32(1.5))
    )


def test_a_compiled_function_is_differentiated_through(transform, backend):
    assert_same(transform(jg.grad(jg.jit(np.sin, backend)))(0.0), 1.0)


def test_eager_gradients_follow_python_control_flow():
    def halved(x):
        while x > 1:
            x = x / 2
        return x if x > 0 else -x

    assert [jg.grad(halved)(x) for x in (5.0, -2.0)] == [0.125, -1]


def test_an_array_overwritten_after_its_use_keeps_its_gradient(transform):
    def loss(x):
        data = np.array([3.0])
        result = (x * data).sum()
        data[0] = 5
        return result

    assert_same(transform(jg.grad(loss))(1.0), 3.0)


def test_eager_gradients_are_fresh_arrays():
    first, second = jg.grad(lambda a, b: (a + b).sum(), (0, 1))(np.ones(2), np.ones(2))
    first += 1
    assert_same((first, second), (np.full(2, 2.0), np.ones(2)))


def test_only_needed_paths_are_computed(monkeypatch):
    def loss(w, x):
        return (np.sin(x) @ w).sum()

    args = normal(3, 4), normal(5, 3)
    program = jg.jit(jg.grad(loss), "numpy").program(*args).details()
    assert "sin" in program
    assert "cos" not in program
    products = []
    monkeypatch.setattr(PRIMITIVES["matmul"], "evaluate", lambda a, b: products.append(a.shape) or a @ b)
    jg.grad(loss)(*args)
    assert products == [(3, 5)]


@pytest.mark.parametrize(
    ("gradient", "x", "message"),
    [
        (jg.grad(np.sin), np.ones(2), r"scalar, not float64\[2\]"),
        (jg.grad(np.argmax), np.ones(2), "scalar, not int64"),
        (jg.grad(np.sum), np.arange(2), "argument 0 has dtype int64"),
        (jg.grad(np.sin), 1, "argument 0 has dtype int64"),
        (jg.grad(np.sin), object(), "not object"),
        (jg.grad(lambda x: None), 1.0, "not NoneType"),
        (jg.grad(lambda x: (x, x)), 1.0, "has_aux=True"),
        (jg.grad(np.sin, has_aux=True), 1.0, "pair"),
        (jg.grad(np.sin, 1), 1.0, "argnums"),
    ],
)
def test_what_has_no_gradient_is_an_error(transform, gradient, x, message):
    with raises_here(TypeError, message):
        transform(gradient)(x)


def test_a_loss_may_be_an_array_of_one_element(transform):
    def by_tape(r):
        with jg.GradientTape() as tape:
            loss = (r := tape.watch(r)).T @ r
        return tape.gradient(loss, r)

    r = np.array([[1.0], [2.0]])
    assert_same(transform(jg.value_and_grad(lambda r: r.T @ r))(r), (5.0, 2 * r))
    assert_same(transform(by_tape)(r), 2 * r)
