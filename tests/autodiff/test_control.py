import numpy as np
import pytest
from oracles import assert_same, eagerly, fetched, normal, raises_here

import jitgrad as jg


def looped(function, carry, xs, reverse=False):
    """What `scan` means, in Python."""
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = function(carry, xs[i])
    return carry, np.stack(ys)


def recurrent(scan, w, h, xs, reverse=False):
    def step(carry, x):
        h = np.tanh(carry["h"] @ (w * 0.5).T + x)
        return {"h": h, "total": carry["total"] + h.sum(), "count": carry["count"] + 1}, h * carry["total"]

    carry, ys = scan(step, {"h": h, "total": 0.0, "count": 0}, xs, reverse=reverse)
    return carry["total"] * carry["count"] + (ys**2).sum()


def nested(scan, w, h, xs):
    def outer(h, x):
        h, ys = scan(lambda c, row: (np.sin(c * row + x), c @ h), h, w)
        return h, ys.sum()

    return np.prod(scan(outer, h, xs)[1])


def root(a, max_steps=None):
    return jg.while_loop(lambda x: abs(x * x - a) > 1e-14 * a, lambda x: (x + a / x) / 2, 1.0, max_steps)


ARGUMENTS = normal(3, 3), normal(3), normal(4, 3)


@pytest.mark.parametrize("model", [recurrent, lambda *args: recurrent(*args, reverse=True), nested])
def test_scan_has_the_value_and_gradient_of_a_python_loop(transform, model):
    def both(scan):
        return jg.value_and_grad(lambda *args: model(scan, *args), (0, 1, 2))

    assert_same(transform(both(jg.scan))(*ARGUMENTS), both(looped)(*ARGUMENTS), 1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, h, xs: recurrent(jg.scan, w, h, xs),
        lambda w, h, xs: nested(jg.scan, w, h, xs[:2]),
        lambda w, h, xs: jg.scan(lambda c, x: ((c[1], c[0] * x, c[2]), c[2] * c[0]), (h, xs[0], w[0]), xs),
        lambda w, h, xs: jg.scan(lambda c, x: (jg.cond(x[0] > 0, lambda: np.sin(w @ c), lambda: c * x), None), h, xs),
        lambda w, h, xs: root((h * h).sum(), max_steps=9) * w,
    ],
)
def test_derivatives_match_finite_differences_to_second_order(function):
    jg.check_grads(function, ARGUMENTS)


def test_scan_takes_a_length_and_no_steps(transform):
    def run(x, none):
        return jg.scan(lambda c, _: (c * 2, c), x, length=3), jg.scan(lambda c, y: (c + y, c), x, none)

    x = np.float64(1.5)
    assert_same(transform(run)(x, np.zeros(0)), ((x * 8, x * np.array([1, 2, 4])), (x, np.zeros(0))))


def test_a_python_number_as_a_carry_takes_the_dtype_of_the_body(transform):
    def run(xs):
        return [jg.scan(lambda c, x: (c + x, None), first, xs)[0] for first in (0, 0.0)]

    assert_same(transform(run)(np.ones(3, np.float32)), [np.float32(3)] * 2)


def test_the_program_does_not_grow_with_the_steps():
    def size(steps):
        gradient = jg.grad(lambda a: jg.scan(lambda c, _: (np.sin(c * a), None), a, length=steps)[0])
        return str(jg.jit(gradient, backend="numpy").program(1.0)).count("\n")

    assert size(10) == size(100_000)


def test_cond_runs_and_differentiates_only_the_chosen_branch(transform):
    def choose(x, table, i):
        outside = np.sqrt(x)
        return jg.cond(i < 3, lambda y: table[i] * outside + np.log(y), lambda y: 7, x)

    run = transform(jg.value_and_grad(choose))
    table = np.arange(3.0)
    assert_same(run(np.float64(4), table, np.int64(2)), (4 + np.log(4), 0.75))
    assert_same(run(np.float64(0), table, np.int64(9)), (7.0, 0.0))
    with pytest.raises(IndexError, match="index -9"):
        fetched(run(np.float64(4), table, np.int64(-9)))


def test_a_where_in_a_loop_masks_work_that_does_not_change(transform):
    def total(w, xs):
        return jg.scan(lambda c, x: (c + np.where(x > 0, x * np.sqrt(w), 0), None), 0.0, xs)[0]

    assert_same(transform(jg.grad(total))(np.float64(0), -np.ones(3)), 0.0)


def test_a_check_in_a_loop_runs_only_if_a_step_does(transform):
    @transform
    def run(table, i, steps):
        jg.while_loop(lambda n: n < steps, lambda n: n + 1 + 0 * table[i], 0.0)
        return steps

    fetched(run(np.ones(3), np.int64(5), np.int64(0)))
    with pytest.raises(IndexError, match="index 5"):
        fetched(run(np.ones(3), np.int64(5), np.int64(1)))


def test_while_loop_runs_until_its_test_fails_and_has_derivatives(transform):
    def run(a):
        return jg.jvp(root, (a,), (1.0,)), jg.value_and_grad(lambda a: root(a, 20))(a), jg.hessian(root)(a)

    assert_same(transform(run)(np.float64(4)), ((2.0, 0.25), (2.0, 0.25), -1 / 32), 1e-12)


def test_forward_mode_passes_a_while_loop_inside_a_scan():
    def function(xs):
        return jg.scan(lambda c, x: (root(c + x * x), c), 1.0, xs)

    jg.check_grads(function, (normal(3),), modes=["forward"])


def test_running_out_of_steps_is_an_error(transform):
    with pytest.raises(RuntimeError, match="max_steps=2 "):
        fetched(transform(lambda a: root(a, 2))(np.float64(4)))


