"""Steps on real ranks. The oracle is one process that takes the joined batch, which each rank also runs."""

import copy
import functools
import itertools
import os
import sys

import numpy as np
import pytest
from distributed.jobs import succeed
from distributed.models import assert_alike, assert_close, bits, examples, loss_of, network, noisy_network
from isolation import isolated

import jitgrad as jg
from jitgrad import distributed, nn, optim, system
from jitgrad.distributed import DataParallel


class Lion(optim.Optimizer):
    def update(self, variable, gradient, lr):
        moment = self.slot(variable, "moment")
        variable -= lr * np.tanh(0.9 * moment + 0.1 * gradient)
        moment.assign(0.99 * moment + 0.01 * gradient)


class Langevin(optim.Optimizer):
    def update(self, variable, gradient, lr):
        variable -= lr * (gradient + jg.random.normal(size=variable.shape))


def squaring(model):
    optimizer = optim.SGD(model, lr=0.1)
    optimizer.reduce_gradients = lambda pairs: [(gradient**2, variable) for gradient, variable in pairs]
    return optimizer


# An optimizer for a model, and the wrapper's options.
SETUPS = {
    "clipped": (lambda model: optim.SGD(model, lr=0.1, momentum=0.9, clip_norm=0.05), {}),
    "accumulating": (lambda model: optim.SGD(model, lr=0.1, accumulate=3), {"bucket_bytes": 800}),
    "overlapping": (lambda model: optim.SGD(model, lr=0.1, momentum=0.9), {"bucket_bytes": 1, "overlap": True}),
    "given no variables": (lambda model: optim.Adam(lr=0.01, schedule=optim.StepLR(2, 0.5)), {}),
    "a user's own": (lambda model: Lion(model, lr=0.1), {}),
    "with a hook": (squaring, {}),
}


def match_one_process(backend, name, steps=7):
    make, options = SETUPS[name]
    model, expected = network(seed=distributed.rank()), network(seed=0)
    optimizer = DataParallel(make(model), **options)
    step = optimizer.minimize(loss_of(model), backend=backend)
    joined = make(expected).minimize(loss_of(expected), backend="numpy")
    for i in range(steps):
        x, y = examples([12, 12, 7, 1][i % 4], seed=i)
        rows, weight = distributed.share(len(x))
        step(x[rows], y[rows], weight)
        joined(x, y)
    assert_close(model, expected)
    assert_alike(bits(model) if optimizer.accumulate > 1 else bits(model, optimizer))


def match_in_a_scan(backend):
    model, expected = network(seed=distributed.rank()), network(seed=0)
    step = DataParallel(optim.SGD(model, lr=0.1)).minimize(loss_of(model))
    joined = optim.SGD(expected, lr=0.1).minimize(loss_of(expected), backend="numpy")
    x, y = (array.reshape(3, 12, *array.shape[1:]) for array in examples(36))
    rows = distributed.share(12)[0]
    jg.jit(lambda *xs: jg.scan(lambda _, batch: (None, step(*batch)), None, xs), backend)(x[:, rows], y[:, rows])
    for batch in zip(x, y):
        joined(*batch)
    assert_close(model, expected)


def match_eagerly():
    model, expected = network(seed=distributed.rank()), network(seed=0)
    optimizer, plain = DataParallel(optim.Adam(model, accumulate=2)), optim.Adam(expected, accumulate=2)
    for i in range(4):
        (x, y), rows = examples(12, seed=i), distributed.share(12)[0]
        optimizer.apply_gradients(optimizer.compute_gradients(loss_of(model), x[rows], y[rows]))
        plain.apply_gradients(plain.compute_gradients(loss_of(expected), x, y))
    assert_close(model, expected)


def average_any_gradients(backend):
    """They are the step's own arguments here, of two dtypes, and one is empty and one a scalar."""
    shapes = [((5,), np.float32), ((), np.float64), ((0, 2), np.float32), ((2, 3), np.float32)]
    variables = [jg.Variable(np.zeros(*shape)) for shape in shapes]
    optimizer = DataParallel(optim.SGD(variables, lr=1.0), bucket_bytes=1)
    step = optimizer.minimize(lambda *given: (0.0, given), jac=True, backend=backend)
    for _ in range(2):
        step(*(np.full(shape, distributed.rank(), dtype) for shape, dtype in shapes))
    for variable in variables:
        np.testing.assert_allclose(variable.numpy(), 1 - distributed.size(), rtol=1e-6)


