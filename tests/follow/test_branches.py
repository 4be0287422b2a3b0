"""Python's branches on traced values."""

import bisect
import collections
import contextlib
import operator
import threading
import types

import numpy as np
import pytest
from follow import raising
from follow.checks import POINTS, assert_as_in_python, collector, name_of
from isolation import simulated
from scipy import integrate, ndimage, sparse
from scipy.linalg import blas

import jitgrad as jg

MERGED, merged = collector()
SPECIALISED, specialised = collector()


@merged
def if_elif_else(x):
    if x[0] > 0:
        y = x * 2
    elif x[1] > 0:
        y = np.sin(x)
    else:
        y = np.ones(3)
    return y @ x


@merged
def and_or_not(x):
    y = x[0] > 0 and x[1] > 0
    if y or not (x[2] < 1 or x[1] < 0):
        return x[0] ** 2
    return (np.floor(x[0] + 1.05) and x[1]) or x[2]


@merged
def chained_comparisons(x):
    return x[0] * (-1 < x[0] < x[1] <= 0.75) + (x[1] if 0 < x[2] < 1 else x[2] ** 2)


@merged
def conditional_expressions(x):
    return (0 if x[0] > 0 else x[1]) + sum(y if y > 0 else 0.1 * y for y in x)


@merged
def early_returns(x):
    if x[0] > 0:
        if x[1] > 0:
            return 1.0
        y = x[1] ** 2
    else:
        y = x[0]
    if x[2] > 1:
        return y * x[2]
    return y


