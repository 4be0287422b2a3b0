"""Matrices, tensors and other libraries' arrays give their own result, or an error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitgrad as jg
from jitgrad import nn

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass", "ignore:__array_wrap__")

rng = np.random.default_rng(0)
T, SQUARE = rng.normal(size=(2, 3, 3))
A = SQUARE.view(np.matrix)


def assert_all_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert np.shape(a) == np.shape(b)
        assert_allclose(a, np.asarray(b), rtol=1e-10)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    "text",
    [
        "A * t, t * A, t[0] * A, A * t[0, 0], (A + t) ** 2, np.multiply(A, t), np.power(A + t, 2), A @ t, A @ t[0]",
        "(A + t) / (A + t).sum(1), np.mean(A - t, 0), (A @ t).sum(), (A + t)[0], (A + t)[:, 1], (A + t)[0, 1]",
        "(A + t).T * t, (A + t).I, (A + t).A * t, (A + t).ravel(), np.exp(A + t) * t, np.vstack([A, t]) * t",
        "np.linalg.solve(A, t) * t, np.linalg.solve(t, A) * t, np.dot(t, A) * t, np.where(A > 0, A, t) * t",
    ],
)
def test_a_matrix_means_what_it_does_in_numpy(transform, text):
    function = eval(f"lambda A, t: ({text})")
    assert_all_close(transform(function)(A, T), function(A, T))
    assert_all_close(transform(lambda t: function(A, t))(T), function(A, T))


def test_a_matrix_and_an_array_do_not_share_a_trace(backend):
    square = jg.jit(lambda x: x**2, backend)
    for x in (SQUARE, A, SQUARE, SQUARE, A):
        assert_allclose(square(x), x**2)


def test_a_product_that_numpy_hands_over_as_a_ufunc_is_refused(transform):
    with pytest.raises(jg.TraceError, match="asarray"):
        transform(eval("lambda A: T * A"))(A)


def test_an_array_that_is_multiplied_in_place_by_a_matrix_stays_an_array(transform):
    def function(t):
        y = t + 1
        y *= A
        return y * y

    assert_allclose(transform(function)(T), function(T))


def test_a_polynomial_is_refused(transform):
    other = np.polynomial.Polynomial(T[0])
    with pytest.raises(jg.TraceError, match="cannot meet"):
        transform(lambda t: t * other)(T)


def test_a_variable_meets_a_matrix_outside_a_trace():
    assert_allclose(A * jg.Variable(T), A * T)


def test_a_tensor_means_what_it_does_in_pytorch(transform, torch):
    def function(x):
        return x.std(), (x * 2).var(0), x[0].std(), x.transpose(0, 1), x.max(), np.clip(x, 0, 1).std(), x.numpy().std()

    x = torch.tensor(T)
    assert_all_close(transform(function)(x), function(x))
    for refused in (lambda x: x.max(0), lambda x: x.repeat(2, 1), lambda x: x.flatten(1)):
        with pytest.raises(jg.TraceError, match=r"torch\.Tensor"):
            transform(refused)(x)


class Lengths(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


class Column:
    def __array__(self, dtype=None, copy=None):
        return T[0]

    def __add__(self, other):
        return NotImplemented


@pytest.mark.parametrize("value", [T[0].view(Lengths), Column(), np.poly1d(T[0])], ids=lambda x: type(x).__name__)
def test_any_other_array_with_arithmetic_of_its_own_can_only_be_converted(transform, value):
    with pytest.raises(jg.TraceError, match="asarray"):
        transform(lambda x: x * x)(value)
    with pytest.raises(jg.TraceError, match="asarray"):
        transform(lambda t: t * value)(T[0])
    assert_allclose(transform(nn.relu)(value), np.maximum(T[0], 0))


def test_a_subclass_that_overrides_no_arithmetic_is_an_array(transform):
    assert_allclose(transform(lambda x: (x * x).std())(T.view(np.recarray)), (T * T).std())


def test_astype_without_a_copy_gives_the_array_itself(transform):
    def function(x):
        y = x * 2
        z, other = y.astype(float, copy=False), y.astype(np.float32, copy=False)
        z += 1
        other += 1
        return y

    assert_allclose(transform(function)(T), function(T))
