"""Awkward and bad inputs."""

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, fetched, normal, raises_here

import jitgrad as jg
from jitgrad import nn

CLEAN = normal(4, 3)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(folder):
    array = CLEAN.copy()
    array.flags.writeable = False
    return array


def misaligned(folder):
    return np.frombuffer(b"\0" + CLEAN.tobytes(), offset=1).reshape(CLEAN.shape)


def mapped(folder):
    np.save(folder / "x.npy", CLEAN)
    return np.load(folder / "x.npy", mmap_mode="r")


AWKWARD = {
    "read-only": read_only,
    "misaligned": misaligned,
    "memory-mapped": mapped,
    "strided": lambda folder: np.repeat(CLEAN, 2, 1)[:, ::2],
    "reversed": lambda folder: CLEAN[::-1].copy()[::-1],
    "Fortran": lambda folder: np.asfortranarray(CLEAN),
    "byte-swapped": lambda folder: CLEAN.astype(CLEAN.dtype.newbyteorder()),
    "list": lambda folder: CLEAN.tolist(),
    "DLPack": lambda folder: OnlyDLPack(CLEAN.copy()),
    "pandas": lambda folder: pytest.importorskip("pandas").DataFrame(CLEAN),
    "PyTorch": lambda folder: pytest.importorskip("torch").tensor(CLEAN),
}


@pytest.fixture(params=AWKWARD)
def awkward(request, tmp_path):
    return AWKWARD[request.param](tmp_path)


def test_an_awkward_argument_gives_what_a_clean_one_does(backend, awkward):
    doubled = jg.jit(lambda x: x * 2, backend)
    for x in (CLEAN, awkward, awkward, CLEAN):
        assert_same(doubled(x), CLEAN * 2)


def test_an_awkward_captured_array_gives_what_a_clean_one_does(transform, awkward):
    assert_same(transform(lambda x: x * awkward)(CLEAN), CLEAN * CLEAN)


def test_an_awkward_array_can_be_differentiated_or_start_a_variable(awkward):
    assert_same(jg.grad(lambda x: (x * x).sum(axis=0).sum())(awkward), CLEAN * 2)
    assert_same(jg.Variable(awkward).numpy(), CLEAN)


def test_a_pandas_column_on_the_left_gives_way(transform):
    column = pytest.importorskip("pandas").Series(CLEAN[:, 0])
    assert_same(transform(lambda x: column - x)(CLEAN[:, 1]), CLEAN[:, 0] - CLEAN[:, 1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(2, "m8[s]"), "timedelta64"),
        (np.ones(2, object), "object"),
        (np.ones(2, np.float16), "float16"),
        (np.ma.masked_array([1.0, 2.0], [0, 1]), "masked.*float64"),
    ],
)
def test_an_unsupported_array_is_an_error_that_names_its_dtype(transform, array, message):
    for use in (transform(np.sin), jg.Variable, lambda array: transform(lambda x: x * array)(1.0)):
        with raises_here(TypeError, message):
            use(array)


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_is_reported_with_its_value(transform, label):
    with raises_here(IndexError, f"label {label} is out of range for 4 classes"):
        fetched(transform(nn.cross_entropy)(normal(2, 4), np.array([0, label])))


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        (np.zeros(3, int), ValueError, r"\(2, 4\).*\(3,\)"),
        (np.zeros((2, 1), int), ValueError, r"\(2, 4\).*\(2, 1\)"),
        (np.zeros(2), TypeError, "float64"),
    ],
)
def test_labels_must_fit_the_logits(transform, labels, kind, message):
    with raises_here(kind, message):
        transform(nn.cross_entropy)(normal(2, 4), labels)


@pytest.mark.parametrize(
    "loss", [nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.smooth_l1_loss, nn.binary_cross_entropy_with_logits]
)
def test_a_column_against_a_vector_is_an_error(loss):
    with raises_here(ValueError, r"\(3, 1\).*\(3,\)"):
        loss(normal(3, 1), normal(3))


@pytest.mark.parametrize("index", [3, -4, 2**40])
@pytest.mark.parametrize(
    "select", [lambda x, i: x[i], lambda x, i: np.take(x, i), lambda x, i: np.take_along_axis(x, i, 0)]
)
def test_an_index_out_of_range_is_reported_with_its_value(transform, select, index):
    function = transform(select)
    with raises_here(IndexError, f"index {index} is out of bounds for axis 0 with size 3"):
        fetched(function(normal(3), np.array([0, index])))
    assert_same(function(normal(3), np.array([0, -3])), normal(3)[[0, 0]])


def test_a_failed_check_leaves_all_state_alone(backend):
    count = jg.Variable(0)
    function = jg.jit(lambda x, i: (count.assign(count + 1) + 0, x[i]), backend)
    with raises_here(IndexError, "index 5"):
        fetched(function(normal(3), np.array(5)))
    assert count.numpy() == 0


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint64", ">i4"])
def test_labels_may_be_of_any_integer_type(transform, dtype):
    logits, labels = normal(2, 300), np.array([0, 127])
    function = transform(lambda z, y: (nn.cross_entropy(z, y), z[np.arange(2), y], z.T[y]))
    assert_same(function(logits, labels.astype(dtype)), function(logits, labels))


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
def test_empty_and_0d_arrays_give_numpys_results(transform, shape):
    x = np.asarray(normal(*shape))
    assert_matches_numpy(transform, lambda x: (x * 2, x.sum(), x.prod(), np.cumsum(x), np.outer(x, x), x[None].T), x)
    assert_same(transform(jg.grad(lambda x: (x * x).sum()))(x), x * 2)
