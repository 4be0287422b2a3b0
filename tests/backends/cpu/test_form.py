import numpy as np
import pytest
from backends.numerics import FLOATS, whole_numbers
from oracles import normal

import jitgrad as jg
from jitgrad import nn
from jitgrad.backends.cpu import target
from jitgrad.backends.cpu.form import form_of
from jitgrad.lower.program import Fused


def assert_as_numpy(function, *args, rtol=0):
    for found, expected in zip(jg.jit(function, backend="cpu")(*args), function(*args), strict=True):
        np.testing.assert_allclose(found, expected, rtol=rtol, strict=True)


def forms(function, *args):
    program = jg.jit(function, backend="numpy").program(*args)
    return [form_of(x, target.current()) for x in program.instructions if isinstance(x, Fused)]


def along_rows(x, labels):
    chosen = np.arange(x.shape[-1], like=x) == labels[..., None]
    return x - x.max(-1, keepdims=True), np.where(chosen, x, 0).sum(-1), x.argmin(-1), (x > 3).any(-1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [2, 3, 7, 16, 37, 128, 256, 257])
def test_rows_of_any_length_reduce_in_blocks_of_any_height(length, dtype):
    for rows in (2, 16, 37):
        x = whole_numbers((rows, length), dtype)
        x[1, -1] = np.nan
        assert_as_numpy(along_rows, x, np.arange(rows) % length)


@pytest.mark.parametrize(
    "shape", [(19, 3), (19, 256), (3, 4096), (3, 4097), (2, 256, 70), (2, 257, 70), (2, 3, 5)], ids=str
)
def test_a_costly_value_that_two_passes_need_is_right_whether_or_not_it_is_saved(shape):
    def function(x):
        weights = np.exp(x)
        return (weights / weights.sum(1, keepdims=True),)

    assert_as_numpy(function, np.random.default_rng(0).normal(size=shape).astype(np.float32), rtol=2e-6)


@pytest.mark.parametrize("shape", [(3, 2, 5, 2, 16), (2, 3, 4, 3, 37), (2, 5, 2, 2, 3), (2, 6, 2, 2, 16)], ids=str)
def test_small_windows_reduce_like_any_other_axes(shape):
    def function(x):
        top = x.max((1, 3), keepdims=True)
        return top, np.where(x == top, x.sum((1, 3), keepdims=True), 0)

    assert_as_numpy(function, whole_numbers(shape, np.float32))


@pytest.mark.parametrize("shape", [(3, 2, 5, 2, 32), (2, 3, 4, 3, 37), (2, 2, 2, 5, 3), (3, 2, 2001, 2, 16)], ids=str)
def test_a_map_over_small_windows_reaches_every_element(shape):
    def function(x, y):
        return (x * y[:, :1, :, :1],)

    assert_as_numpy(function, whole_numbers(shape, np.float32), whole_numbers(shape, np.float32, seed=1))


@pytest.mark.parametrize("columns", [4, 8, 16])
def test_an_epilogue_of_a_wider_dtype_covers_rows_of_one_vector(columns):
    def function(a, b):
        return ((a @ b).astype(np.float64) + 1,)

    assert_as_numpy(function, whole_numbers((50, 9), np.float32), whole_numbers((9, columns), np.float32))


@pytest.mark.parametrize(("dtype", "columns"), [("float32", 3), ("float32", 10), ("float64", 5)])
def test_an_epilogue_with_a_bias_covers_narrow_rows(dtype, columns):
    def function(a, b, bias):
        return (np.maximum(a @ b + bias, a[:, :1] * 2),)

    for rows, depth in [(2, 9), (50, 9), (20_001, 9), (31, 2000)]:
        assert_as_numpy(function, *(whole_numbers(x, dtype) for x in [(rows, depth), (depth, columns), (columns,)]))


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.uint8])
def test_transposed_operands_are_read_and_written_up_to_their_edges(dtype):
    def function(x, y):
        return x.transpose(0, 2, 1) + 1, (x * y).transpose(0, 2, 1)

    for shape in [(2, 2, 2), (2, 16, 32), (3, 3, 50), (2, 37, 19)]:
        assert_as_numpy(function, whole_numbers(shape, dtype), whole_numbers(shape, dtype, seed=1))


