"""What only a GPU can show. These run when JITGRAD_TEST_BACKENDS names `cuda`."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends.cuda.scenarios import LABELS, ON_A_GPU, X, classifier, values
from isolation import isolated
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, optim

pytestmark = pytest.mark.skipif("cuda" not in os.environ.get("JITGRAD_TEST_BACKENDS", ""), reason="needs a GPU")


def on_gpu(function):
    return jg.jit(function, "cuda")


def assert_close(found, expected, tolerance):
    assert np.linalg.norm(np.asarray(found) - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("scenario", ON_A_GPU)
def test_on_a_gpu(scenario):
    scenario()


@pytest.mark.parametrize(
    "shape",
    [(3, 10), (70_001, 10), (9, 33), (601, 1000), (5, 4097), (70, 8192), (41, 30_001), (3, 50_257), (150, 100_000)],
)
def test_softmax_and_cross_entropy_suit_any_row(shape):
    x, labels = 3 * normal(*shape, dtype=np.float32), np.arange(shape[0]) * 7 % shape[1]
    assert_close(on_gpu(nn.softmax)(x), nn.softmax(x.astype(float)), 1e-6)
    both = jg.value_and_grad(nn.cross_entropy)
    for found, expected in zip(on_gpu(both)(x, labels), both(x.astype(float), labels)):
        assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [((), 401, 67, 333), ((), 1100, 21, 1030), ((), 20, 70_001, 9), ((), 1001, 777, 903), ((5,), 513, 500, 511)],
)
def test_every_tile_and_the_library_keep_full_precision(batch, rows, depth, columns, flips, dtype):
    shapes = (rows, depth), (depth, columns)
    a, b = (normal(*batch, *(shape[::-1] if flip else shape), dtype=dtype) for shape, flip in zip(shapes, flips))

    def function(a, b):
        return np.maximum((a.mT if flips[0] else a) @ (b.mT if flips[1] else b), -1)

    assert_close(on_gpu(function)(a, b), function(a.astype(float), b.astype(float)), 30 * np.finfo(dtype).eps)


def test_a_wide_model_trains_as_on_the_cpu():
    found, x = [], normal(600, 1000, dtype=np.float32)
    for backend in ("cpu", "cuda"):
        layers = [jg.Variable(normal(1000, 1000, dtype=np.float32, seed=i) / 32) for i in range(3)]

        def loss(x, layers=layers):
            return (np.tanh(np.tanh(x @ layers[0]) @ layers[1].T) @ layers[2]).var()

        step = optim.SGD(layers, lr=5, momentum=0.9).minimize(loss, backend=backend)
        found.append(([step(x) for _ in range(5)], values(layers)))
    assert_same(*found, tolerance=1e-4)


def test_many_unread_calls_keep_their_own_batches_and_results():
    total, batch = on_gpu(lambda x, scale: (x * scale).sum()), np.empty(300_000)
    results = []
    for i in range(500):
        batch[...] = i
        results.append(total(batch, i / 2))
    assert [float(x) for x in results] == [len(batch) * i * i / 2 for i in range(500)]


def test_steps_after_an_unread_failure_change_nothing():
    parameters, loss = classifier()
    step = optim.Adam(parameters).minimize(loss, backend="cuda")
    step(X, LABELS)
    before = values(parameters)
    with pytest.raises(IndexError, match="label -1 "):
        float([step(X, labels) for labels in (LABELS - 1, LABELS, LABELS)][-1])
    assert_same(values(parameters), before)


def test_a_step_is_one_launch_and_no_wait(monkeypatch):
    from jitgrad.backends.cuda import device

    driver, launches = device.shared().driver, []
    make = driver.graph
    monkeypatch.setattr(driver, "graph", lambda tasks: lambda launch=make(tasks): launches.append(launch()))  # noqa: B008
    parameters, loss = classifier()
    step = optim.Adam(parameters).minimize(loss, backend="cuda")
    step(X, LABELS)
    monkeypatch.setattr(driver, "synchronize", pytest.fail)
    for _ in range(20):
        step(X, LABELS)
    assert len(launches) == 21


def test_threads_share_a_function():
    function = on_gpu(lambda x: (x + 1, x.sum()))

    def work(i):
        return all(
            float(total) == 9 * i and (x == i + 1).all() for x, total in (function(np.full(9, i)) for _ in range(200))
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_running_out_of_memory_loses_nothing():
    state = jg.Variable(np.ones(2))
    grow = on_gpu(lambda x, length: (state.assign(state * 2), np.broadcast_to(x, (length,)) + 1)[1])
    grow(np.ones(1), 2)
    with pytest.raises(MemoryError, match="out of GPU memory: 8,796,093,022,208 bytes"):
        grow(np.ones(1), 1 << 40)
    grow(np.ones(1), 2)
    assert state.numpy().tolist() == [4, 4]


def test_arrays_of_more_than_two_billion_elements_work():
    ramp = on_gpu(lambda x: (np.arange(2**31 + 77, like=x) % 3).astype(np.uint8) + x)(np.uint8(1))
    total, tail = on_gpu(lambda x: (x.sum(), x[-3:]))(ramp)
    assert (int(total), tail.tolist()) == (2 * (2**31 + 77) - 1, [2, 3, 1])


def start_warm():
    assert float(on_gpu(lambda x: np.exp(x).sum())(np.zeros(5))) == 5
    print("numba" in sys.modules)


def test_cubins_come_from_the_disk_cache(tmp_path):
    assert [isolated(start_warm, JITGRAD_CACHE_DIR=tmp_path) for _ in range(2)] == ["True", "False"]


@pytest.fixture(params=["cupy", "torch", "numba.cuda"])
def library(request):
    """How to send an array to the GPU, view one of ours, and find an address."""
    module = pytest.importorskip(request.param)
    return {
        "cupy": lambda: (module.asarray, module.from_dlpack, lambda x: x.data.ptr, module.asnumpy),
        "torch": lambda: (
            lambda x: module.tensor(x, device="cuda"),
            module.from_dlpack,
            lambda x: x.data_ptr(),
            lambda x: x.cpu(),
        ),
        "numba.cuda": lambda: (
            module.to_device,
            module.as_cuda_array,
            lambda x: x.__cuda_array_interface__["data"][0],
            lambda x: x.copy_to_host(),
        ),
    }[request.param]()


def test_device_arrays_come_and_go_without_a_copy(library):
    from jitgrad.backends.cuda import as_argument

    send, view, address, fetch = library
    x, function = normal(6, 8, dtype=np.float32), on_gpu(lambda x: x * 2)
    sent = send(x)
    assert as_argument(sent).address == address(sent)
    result = function(sent)
    viewed = view(result)
    assert address(viewed) == result.address
    del result
    gc.collect()
    for key in (np.s_[1:], np.s_[:, 1::2], np.s_[2, 3:]):
        assert_same(function(sent[key]), 2 * x[key])
    assert_same(fetch(viewed), 2 * x)


def test_unusable_device_arrays_are_named():
    cupy = pytest.importorskip("cupy")
    with pytest.raises(TypeError, match="float16"):
        on_gpu(lambda x: x)(cupy.ones(2, "float16"))


def test_torch_tensors_on_either_side_are_taken(torch):
    function = on_gpu(lambda x: x.sum())
    assert [float(function(torch.ones(3, device=name))) for name in ("cpu", "cuda", "cpu", "cuda")] == [3] * 4


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_work_on_another_stream_is_waited_for_both_ways(name):
    xp = pytest.importorskip(name)
    stream = xp.cuda.Stream(non_blocking=True) if name == "cupy" else xp.cuda.stream(xp.cuda.Stream())
    slow = on_gpu(lambda x: x @ x @ x @ x)
    with stream:
        for turn in range(1, 4):
            x = xp.zeros((4096, 4096), **({"dtype": "float32"} if name == "cupy" else {"device": "cuda"}))
            x += x @ x @ x + turn / 4096
            result = slow(x)
            x *= 0
            assert float(xp.from_dlpack(result)[-1, -1]) == pytest.approx(turn**4 / 4096, rel=1e-3)