def test_variables_assigned_in_bodies_change_as_in_python(transform):
    def program(scan, cond, wrap):
        v, count = jg.Variable(np.array([1.0, 2.0])), jg.Variable(0)

        def loss(v, xs):
            before = v * 1

            def step(c, x):
                c = c + (v * before).sum() * x
                v.assign(v * 2 + x)
                cond(x > 0, lambda: count.assign(count + 1) + 0, lambda: count + 0)
                return c, (v**2).sum()

            c, ys = scan(step, 0.0, xs)
            return c + ys.sum() + v.sum()

        return (
            fetched(wrap(lambda xs: jg.value_and_grad(loss)(v, xs))(np.array([1.0, -1, 3]))),
            v.numpy(),
            count.numpy(),
        )

    assert_same(program(jg.scan, jg.cond, transform), program(looped, lambda p, f, g: f() if p else g(), eagerly))


def test_a_while_loop_sees_the_variables_that_it_assigns(transform):
    v = jg.Variable(1.0)
    steps = transform(lambda top: jg.while_loop(lambda n: v < top, lambda n: (v.assign(v * 2), n + 1)[1], 0))(
        np.float64(9)
    )
    assert_same((steps, v.numpy()), (4, 16.0))


def test_a_body_may_change_its_carry_in_place(transform):
    def step(carry, i):
        carry[i] += i
        return carry, None

    def run(x, places):
        return jg.scan(step, x, places)[0], x

    assert_same(transform(run)(np.zeros(3), np.array([1, 2, 2])), (np.array([0.0, 1, 4]), np.zeros(3)))


def test_a_carry_may_be_a_list_of_numbers():
    assert_same(jg.while_loop(lambda c: c[0] < 3, lambda c: [c[0] + 1, c[1] * 2], [0, 1.0]), np.array([3.0, 8.0]))


def test_an_array_cannot_leave_a_body_by_a_side_door(transform):
    def leak(xs):
        kept = []
        jg.scan(lambda c, x: (c, kept.append(c * x)), 1.0, xs)
        return kept[-1]

    with pytest.raises(jg.TraceError, match="kept after"):
        transform(jg.grad(leak))(np.ones(3))


@pytest.mark.parametrize("wrap", [lambda step: step, jg.checkpoint])
def test_custom_gradients_and_inner_gradients_work_in_a_body(wrap):
    square = jg.custom_gradient(lambda x: (x * x, lambda dy: 2 * x * dy))

    def descend(w, h, xs):
        gradient = jg.grad(lambda c, x: np.sin(square(w @ c) + x).sum())
        return jg.scan(wrap(lambda c, x: (c - 0.01 * gradient(c, x), None)), h, xs[:2])

    jg.check_grads(descend, ARGUMENTS)


def test_a_scan_of_no_steps_adds_nothing_to_a_gradient(transform):
    gradient = jg.grad(lambda a: jg.scan(lambda c, _: (c + np.sqrt(a), None), a, length=0)[0])
    assert fetched(transform(gradient)(0.0)) == 1


def test_a_bounded_loop_does_not_store_a_carry_that_never_changes():
    def loss(a, w):
        _, x, _ = jg.while_loop(
            lambda c: c[0] < 90, lambda c: (c[0] + 1, np.sin(c[1] * c[2]).sum(), c[2]), (0, a, w), 99
        )
        return x

    w = np.ones(1000)
    assert jg.jit(jg.grad(loss), backend="numpy").program(1.0, w).arena_bytes < 10 * w.nbytes


V = jg.Variable(0.0)


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (ValueError, "one number of steps", lambda: jg.scan(lambda c, x: (c, x), 0.0)),
        (ValueError, r"\(2,\), \(3,\)", lambda: jg.scan(lambda c, x: (c, x), 0.0, (np.ones(2), np.ones(3)))),
        (ValueError, "length must be", lambda: jg.scan(lambda c, x: (c, x), 0.0, length=-1)),
        (TypeError, "a pair", lambda: jg.scan(lambda c, x: c, 0.0, length=2)),
        (TypeError, "takes the carry", lambda: jg.scan(lambda c, x: ((c, c), x), 0.0, length=2)),
        (TypeError, r"float64\[\] to float64\[2\]", lambda: jg.scan(lambda c, x: (c + x, x), 0.0, np.ones((3, 2)))),
        (TypeError, "must be a scalar", lambda: jg.cond(np.ones(2) > 0, lambda: 1, lambda: 2)),
        (TypeError, "different structures", lambda: jg.cond(True, lambda: 1, lambda: (1, 2))),
        (TypeError, r"\[2\] and float64\[3\]", lambda: jg.cond(True, lambda: np.ones(2), lambda: np.ones(3))),
        (jg.TraceError, "needs a value", lambda: jg.scan(lambda c, x: (c * len(range(int(c))), x), 1.0, length=2)),
        (jg.TraceError, "cannot assign", lambda: jg.while_loop(lambda c: V.assign(c) < 1, lambda c: c + 1, 0.0)),
    ],
)
def test_misuse_is_an_error_that_names_the_line(kind, message, call):
    with raises_here(kind, message):
        call()


def test_forward_mode_passes_a_scan_whose_gradient_returns_a_mask(transform):
    def function(x, k):
        def step(carry, row):
            changed = carry.copy()
            changed[:, k] = row
            return changed, carry

        return jg.scan(step, np.exp(x), np.exp(x))[1]

    x, k = np.arange(4.0).reshape(2, 2) / 3, np.int64(1)
    found = transform(lambda x, k: jg.jvp(lambda x: function(x, k), (x,), (x,))[1])(x, k)
    expected = (function(x * (1 + 1e-6), k) - function(x * (1 - 1e-6), k)) / 2e-6
    np.testing.assert_allclose(np.asarray(found), expected, atol=1e-8)
