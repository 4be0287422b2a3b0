import collections
import copy
import pickle

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.compiled import function as compiled_module

X = np.arange(6.0).reshape(2, 3)


def same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


@jg.jit(backend="numpy")
def double(x):
    """Twice x."""
    return x * 2


def test_jit_is_a_decorator_that_keeps_the_name_and_docstring():
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    same(double(X), X * 2)


def test_a_compiled_function_can_be_pickled_and_copied():
    for function in (double, jg.jit(np.negative, backend="numpy")):
        same(pickle.loads(pickle.dumps(function))(X), function(X))
        same(copy.deepcopy(function)(X), function(X))


def test_an_unknown_backend_is_refused_at_once():
    with pytest.raises(ValueError, match="unknown backend 'gpu'"):
        jg.jit(abs, backend="gpu")


@pytest.mark.parametrize("values", [(1.5, 2.5), (np.float32(1), np.float32(2)), (np.int64(1), np.int64(2)), (X, -X)])
def test_floats_scalars_and_arrays_are_read_at_run_time(backend, values):
    scaled = jg.jit(lambda x, scale: x * scale, backend=backend)
    assert scaled.program(X, values[0]) is scaled.program(X, values[1])
    for value in values * 2:
        same(scaled(X, value), X * value)


def test_ints_strings_and_none_select_a_trace(backend):
    reduce = jg.jit(lambda x, name, axis: getattr(np, name)(x, axis), backend=backend)
    for name, axis in [("sum", 0), ("sum", 1), ("max", 1), ("max", None)] * 2:
        same(reduce(X, name, axis), getattr(np, name)(X, axis))


def test_equal_arguments_of_different_types_never_share_a_trace(backend):
    add = jg.jit(lambda x, y: x + y, backend=backend)
    for x in (np.ones(2, bool), np.ones(2, np.float32)):
        for y in [1, True, 1.0, np.float64(1), np.array(1.0), np.float32(1)] * 2:
            same(add(x, y), x + y)


def test_shapes_and_dtypes_select_a_trace(backend):
    mean = jg.jit(lambda x: x.mean(0), backend=backend)
    for x in [X, X[:1], X.reshape(3, 2), X.ravel(), X.astype(np.float32), X.astype(np.int64)] * 2:
        same(mean(x), x.mean(0))


def test_short_lived_objects_never_share_a_trace(backend):
    apply = jg.jit(lambda function, x: function[0](x), backend=backend)
    for number in range(10):
        same(apply([lambda x, number=number: x + number], X), X + number)


def test_a_bound_method_as_an_argument_is_traced_once():
    apply, model = jg.jit(lambda function, x: function(x), backend="numpy"), Scaler(2)
    assert apply.program(model.plain, X) is apply.program(model.plain, X)


def test_arguments_and_results_may_be_nests(backend):
    Pair = collections.namedtuple("Pair", "low high")

    def function(nest):
        return {"pair": Pair(nest["a"][0] - 1, nest["b"].high), "rest": [None, "label", 3, (nest["a"][1],)]}

    compiled = jg.jit(function, backend=backend)
    for shift in (0.0, 1.0, 2.0):
        found = compiled({"a": [X + shift, X * shift], "b": Pair(None, shift)})
        assert list(found) == ["pair", "rest"] and found["rest"][:3] == [None, "label", 3]
        same(found["pair"].low, X + shift - 1)
        same(found["pair"].high, shift)
        same(found["rest"][3][0], X * shift)


def test_the_order_of_a_dict_selects_a_trace(backend):
    def difference(values):
        return np.subtract(*values.values())

    positional, named = jg.jit(difference, backend=backend), jg.jit(lambda **x: difference(x), backend=backend)
    for values in [{"a": 1.0, "b": 3.0}, {"b": 3.0, "a": 1.0}] * 2:
        assert float(positional(values)) == float(named(**values)) == difference(values)


