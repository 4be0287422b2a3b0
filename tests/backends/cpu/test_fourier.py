"""The Fourier routine, in each form that the CPU gives it, against NumPy's transform in long double."""

import numpy as np
import pytest
from oracles import normal

import jitgrad as jg
from jitgrad.graph.primitives.signals import fourier
from jitgrad.trace.array import Array, lift


def check(shape, length, kept=None, inverse=False, inputs=2, is_real=False, dtype=np.float64):
    def transformed(*parts):
        return [Array(y) for y in fourier([lift(x) for x in parts], 1, length, inverse, kept, is_real)]

    parts = [normal(*shape, dtype=dtype, seed=i) for i in range(inputs)]
    x = sum(part.astype(np.clongdouble) * unit for part, unit in zip(parts, (1, 1j)))
    expected = (np.fft.ifft(x, length, 1, "forward") if inverse else np.fft.fft(x, length, 1))[:, :kept]
    found = jg.jit(transformed, backend="cpu")(*parts)
    assert len(found) == 2 - is_real
    for y, part in zip(found, (expected.real, expected.imag)):
        assert y.dtype == dtype
        np.testing.assert_allclose(y, part, rtol=0, atol=16 * np.finfo(dtype).eps * np.sqrt(length))


@pytest.mark.parametrize("length", [1, 2, 3, 4, 8, 12, 32, 60, 64])
@pytest.mark.parametrize(("batch", "width"), [(1, 1), (19, 1), (2, 37)])
def test_rows_and_columns_of_any_number(batch, width, length):
    check((batch, length, width), length)
    check((batch, length // 2 + 1, width), length, inverse=True, is_real=True)
    check((batch, length, width), length, kept=length // 2 + 1, inputs=1)


@pytest.mark.parametrize(("shape", "length"), [((17, 37, 1), 37), ((1, 1024, 1), 1024), ((3, 16, 2), 16)])
def test_lengths_and_layouts_that_are_rewritten(shape, length):
    check(shape, length)


def test_enough_work_for_threads():
    check((300, 256, 1), 256)
    check((1, 256, 300), 256)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("batch", "length", "width"), [(5, 7 * 31, 20), (1, 10_007, 1), (9, 9000, 1), (1, 720, 3)])
def test_padded_and_real_transforms_of_awkward_lengths(batch, length, width, dtype):
    check((batch, length - 5, width), length, kept=length // 2 + 1, inputs=1, dtype=dtype)
    check((batch, length // 2 + 1, width), length, inverse=True, is_real=True, dtype=dtype)