@merged
def untaken_sides_that_would_be_nan_or_raise(x):
    n = 1 if x[1] > 0 else 0
    y = np.sqrt(x[0]) if x[0] > 0 else np.log(-x[0])
    return y + (6 // n if n else 0) + (x[7 - 6 * n] if n else 0.0)


@merged
def writes_to_arrays_and_objects(x):
    y, table, items, state = np.zeros(3), {"k": 1.0}, [0.0, x[0]], types.SimpleNamespace(z=x * 1)
    tail = y[1:]
    if x[0] > 0:
        y[1], table["k"] = x[1], x[2]
        state.z[0] = 3.0
    else:
        items[0] = x[1] ** 2
        state.z *= x
    return tail.sum() * table["k"] + items[0] * items[1] + state.z.sum()


@merged
def a_closure_that_assigns(x):
    total = 0.0

    def add(y):
        nonlocal total
        if y < 0:
            return
        total += y**2

    for y in x:
        add(y)
    return total


@merged
def a_global_that_is_set_in_an_expression(x):
    global SCALE
    SCALE = 1.0
    if x[0] > 0:
        x = x + (SCALE := 2.0)
    y, SCALE = SCALE * x[0], 1.0
    return y


@merged
def a_variable_of_one_side(x):
    y = x[0]
    if y > 0:
        scratch = np.outer(x, x)
        y = scratch.sum()
    return y


@merged
def a_write_to_what_a_branch_has_chosen(x):
    y = x * 2
    if x[0] > 0:
        y = np.sin(x)
    y[0] = 0
    return y @ x


@merged
def writes_to_it_on_both_sides(x):
    y = x * 2
    if x[0] > 0:
        if x[1] > 0:
            y = np.sin(x)
        y[0] = 0
    else:
        y[1] = 0
    return y @ x


@merged
def a_write_to_it_on_the_second_side_only(x):
    y = x * 2
    if x[0] > 0:
        x = x + 1
    else:
        if x[1] > 0:
            y = np.sin(x)
        y[0] = 0
    return y @ x


@specialised
def sides_of_different_shapes(x):
    y = x[:2] if x[0] > 0 else x
    return (y**2).sum()


@specialised
def sides_of_different_types(x):
    act = np.sin if x[0] > 0 else None if x[1] > 0 else np.cos
    return x.sum() if act is None else act(x).sum()


@specialised
def a_write_through_a_chosen_name(x):
    a, b = x * 2, x * 3
    y = a if x[0] > 0 else b
    y[0] = 0
    return a.sum() - b.sum()


@specialised
def a_write_through_a_name_chosen_in_a_side(x):
    a, y = x * 2, x * 3
    if x[0] > 0:
        y = a if x[1] > 0 else x * 4
    y[0] = 0
    return a.sum() + y.sum()


@specialised
def a_change_to_a_chosen_list(x):
    a, y = [x[0]], [x[1]]
    if x[0] > 0:
        y = a if x[1] > 0 else [x[2]]
    a[0] = 5.0
    return y[0] * x[0]


@specialised
def an_int_merged_with_a_narrow_one(x):
    n = 0 if x[0] > 0 else np.uint8(3)
    return x[0] * (n - 1)


@specialised
def a_set_and_an_unbound_method(x):
    members, items = set(), [1.0]
    members.add(1) if x[0] > 0 else members.add(2)
    if x[1] > 0:
        list.append(items, 3.0)
    return x[0] * (1 in members) * items[-1]


@specialised
def an_int_or_a_float(x):
    y = 0 if x[0] > 0 else x[1]
    return x[2] if isinstance(y + 1, int) else y


@specialised
def a_bool_or_a_number(x):
    y = True if x[0] > 0 else 2
    return x[0] * (y is True)


@merged
def a_test_for_the_object_true(x):
    flags = (float(x[0]) > 0) is True, (x[1] > 0) is not np.False_, (x[0] > 0) is True, np.allclose(x, abs(x)) is True
    return np.array([1, 2, 4, 8]) @ np.array(flags) * x[2]


@merged
def a_number_in_a_matrix(x):
    return x[0] * (1.0 in np.sign(np.outer(x[:2], [-1, -2])))


@specialised
def a_match_of_bools(x):
    match float(x[0]) > 0, bool(x[1] > 0):
        case True, False:
            return 2 * x[0]
        case False, True:
            return 3 * x[1]
    return x[2]


@specialised
def an_iterator_that_any_leaves_half_way(x):
    weights = iter([1.0, -1.0, 2.0, 3.0])
    return x[1] * any(x[0] * weight > 0 for weight in weights) * sum(weights)


@specialised
def a_caught_exception(x):
    try:
        return raising.literal(x)
    except ValueError:
        return x[1] ** 2


@specialised
def a_handler_for_an_exception_that_comes_before_another(x):
    try:
        raising.literal(-(x**2))
        return x.absent
    except ValueError:
        return x[0] ** 2


@specialised
def a_suppressed_exception(x):
    y = x[0]
    with contextlib.suppress(BaseException):
        y = (x[:2] if x[0] > 0 else x).sum()
    return y


@specialised
def a_cleanup_that_reads_a_variable(x):
    y, seen = x[:1], np.zeros(1)

    def run():
        z = y
        try:
            if x[0] > 0:
                return 1.0
            z = x
            return 2.0
        finally:
            seen[0] = z.sum()

    return run() * seen[0]


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("f", MERGED, ids=name_of)
def test_one_program_holds_both_sides(f, backend):
    assert_as_in_python(f, backend)


@pytest.mark.parametrize("f", SPECIALISED, ids=name_of)
def test_sides_that_cannot_be_merged_get_a_program_each(f):
    assert_as_in_python(f, points=POINTS * 2, is_one_program=False)


def _stepper():
    return integrate.ode(lambda t, y: -y).set_initial_value([1.0], 0)


def _counted_key(calls):
    return lambda number: calls.append(number) or number


CHANGES = {  # how to make an object, change it, and sum it up
    "insort": (lambda: [1.0, 3.0], lambda items: bisect.insort(items, 2.0), len),
    "Counter": (collections.Counter, lambda counts: counts.update("ab"), len),
    "subtract": (collections.Counter, lambda counts: counts.subtract("ab"), len),
    "UserDict": (lambda: collections.UserDict(a=1), lambda table: table.pop("a"), len),
    "methodcaller": (lambda: [1, 2], operator.methodcaller("pop", 0), len),
    "iconcat": (list, lambda items: operator.iconcat(items, [1]), len),
    "iadd": (list, lambda items: items.__iadd__([1]), len),
    "key": (list, lambda calls: bisect.bisect([1, 2, 3], 2, key=_counted_key(calls)), len),
    "setdiag": (lambda: sparse.csr_array(np.eye(2)), lambda matrix: matrix.setdiag(3.0), lambda matrix: matrix.sum()),
    "output": (lambda: np.zeros(3), lambda out: ndimage.uniform_filter(np.ones(3), 3, output=out), np.sum),
    "blas": (lambda: np.zeros(3), lambda total: blas.daxpy(np.ones(3), total), np.sum),
    "solver": (_stepper, lambda solver: solver.integrate(1.0), lambda solver: solver.t),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_library_changes_an_object_only_on_the_side_that_is_taken(name):
    make, change, summary = CHANGES[name]

    def f(x):
        target = make()
        if x[0] > 0:
            change(target)
        return x[1] * summary(target)

    assert_as_in_python(f, points=POINTS[:2], is_one_program=False)


def test_eager_vmap_merges_sides():
    np.testing.assert_allclose(jg.vmap(early_returns)(np.stack(POINTS)), list(map(early_returns, POINTS)))


@pytest.mark.parametrize("transform", [jg.vmap, lambda f: jg.jit(jg.vmap(f), backend="numpy")])
def test_vmap_names_the_branch_that_cannot_be_merged(transform):
    with pytest.raises(jg.TraceError, match=r"differ in shape or type.*\n.*y = x\[:2\] if"):
        transform(sides_of_different_shapes)(np.stack(POINTS))


RAISING = [f for f in vars(raising).values() if isinstance(f, types.FunctionType)]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("f", RAISING, ids=name_of)
def test_an_exception_has_its_own_type_and_message(f, first):
    compiled = jg.jit(f, backend="numpy")
    with pytest.raises(Exception) as expected:
        f(POINTS[1])
    for i in (first, 1 - first) * 2:
        if i:
            with pytest.raises(expected.type) as found:
                compiled(POINTS[1])
            assert f is raising.by_index or found.value.args == expected.value.args
        else:
            assert compiled(POINTS[0]) == pytest.approx(f(POINTS[0]))


def test_an_exception_holds_the_values_of_its_own_call():
    def f(x):
        if x[0] < 0:
            raise raising.OutOfRange("x", 2 * x)
        return x.sum()

    compiled = jg.jit(jg.grad(f), backend="numpy")
    for x in np.array([[-1.0, 2.0], [-3.0, 4.0]]):
        with pytest.raises(raising.OutOfRange) as found:
            compiled(x)
        assert found.value.limit.tolist() == (2 * x).tolist()
        assert found.value.args == (f"x is over {2 * x}",)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("f", [raising.literal, raising.own_class], ids=name_of)
def test_an_exception_leaves_variables_unchanged(f, backend):
    total = jg.Variable(np.zeros(()))

    def step(x):
        total.assign(total + 1)
        total.assign(total + f(x))

    compiled = jg.jit(step, backend=backend)
    compiled(POINTS[0])
    with pytest.raises((ValueError, raising.OutOfRange)):
        compiled(POINTS[1])
    assert total.numpy() == pytest.approx(2.5)


def test_a_call_that_goes_another_way_assigns_variables_once(backend):
    calls = jg.Variable(0.0)

    def step(x):
        calls.assign(calls + 1)
        return sides_of_different_shapes(x)

    compiled = jg.jit(step, backend=backend)
    assert [compiled(x) for x in POINTS] == pytest.approx(list(map(sides_of_different_shapes, POINTS)))
    assert calls.numpy() == len(POINTS)


def test_the_cuda_backend_finds_another_way_before_it_assigns():
    simulated(test_a_call_that_goes_another_way_assigns_variables_once, "cuda")


def test_a_side_assigns_a_variable_only_when_it_is_taken():
    total = jg.Variable(0.0)

    @jg.jit(backend="numpy")
    def step(x):
        if x[0] > 0:
            total.assign(total + 1)

    for x in POINTS:
        step(x)
    assert total.numpy() == 2


def test_threads_trace_and_diverge_at_once():
    functions = [early_returns, sides_of_different_shapes, a_caught_exception]
    shared, start, found = [jg.jit(f, backend="numpy") for f in functions], threading.Barrier(4), {}

    def run(i):
        own = [jg.jit(f, backend="numpy") for f in functions]
        start.wait()
        found[i] = [g(x) for g in shared + own for x in np.roll(POINTS, i, 0)]

    threads = [threading.Thread(target=run, args=(i,)) for i in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for i in range(4):
        assert found[i] == pytest.approx([f(x) for f in functions * 2 for x in np.roll(POINTS, i, 0)])
