import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg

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
    assert_same(jg.jit(lambda x: x * 2, backend)(awkward), CLEAN * 2)


def test_an_awkward_captured_array_gives_what_a_clean_one_does(transform, awkward):
    assert_same(transform(lambda x: x * awkward)(CLEAN), CLEAN * CLEAN)


def test_an_awkward_array_can_be_differentiated_or_start_a_variable(awkward):
    assert_same(jg.grad(lambda x: (x * x).sum())(awkward), CLEAN * 2)
    assert_same(jg.Variable(awkward).numpy(), CLEAN)


def test_a_pandas_column_on_the_left_gives_way(transform):
    column = pytest.importorskip("pandas").Series(CLEAN[:, 0])
    assert_same(transform(lambda x: column - x)(CLEAN[:, 1]), CLEAN[:, 0] - CLEAN[:, 1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(2, complex), "complex128"),
        (np.ones(2, object), "object"),
        (np.ones(2, np.float16), "float16"),
        (np.ma.masked_array([1.0, 2.0], [0, 1]), "masked.*float64"),
    ],
)
def test_an_unsupported_array_is_an_error_that_names_its_dtype(transform, array, message):
    for use in (transform(np.sin), jg.Variable, lambda array: transform(lambda x: x * array)(1.0)):
        with raises_here(TypeError, message):
            use(array)
