"""`fit` and checkpoints on real ranks."""

import os
import signal
import warnings

import numpy as np
from distributed.jobs import attempt, succeed
from distributed.models import assert_alike, assert_close, bits, examples, loss_of, network, noisy_network

import jitgrad as jg
from jitgrad import distributed, nn, optim
from jitgrad.distributed import DataParallel


def fitted(wrap, seed, count, accumulate=1, **options):
    model = network(seed)

    def loss(x, y):
        logits = model(x)
        return nn.cross_entropy(logits, y), {"accuracy": logits.argmax(1) == y}

    optimizer = wrap(optim.SGD(lr=0.3, momentum=0.9, accumulate=accumulate))
    options = {"epochs": 3, "batch_size": 8, "validation": examples(9, seed=1), "backend": "numpy"} | options
    return model, jg.fit(model, loss, optimizer, examples(count), **options)


def match_one_process(folder):
    rank = distributed.rank()
    cases = [
        {"count": 17},  # the last batch leaves ranks with no rows
        {"count": 21, "accumulate": 2, "shuffle": False},
        {"count": 7, "batch_size": 2, "drop_last": True},
        {"count": 16, "epochs": 40, "patience": 2},
    ]
    for case in cases:
        model, history = fitted(DataParallel, rank, **case)
        expected, wanted = fitted(lambda optimizer: optimizer, 0, **case)
        assert_close(model, expected)
        np.testing.assert_allclose(list(history.values()), list(wanted.values()), rtol=1e-9)
        assert history.best_epoch == wanted.best_epoch and history.epochs < 40
        assert_alike((bits(model), dict(history)))

    def trained(wrap, batches):
        weights = jg.Variable(np.ones(4))
        optimizer = wrap(optim.SGD([weights], lr=0.1))
        options = {"epochs": 3, "scheduler": optim.ByEpoch(optimizer, optim.StepLR(1)), "backend": "numpy"}
        return *jg.fit(weights, lambda x: ((x @ weights) ** 2).mean(), optimizer, batches, **options)[
            "loss"
        ], *weights.numpy()

    x = examples(12)[0]
    own = trained(DataParallel, lambda epoch: np.split(x[rank::3], 2))
    np.testing.assert_allclose(own, trained(lambda optimizer: optimizer, lambda epoch: np.split(x, 2)))

    variable = jg.Variable(np.ones(4))
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer, drift = DataParallel(optim.SGD([variable])), lambda _: variable.assign(rank)
        options = {"epochs": 2, "callback": drift, "backend": "numpy"}
        jg.fit(variable, lambda x: (x @ variable).mean(), optimizer, examples(8)[0], **options)
    assert ["drifted apart" in str(x.message) for x in caught] == [True] * (rank == 0)

    path = f"{folder}/{rank}.safetensors"
    history = fitted(DataParallel, 0, 8, callback=lambda history: rank == 1, checkpoint=path, progress=True)[1]
    assert history.epochs == 1


def test_fit_matches_one_process_and_reports_from_one_rank(tmp_path):
    output = succeed(3, match_one_process, str(tmp_path))
    assert output.count("epoch 1/3:   0%") == 1
    assert os.listdir(tmp_path) == ["0.safetensors"]
    assert fitted(DataParallel, 0, 8, checkpoint=tmp_path / "0.safetensors")[1].epochs == 3  # alone, it goes on


def noisy_run(path, killed_after=None):
    """Each epoch has three batches, the last of three rows, so some end with gradients accumulated."""
    model = noisy_network(seed=0)
    optimizer = DataParallel(optim.Adam(model, lr=0.01, accumulate=2))
    epochs = []

    def callback(history):
        epochs.append(history.epochs)
        if history.epochs == killed_after and distributed.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"validation": examples(5, seed=1), "checkpoint": path, "callback": callback, "backend": "numpy"}
    history = jg.fit(model, loss_of(model), optimizer, examples(19), epochs=5, batch_size=8, **options)
    assert_alike(bits(model))
    return epochs, (bits(model, optimizer, jg.random), dict(history))


def own_loop(path, steps, resume):
    model = noisy_network(seed=0)
    optimizer = DataParallel(optim.Adam(model, lr=0.01, accumulate=2))
    state = {"model": model, "optimizer": optimizer, "random": jg.random}
    start = distributed.load(path, state)["step"] if resume else 0
    step = optimizer.minimize(loss_of(model), backend="numpy")
    for i in range(start, steps):
        step(*examples(4, seed=(i, distributed.rank())))
    distributed.save(path, {**state, "step": steps})
    return bits(*state.values())


def resume(path):
    epochs, resumed = noisy_run(path)
    assert epochs == [4, 5]
    assert resumed == noisy_run(None)[1]

    whole = own_loop(path, 6, resume=False)
    own_loop(path, 3, resume=False)
    assert own_loop(path, 6, resume=True) == whole


def test_a_killed_job_resumes_bit_for_bit(tmp_path):
    path = str(tmp_path / "run.safetensors")
    assert attempt(2, noisy_run, path, 4)[0] != 0
    succeed(2, resume, path)