def broadcast_the_start():
    rank, model = distributed.rank(), noisy_network(seed=distributed.rank())
    model[0].requires_grad_(False)
    model[1].running_mean.assign(float(rank))
    own = jg.Variable(float(rank))
    optimizer = optim.Adam(model[-1], lr=0.1 * (1 + rank))
    for _ in range(1 + rank):
        optimizer.minimize(loss_of(model), backend="numpy")(*examples(6))
    first = distributed.gather(bits(model, optimizer))[0]
    DataParallel(optimizer).minimize(lambda x, y: loss_of(model)(x + own, y), backend="numpy").compile(*examples(6))
    assert bits(model, optimizer) == first
    assert float(own) == rank


def average_statistics_and_split_streams():
    model, (x, y), rows = noisy_network(seed=0), examples(12), distributed.share(12)[0]
    hidden = np.asarray(model[0](x))
    step = DataParallel(optim.SGD(model, lr=0.1)).minimize(loss_of(model), backend="numpy")
    jg.random.seed(1)  # even this, after the wrapping, leaves no two ranks with one stream
    step(x[rows], y[rows])
    np.testing.assert_allclose(model[1].running_mean.numpy(), 0.1 * hidden.mean(0))
    assert_alike(bits(model))
    assert len(set(distributed.gather(float(jg.random.uniform())))) == distributed.size()


def add_the_same_noise():
    """Each rank's stream goes on by as many draws, and rank 0's gives the noise."""
    for accumulate, run in itertools.product([1, 2], [lambda f: f, jg.jit(backend="numpy")]):
        results = []
        for wrap in (DataParallel, lambda optimizer: optimizer):
            jg.random.seed(0)
            variable = jg.Variable(np.zeros(3))
            optimizer = wrap(Langevin([variable], lr=1.0, accumulate=accumulate))
            step = run(functools.partial(optimizer.apply_gradients, [(np.zeros(3), variable)]))
            for _ in range(4):
                step()
            results.append((variable.numpy().tolist(), int(jg.random.state_dict()["counter"])))
            keys = distributed.gather(int(jg.random.state_dict()["key"]))
            assert len(set(keys)) == (distributed.size() if wrap is DataParallel else 1)
        assert results[0] == results[1] and all(results[0][0])


def send_only_when_due():
    model, world, sent = network(seed=0), distributed.startup.current(), []
    step = DataParallel(optim.SGD(model, lr=0.1, accumulate=3)).minimize(loss_of(model), backend="numpy")
    send, world.all_reduce = world.all_reduce, lambda *arrays: (sent.append(1), send(*arrays))
    counts = [(step(*examples(4)), len(sent))[1] for _ in range(6)]
    del world.all_reduce
    assert counts == [0, 0, 1, 1, 1, 2]


def start_buckets_during_the_backward_pass():
    model = network(seed=0)
    step = DataParallel(optim.SGD(model, lr=0.1), bucket_bytes=1, overlap=True).minimize(
        loss_of(model), backend="numpy"
    )
    listing = [str(x) for x in step.program(*examples(4)).instructions]
    started = min(i for i, text in enumerate(listing) if "start_all_reduce" in text)
    assert any(text.startswith("matmul") for text in listing[started:])


def inspect_a_step(backend):
    """The tools run a step's all-reduce too, so all the ranks use them together."""
    model, (x, y) = network(seed=0), examples(4, seed=distributed.rank())
    step = DataParallel(optim.SGD(model, lr=0.1, momentum=0.9, clip_norm=0.05)).minimize(
        loss_of(model), backend=backend
    )
    assert [row.seconds > 0 for row in step.profile(x, y) if "all_reduce" in row.instruction] == [True]
    with jg.debug_nans():
        step(x, y)
    assert_alike(bits(model))