def test_keywords_and_defaults_work(backend):
    def function(x, y=1.0, *, power=1):
        return x**power - y

    compiled = jg.jit(function, backend=backend)
    for args, kwargs in [((X,), {}), ((X, 2.0), {}), ((X,), {"power": 2}), ((), {"y": X, "x": 2.0}), ((X,), {})] * 2:
        same(compiled(*args, **kwargs), function(*args, **kwargs))


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def plain(self, x):
        return x * self.scale


def test_each_instance_gets_its_own_trace_of_a_method(backend):
    class Model(Scaler):
        apply = jg.jit(Scaler.plain, backend=backend)

    for model in [Model(2), Model(3)] * 2:
        same(model.apply(X), X * model.scale)


def test_results_are_fresh(backend):
    state = jg.Variable(X)

    def function(x):
        state.assign(state + 1)
        return x, x, state, X

    compiled, x = jg.jit(function, backend=backend), X.copy()
    kept = [compiled(x) for _ in range(3)]
    x += 1
    for count, results in enumerate(kept, 1):
        for found, expected in zip(results, (X, X, X + count, X)):
            same(found, expected)
        assert not np.shares_memory(np.asarray(results[0]), np.asarray(results[1]))
        assert not np.shares_memory(np.asarray(results[3]), X)


def test_a_function_may_take_and_return_nothing(backend):
    count = jg.Variable(0)
    tick = jg.jit(lambda: [count.assign(count + 1)].clear(), backend=backend)
    assert [tick(), tick(), jg.jit(lambda: None, backend=backend)()] == [None] * 3
    assert count.numpy() == 2


def test_a_compiled_function_is_inlined_in_another_and_under_grad(backend):
    outer = jg.jit(lambda x: double(double(x) + 1), backend=backend)
    assert len(outer.program(X).instructions) == 1
    same(outer(X), 4 * X + 2)
    same(jg.grad(lambda x: outer(x).sum())(X), np.full_like(X, 4))


def test_a_variable_can_move_between_backends(backend):
    state = jg.Variable(np.zeros(3))
    steps = [jg.jit(lambda: state.assign(state + 1), backend=name) for name in (backend, backend, "numpy", "cpu")]
    for step in steps * 2:
        step()
    state.assign(state * 10)
    same(steps[0](), np.full(3, 81.0))


@pytest.mark.parametrize(
    ("value", "name"),
    [(X.astype(object), "object"), (X.astype(np.float16), "float16"), (np.ma.array(X), "masked")],
)
def test_an_unsupported_argument_is_refused_by_name(backend, value, name):
    compiled = jg.jit(np.negative, backend=backend)
    compiled(X)
    with pytest.raises(TypeError, match=name):
        compiled(value)


def test_a_variable_made_on_first_use_is_kept(backend):
    state = {}

    def count():
        if not state:
            state["total"] = jg.Variable(0.0)
        return state["total"].assign(state["total"] + 1)

    compiled = jg.jit(count, backend=backend)
    assert [float(compiled()) for _ in range(3)] == [1, 2, 3]


def test_a_variable_made_on_every_call_is_an_error_that_names_the_line():
    with pytest.raises(jg.TraceError, match=r"(?s)made anew.*x \+ jg.Variable"):
        jg.jit(lambda x: x + jg.Variable(1.0), backend="numpy")(X)


def test_a_failed_trace_leaves_the_function_usable(backend):
    compiled = jg.jit(np.matmul, backend=backend)
    with pytest.raises(ValueError, match="cannot multiply"):
        compiled(X, X)
    same(compiled(X, X.T), X @ X.T)


def test_only_the_most_recently_used_traces_are_kept(monkeypatch):
    monkeypatch.setattr(compiled_module, "MOST_SIGNATURES", 2)
    add = jg.jit(np.add, backend="numpy")
    first, second = add.program(X, 1), add.program(X, 2)
    add(X, 1), add(X, 3)
    assert add.program(X, 1) is first and add.program(X, 2) is not second
