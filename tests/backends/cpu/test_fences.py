"""No kernel reads or writes past the edge of any array, on any vector width."""

import itertools

import numpy as np
import pytest
from backends.cpu.fences import SIDES, fence_everything
from backends.cpu.test_attention import arrays, both_passes
from backends.cpu.test_loops import CELLS, arguments, stacked
from backends.cpu.test_targets import KERNELS, NARROWER, narrowed
from backends.numerics import FLOATS, LAYOUTS, assert_multiplies, whole_numbers
from fuzz.search import assert_right
from fuzz.sizes import programs
from isolation import isolated
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, optim, random
from jitgrad.backends.cpu import target


def assert_backends_agree(function, *args, tolerance=2e-4, **options):
    found = []
    for backend in ("cpu", "numpy"):
        random.seed(0)
        found.append(jg.jit(function, backend)(*args, **options))
    assert_same(*found, tolerance)


def with_gradients(function):
    def both(*args):
        out, pull = jg.vjp(function, *args)
        return out, pull(out)

    return both


def fused_kernels():
    for function, length in itertools.product(KERNELS.values(), (2, 3, 15, 16, 17, 33)):
        x, index = whole_numbers((length, length), np.float32), np.arange(length, dtype=np.uint8)[::-1]
        state = jg.Variable(function(x, index) * 0)
        jg.jit(lambda state, f, *args: state.assign(f(*args)))(state, function, x, index)
        np.testing.assert_array_equal(state.numpy(), function(x, index))
    for shape in [(3, 5), (19, 33), (3, 70_001), (2051, 131)]:  # the large ones are summed in parts
        x = whole_numbers(shape, np.float32)
        assert_backends_agree(
            lambda x: (x.sum(), x.sum(0), x.argmax(1), nn.softmax(x), random.uniform(size=x.shape)), x
        )


def random_programs():
    assert_right(range(3000, 3004), "cpu")


def products():
    shapes = [(2, 2, 2), (5, 3, 17), (7, 17, 3), (25, 9, 65), (13, 16, 32)]
    small = itertools.product(FLOATS, LAYOUTS, LAYOUTS, shapes)
    shapes = [(700, 515, 140), (690, 515, 90), (1370, 515, 47), (2740, 515, 23), (100, 1023, 300)]
    large = itertools.product(FLOATS, ["transposed"], ["plain"], shapes)
    streamed = itertools.product([np.float32], *[["plain", "transposed"]] * 2, [(531, 1101, 601)])
    for case in [*small, *large, *streamed]:
        assert_multiplies("cpu", *case)
    assert_backends_agree(np.matmul, whole_numbers((3, 1, 7, 5), np.float32), whole_numbers((5, 5, 19), np.float32))
    x, trained = whole_numbers((301, 1101), np.float32), []
    for backend in ("cpu", "numpy"):  # an epilogue with several operands to fetch ahead
        weights = jg.Variable(whole_numbers((1101, 601), np.float32))
        optim.SGD([weights], 0.5, momentum=0.5).minimize(lambda x, w=weights: abs(x @ w).sum(), backend=backend)(x)
        trained.append(weights.numpy())
    assert_same(*trained)


def windows():
    convolutions = [
        ((3, 1, 9, 7), (5, 1, 3, 3), {"padding": 1}),
        ((2, 17, 11, 9), (33, 17, 3, 2), {"stride": 2, "dilation": (1, 2)}),
        ((3, 6, 7, 7), (6, 1, 3, 3), {"groups": 6}),
        ((9, 3, 31, 29), (67, 3, 5, 5), {}),
        ((5, 32, 23, 21), (48, 32, 3, 3), {"padding": 1}),  # by Winograd's method
    ]
    for x, w, options in convolutions:
        function = with_gradients(lambda x, w, options=options: nn.conv2d(x, w, **options))
        assert_backends_agree(function, normal(*x, dtype=np.float32), normal(*w, dtype=np.float32) / 20, tolerance=2e-3)
    pools = with_gradients(lambda x: (nn.max_pool2d(x, 2), nn.max_pool2d(x, 3, 2, 1), nn.avg_pool2d(x, 3, 2)))
    for shape in [(3, 5, 7, 9), (2, 17, 6, 35)]:
        assert_backends_agree(pools, normal(*shape, dtype=np.float32))


