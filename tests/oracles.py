"""Independent answers to test against, and the comparisons that use them."""

import contextlib
import inspect

import numpy as np
import optree
import pytest

from jitgrad.follow import followed
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import scoped
from jitgrad.trace.operand import is_weak


def eagerly(function):
    """Runs `function` as `grad` does outside `jit`, on traced arrays that hold values."""

    def traced(x):
        return (
            Array(lift(x), weak=is_weak(x), shared=True)
            if isinstance(x, np.ndarray | np.generic | float | complex)
            else x
        )

    return scoped(lambda *args: followed(function)(*optree.tree_map(traced, args)))


def fetched(nest):
    """The results as NumPy arrays. On a device, this read is also where a failed check raises."""
    return optree.tree_map(np.asarray, nest)


def normal(*shape, dtype=np.float64, seed=0):
    draw = np.random.default_rng([seed, *shape]).standard_normal
    return np.asarray(draw(shape) + 1j * draw(shape) if np.dtype(dtype).kind == "c" else draw(shape)).astype(dtype)


def assert_same(found, expected, tolerance=None, label=""):
    """Two nests agree in structure, shape, dtype and value. Floats may differ by some rounding errors."""
    found, structure = optree.tree_flatten(fetched(found))
    expected, expected_structure = optree.tree_flatten(fetched(expected))
    assert structure == expected_structure, label
    for path, a, b in zip(structure.paths(), found, expected):
        message = f"{label} {path}"
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{message}: {a.dtype}{a.shape} for {b.dtype}{b.shape}"
        if b.dtype.kind in "fc":
            limit = tolerance or 32 * np.finfo(b.dtype).eps
            np.testing.assert_allclose(a, b, rtol=limit, atol=limit, err_msg=message)
        else:
            np.testing.assert_array_equal(a, b, err_msg=message)


def assert_matches_numpy(transform, function, *args):
    """`function` gives on traced arrays what it gives on plain ones, and leaves its arguments alone."""
    before = optree.tree_map(np.copy, args)
    with np.errstate(all="ignore"):
        expected = function(*args)
    assert_same(transform(function)(*args), expected)
    for now, then in zip(optree.tree_leaves(args), optree.tree_leaves(before)):
        np.testing.assert_array_equal(now, then)


def finite_differences(function, *args, step=1e-6):
    """The gradient of the scalar `function` for each float64 or complex128 argument, by central differences."""
    args = [np.array(x) for x in args]
    gradients = tuple(np.zeros_like(x) for x in args)
    for x, gradient in zip(args, gradients):
        for place in np.ndindex(x.shape):
            centre = x[place]
            for direction in (1, 1j) if x.dtype.kind == "c" else (1,):
                x[place] = centre + step * direction
                above = float(function(*args))
                x[place] = centre - step * direction
                gradient[place] += direction * (above - float(function(*args))) / (2 * step)
            x[place] = centre
    return gradients


def torch_vjp(function, *arrays, seed=None):
    """PyTorch's result, a seed of its shape (random unless given), and the gradients that the seed pulls back."""
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    result = function(*tensors)
    value = result.detach().numpy()
    seed = normal(*value.shape, dtype=value.dtype, seed=1) if seed is None else seed
    return value, seed, *(x.numpy() for x in torch.autograd.grad(result, tensors, torch.tensor(seed)))


@contextlib.contextmanager
def raises_here(kind, match):
    """As `pytest.raises`, and the message must also name a line of the calling test file, or of `eagerly`."""
    file = inspect.currentframe().f_back.f_back.f_code.co_filename
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert any(f"at {name}:" in str(caught.value) for name in (file, __file__))


def traces_of(compiled):
    """A list that gains an item whenever a compiled function is traced."""
    traces, trace = [], compiled._trace
    compiled._trace = lambda *args: traces.append(None) or trace(*args)
    return traces


def assert_slopes(gradients, function, *args, tolerance=1e-6, step=1e-6):
    """Each gradient gives the slope of the scalar `function` in a random direction, by central differences."""
    for i, (x, gradient) in enumerate(zip(args, gradients)):
        direction = normal(*np.shape(x), seed=99)
        ends = [function(*args[:i], x + sign * step * direction, *args[i + 1 :]) for sign in (1, -1)]
        scale = np.abs(gradient * direction).sum() + abs(ends[0]) + 1e-3
        assert abs(np.sum(gradient * direction) - (ends[0] - ends[1]) / (2 * step)) <= tolerance * scale, i
