"""Whatever goes wrong on one rank, the job ends and says why."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from distributed.jobs import attempt, succeed
from distributed.models import assert_alike, bits, examples, loss_of, network
from isolation import isolated

import jitgrad as jg
from jitgrad import distributed, nn, optim
from jitgrad.distributed import DataParallel


def fail(fault):
    rank, model = distributed.rank(), network(seed=0)
    optimizer = DataParallel(optim.SGD(model, lr=0.1), overlap=fault == "raise")
    step = optimizer.minimize(loss_of(model), backend="cpu" if fault == "label" else "numpy")
    for i in range(4):
        x, y = examples(6)
        if (rank, i) == (1, 2):
            match fault:
                case "raise":
                    raise KeyError("no such shard")
                case "label":
                    y[0] = 7
                case "exit":
                    sys.exit(0)
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
        step(x, y)
    print("finished")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "rank 1 of 2 raised KeyError: 'no such shard'"),
        ("label", "rank 1 of 2 raised IndexError"),
        ("exit", "rank 0 is taking a step, but rank 1 has exited"),
        ("kill", "signal 9"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job(fault, message):
    status, output = attempt(2, fail, fault)
    assert status != 0 and message in output and "finished" not in output, output


def fail_early(fault):
    if "1" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")):
        raise FileNotFoundError("no data") if fault == "raise" else SystemExit(3)
    distributed.size()


def test_a_rank_that_raises_before_mpi_starts_ends_the_job():
    status, output = attempt(2, fail_early, "raise")
    assert status != 0 and "a rank raised FileNotFoundError: no data" in output, output


def test_a_rank_that_never_starts_mpi_is_not_awaited_for_ever():
    assert attempt(2, fail_early, "exit", JITGRAD_MPI_START_SECONDS="1.5")[0] != 0


def differing(message):
    return pytest.raises(RuntimeError, match=message)


def disagree():
    """Each error reaches all the ranks at one point, so they can go on to the next case."""
    rank, (x, y) = distributed.rank(), examples(8)

    def trainer(**options):
        model = network(seed=0)
        optimizer = DataParallel(optim.SGD(model, lr=0.1), **options)
        return model, optimizer, optimizer.minimize(loss_of(model), backend="numpy")

    with differing(r"rank 0 has float32\[2, 3\] as Variable 0, but rank 1 has float32\[3, 2\]"):
        DataParallel(optim.SGD(nn.Linear(3 - rank, 2 + rank)))

    with differing("rank 0 lists 'a.weight' where rank 1 lists 'b.weight'"):
        DataParallel(optim.SGD(nn.ModuleDict({name: nn.Linear(2, 2) for name in ("ab", "ba")[rank]})))

    for options in ({}, {"overlap": True, "bucket_bytes": 1}):
        model, optimizer, step = trainer(**options)
        step(x, y)
        before, optimizer.lr = bits(model), 0.1 + rank
        with differing(r"rank 0 has the rates \[0.1\], but rank 1 has the rates \[1.1\]"):
            step(x, y)
        assert bits(model) == before
        optimizer.lr = 0.1
        step(x, y)
        model[0].requires_grad_(rank == 0)
        with differing("as Variable 0"):
            step(x, y)
        assert_alike(bits(model))

    model, optimizer, step = trainer()
    optimizer.schedule_position = rank
    with differing("the optimizer's state differs"):
        step(x, y)

    model, optimizer = network(seed=rank), DataParallel(optim.SGD(lr=0.1))
    with differing("from different weights"):
        optimizer.apply_gradients(optimizer.compute_gradients(loss_of(model), x, y))

    model, optimizer, _ = trainer()
    with differing("give every rank all of it"):
        jg.fit(model, loss_of(model), optimizer, (x[rank::2], y[rank::2]), backend="numpy")
    many = examples(1000)
    many[0][501] += rank
    with differing("give every rank all of it"):
        jg.fit(model, loss_of(model), optimizer, many, backend="numpy")
    with differing("rank 0 has batch_size=2, but rank 1 has batch_size=3"):
        jg.fit(model, loss_of(model), optimizer, (x, y), batch_size=2 + rank, backend="numpy")
    with pytest.raises(FileNotFoundError):
        distributed.load("no such file")


def swallow_a_late_failure():
    """Rank 1's check fails after the all-reduce, so only rank 0 updates."""
    variable, table = jg.Variable(0.0), np.zeros(2)
    optimizer = DataParallel(optim.SGD([variable], lr=0.1))

    def step(index):
        optimizer.apply_gradients([(1.0, variable)])
        return np.take(table + variable, index + (variable > 1))

    compiled = jg.jit(step, "numpy")
    with contextlib.suppress(IndexError):
        compiled(np.int64(5 * distributed.rank()))
    with differing("rank 0 has made 1 updates, but rank 1 has made 0"):
        compiled(np.int64(0))


def all_disagreements():
    disagree()
    swallow_a_late_failure()


def test_ranks_that_differ_all_get_an_error():
    succeed(2, all_disagreements)


def ask_size():
    with pytest.raises(jg.BackendError) as caught:
        distributed.size()
    print(caught.value)


def test_the_launcher_of_another_mpi_is_an_error():
    pytest.importorskip("mpi4py")
    assert "2 ranks were started, but MPI sees only this one" in isolated(ask_size, SLURM_STEP_NUM_TASKS=2)


def test_tasks_that_never_ask_for_ranks_keep_pythons_own_exception_hook():
    code = "import sys, jitgrad as jg; hook = sys.excepthook; jg.distributed; "
    code += "assert hook is sys.__excepthook__ is not sys.excepthook"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"SLURM_STEP_NUM_TASKS": "2"}, check=True)