def attention():
    dtype = np.float64 if target.current().vector_bytes == 16 else np.float32
    shapes = [(2, 2, 3, 1, 1), (1, 17, 15, 17, 3), (2, 67, 130, 5, 33), (1, 131, 65, 16, 64), (1, 66, 35, 900, 1101)]
    for sizes, causal in itertools.product(shapes, (False, True)):
        args, options = (*arrays(*sizes, dtype), normal(*sizes[1:3]) > -1), {"dropout_p": np.float32(0.2)}
        assert_backends_agree(both_passes, *args, tolerance=300 * np.finfo(dtype).eps, causal=causal, **options)


def loops():
    for name, sizes in [
        ("plain", (3, 9, 5)),
        ("plain", (37, 9, 75)),
        ("plain", (64, 9, 21)),
        ("sums over rows", (5, 3, 17)),
    ]:
        assert_backends_agree(stacked(CELLS[name]), *arguments(*sizes), tolerance=1e-9)


def routines():
    def factor(a):
        return np.linalg.cholesky(a), np.linalg.solve(a, a[..., :3] + 1), np.linalg.eigh(a)[0]

    for shape in [(3, 3, 3), (2, 11, 11), (3, 37, 37)]:
        a = normal(*shape)
        assert_backends_agree(lambda a: (np.sort(a), np.cumsum(a, 1)), a, tolerance=1e-9)
        assert_backends_agree(factor, a @ a.mT + np.eye(shape[-1]), tolerance=1e-9)


RESIZED = {
    "maps": lambda x: np.tanh(x[::-1, 1:]) * x[:, :1],
    "products": lambda x: nn.softmax(x @ x.T, 0) @ x if len(x) else x,
    "windows": lambda x: nn.conv1d(x.T[None], normal(5, 6, 3), padding=2),
    "attention": lambda x: nn.attention(x, x, x, causal=True),
    "loops": lambda x: jg.scan(lambda total, row: (total * 0.5 + row, total), np.ones(6), x)[1],
}
KINDS = [fused_kernels, products, attention, routines, windows, loops, random_programs]
# The later kinds are mostly made of the earlier ones' kernels, which each target must compile anew.
KINDS_FOR_BYTES = {32: 6, 16: 3}


def exercise(vector_bytes, count=None):
    assert target.current().vector_bytes == vector_bytes
    for side, kind in itertools.product(SIDES, KINDS[:count]):
        print(side, kind.__name__, flush=True)
        fence_everything(side)
        kind()


@pytest.mark.slow
def test_native_code_stays_inside_its_arrays():
    isolated(exercise, target.current().vector_bytes, JITGRAD_NUM_THREADS=2)


@pytest.mark.parametrize(("cpu", "needs", "vector_bytes"), NARROWER)
@pytest.mark.slow
def test_a_narrower_target_is_right_and_stays_inside_its_arrays(cpu, needs, vector_bytes):
    isolated(exercise, vector_bytes, KINDS_FOR_BYTES[vector_bytes], JITGRAD_NUM_THREADS=2, **narrowed(cpu, needs))


def changing_sizes():
    for side in SIDES:
        fence_everything(side, resizes=True)
        for function in RESIZED.values():
            compiled, reference = (jg.jit(with_gradients(function), backend) for backend in ("cpu", "numpy"))
            for length in (40, 67, 9, 130, 33, 2, 1, 0, 64):
                assert_same(compiled(x := normal(length, 6)), reference(x), 1e-9)
        for seed in range(100, 103):
            programs.assert_right(seed, "cpu")


@pytest.mark.slow
def test_native_code_stays_inside_its_arrays_as_their_sizes_change():
    isolated(changing_sizes, JITGRAD_NUM_THREADS=2)


def write_past_a_temporary():
    fence_everything("end")
    function, x = jg.jit(lambda x: (x + 1).cumsum()), np.ones(5)
    function.program(x).of_kind("temporary")[0].shape = (4,)
    function(x)


def test_the_fences_catch_one_element_too_many():
    with pytest.raises(AssertionError, match=r"Segmentation fault|Bus error"):
        isolated(write_past_a_temporary)