def share_the_cores():
    cores = len(system.usable_cores())
    assert 1 <= jg.get_num_threads() <= max(1, cores // distributed.size()) or "OMPI_COMM_WORLD_SIZE" in os.environ


def everything():
    for name in SETUPS:
        match_one_process("numpy", name)
    match_in_a_scan("numpy")
    match_eagerly()
    average_any_gradients("numpy")
    broadcast_the_start()
    average_statistics_and_split_streams()
    add_the_same_noise()
    send_only_when_due()
    start_buckets_during_the_backward_pass()
    inspect_a_step("numpy")
    share_the_cores()


def natively():
    for name in ("clipped", "accumulating", "overlapping"):
        match_one_process("cpu", name, steps=3)
    match_in_a_scan("cpu")
    average_any_gradients("cpu")
    inspect_a_step("cpu")
    variable = jg.Variable(1.0)
    with pytest.raises(ValueError, match="returns to Python"):
        DataParallel(optim.SGD([variable], lr=0.1)).minimize(lambda x: variable * x).to_numba(1.0)


def through_the_host():
    average_any_gradients("cuda")
    variable = jg.Variable(np.zeros(3))
    optimizer = DataParallel(optim.SGD([variable], lr=1.0, accumulate=2), overlap=True)
    step = optimizer.minimize(lambda x: (variable * x).sum(), backend="cuda")
    for i in range(4):
        step(np.arange(3.0) * (distributed.rank() + i))
    assert variable.numpy().tolist() == [0, -4, -8]


def test_ranks_match_one_process_and_stay_bit_identical():
    succeed(3, everything)


def test_native_steps_match_one_process():
    succeed(2, natively)


def test_cuda_steps_average_through_the_host():
    pytest.importorskip("numba_cuda")
    succeed(2, through_the_host, NUMBA_ENABLE_CUDASIM="1")


def test_alone_the_wrapper_changes_nothing():
    results = []
    for wrap in (DataParallel, lambda optimizer: optimizer):
        model = noisy_network(seed=0)
        optimizer = wrap(optim.Adam(model))
        step = optimizer.minimize(loss_of(model), backend="numpy")
        step(*examples(6))
        optimizer.lr, optimizer.clip_norm = 0.5, 0.01
        step(*examples(6))
        results.append(bits(model, optimizer, jg.random))
    assert results[0] == results[1]
    assert (distributed.rank(), distributed.size(), distributed.gather(5)) == (0, 1, [5])
    assert distributed.share(7) == (slice(0, 7), 1)


def test_a_function_that_names_the_wrapper_sees_its_options_change():
    variable = jg.Variable(0.0)
    optimizer = DataParallel(optim.SGD([variable], lr=1.0))
    step = jg.jit(lambda x: optimizer.apply_gradients([(x, variable)]), "numpy")
    step(4.0)
    optimizer.clip_value = 1.0
    step(4.0)
    optimizer.reduce_gradients = lambda pairs: [(gradient / 8, variable) for gradient, variable in pairs]
    step(4.0)
    assert float(variable) == -5.5


def test_a_copy_trains_its_own_variables():
    variable = jg.Variable(0.0)
    twin, optimizer = copy.deepcopy((variable, DataParallel(optim.SGD([variable], lr=1.0))))
    optimizer.minimize(lambda: twin * 2, backend="numpy")()
    assert (float(variable), float(twin)) == (0, -2)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda x: DataParallel(nn.Linear(1, 1)), TypeError, "wraps an optimizer, not Linear"),
        (lambda x: DataParallel(DataParallel(optim.SGD([x]))), ValueError, "already wrapped"),
        (lambda x: DataParallel(DataParallel(optim.SGD([x])).optimizer), ValueError, "already wrapped"),
        (lambda x: DataParallel(optim.SGD({x})), ValueError, "in a list"),
        (lambda x: DataParallel(optim.SGD([x]), bucket_bytes=0), ValueError, "bucket_bytes"),
        (lambda x: distributed.share(0), ValueError, "count"),
        (lambda x: jg.jit(lambda: distributed.gather(x), "numpy")(), jg.TraceError, "do it outside"),
    ],
)
def test_misuse_is_named(make, kind, message):
    with pytest.raises(kind, match=message):
        make(jg.Variable(0.0))


def without_mpi4py():
    assert not any(name.startswith("mpi4py") for name in sys.modules)
    sys.modules["mpi4py"] = None
    try:
        print(DataParallel(optim.SGD([jg.Variable(0.0)])) and distributed.size())
    except jg.BackendError as failure:
        print(failure)


def test_mpi4py_is_needed_only_under_a_launcher():
    assert isolated(without_mpi4py) == "1"
    assert "`mpi` extra" in isolated(without_mpi4py, PMI_SIZE=2)