@pytest.mark.parametrize(("dtype", "width"), [("float32", 3), ("float32", 10), ("float64", 5), ("uint8", 6)])
def test_narrow_rows_share_vectors_and_leave_their_neighbours_alone(dtype, width):
    def function(x, wider, bias):
        y = wider.copy()
        y[:, 1:] = x * bias + wider[:, :1] + np.arange(width, dtype=dtype, like=x)
        return y, x > bias

    for rows in (2, 15, 64, 40_001):
        shapes = (rows, width), (rows, width + 1), (width,)
        assert_as_numpy(function, *(whole_numbers(shape, dtype, seed=i) for i, shape in enumerate(shapes)))


def test_a_bias_over_two_channels_is_packed():
    (form,) = forms(np.add, np.ones((9, 2), np.float32), np.ones(2, np.float32))
    assert form.packed


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("side", [2, 3, 4])
def test_stacks_of_tiny_matrices_multiply_and_move_their_axes(side, dtype):
    def function(a, b):
        return a @ b.mT, np.moveaxis(a[:, 0], 0, 1) + 1, np.moveaxis(b.reshape(side, -1), 0, 1) + 1

    for count in (2, 333):
        assert_as_numpy(function, *(whole_numbers((count, side, side), dtype, seed=seed) for seed in (0, 1)))


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32])
def test_a_scatter_adds_terms_that_share_a_vector_in_order(dtype):
    def function(x, places, terms):
        y, z = x[0].copy(), x.copy()
        np.add.at(y, places[0], terms[0] * 3)
        np.add.at(z, (np.arange(3)[:, None], places), terms)
        return y, z

    random = np.random.default_rng(0)
    for count in (2, 16, 1001):
        terms = (random.normal(size=(3, count)) * 100).astype(dtype)
        assert_as_numpy(function, whole_numbers((3, 5), dtype), random.integers(-5, 5, (3, count)), terms)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3, 4), (0, 4, 2, 3, 1)], ids=["channels last", "channels first"])
def test_sums_that_share_an_operand_across_a_small_window_are_right(axes):
    def function(x, y, scale):
        return ((x * y * scale).sum((0, axes.index(1))) + scale.max(),)

    for batch, length in [(2, 300), (40, 301)]:
        shapes = (batch, length, 2, 3, 21), (batch, length, 1, 1, 21), (1, 1, 2, 3, 1)
        assert_as_numpy(function, *(whole_numbers(x, np.float32).transpose(axes).copy() for x in shapes))


def test_a_row_does_not_depend_on_its_place_in_a_block():
    x, softmax = np.random.default_rng(0).normal(size=(40, 65)).astype(np.float32), jg.jit(nn.softmax, backend="cpu")
    np.testing.assert_array_equal(softmax(x[3:]), softmax(x)[3:])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (nn.softmax, (10,)),
        (lambda x: nn.softmax(x, 0), (20,)),
        (lambda x: nn.softmax(x.T), (20,)),
        (lambda x: np.tanh(x.T), (20,)),
        (lambda x: x.max((1, 3)), (2, 3, 2, 16)),
        (lambda x: x.sum((0, 2)), (8, 4)),
        (lambda x: np.tanh(x + x[0]), (3,)),
    ],
)
def test_the_batch_size_does_not_change_a_form(function, shape):
    first, *others = (forms(function, np.ones((batch, *shape), np.float32)) for batch in (2, 5, 16, 33, 300))
    assert all(other == first for other in others)


@pytest.mark.parametrize("dtype", [*FLOATS, np.uint8, bool])
def test_reversed_and_alternate_runs_leave_their_neighbours_alone(dtype):
    def function(x, order):
        y, z = x.copy(), x.copy()
        y[:, ::2], z[:, :0:-1] = x[:, ::-2], x[:, 1:]
        return y, z, x[:, ::-1][order], x[:, ::2][order], x[:, ::2].max(1), x[0, ::-1][order]

    for length in (5, 32, 71):
        assert_as_numpy(function, whole_numbers((3, length), dtype), np.array([2, 0, 2]))


def test_a_pack_of_one_row_takes_an_operand_with_one_value_for_it():
    x, each = whole_numbers((9, 4, 4), np.float32), whole_numbers((9, 1, 1), np.float32, seed=1)
    assert_as_numpy(lambda x, each: (x * each + x[0, 0],), x, each)


@pytest.mark.parametrize("length", [15, 29, 32])
def test_the_sum_of_a_short_row_has_the_same_bits_if_its_length_has_varied(length):
    varied, x = jg.jit(lambda x: x.sum(1), "cpu"), normal(8, length)
    for other in (length + 1, length + 2):
        varied(normal(8, other))
    np.testing.assert_array_equal(varied(x), jg.jit(lambda x: x.sum(1), "cpu")(x))
