import numpy as np
import pytest
from oracles import raises_here, traces_of

import jitgrad as jg
from jitgrad import optim

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")  # PyTorch's optimizers take no steps here

FIGURES = [5, 4, 4, 3.9999, 4.5, np.nan, 3, 3.2, 3.3, 2.95, 6, 7, 7, 6.9, 7, -1, -1, -1, -1, -1, -1, -1]


def both(torch):
    """Optimizers with two groups."""
    ours = optim.SGD([{"params": jg.Variable(0.0)}, {"params": jg.Variable(0.0), "lr": 2}], lr=0.5)
    theirs = torch.optim.SGD([{"params": torch.zeros(1)}, {"params": torch.zeros(1), "lr": 2}], lr=0.5)
    return ours, theirs


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "factor": 0.5, "cooldown": 2, "min_lr": [0.1, 0.01]},
        {"patience": 2, "mode": "max", "threshold": 0.3},
        {"patience": 1, "threshold_mode": "abs", "threshold": 0.1, "eps": 0.01},
        {"patience": 1, "threshold_mode": "abs", "mode": "max", "min_lr": 1},
    ],
)
def test_plateaus_match_pytorch_across_checkpoints(torch, tmp_path, options):
    ours, theirs = both(torch)
    scheduler = optim.ReduceLROnPlateau(ours, **options)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, **options)
    for epoch, figure in enumerate(FIGURES):
        scheduler.step(np.float64(figure)), reference.step(figure)
        assert scheduler.get_last_lr() == rates(theirs)
        if epoch % 4 == 0:
            jg.save(tmp_path / "run", [ours, scheduler])
            ours = both(torch)[0]
            jg.load(tmp_path / "run", into=[ours, scheduler := optim.ReduceLROnPlateau(ours, **options)])


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("StepLR", (3, 0.5)),
        ("MultiStepLR", ([2, 7],)),
        ("LinearLR", (1.0, 0.0, 5)),
        ("CosineAnnealingLR", (4,)),
        ("CosineAnnealingLR", (8, 0.01)),
        ("CosineAnnealingWarmRestarts", (2, 2)),
        ("LambdaLR", (lambda epoch: epoch / 3 if epoch < 3 else 1,)),
    ],
)
def test_a_schedule_by_epoch_matches_pytorch_across_a_checkpoint(torch, tmp_path, name, args):
    ours, theirs = both(torch)
    scheduler = optim.ByEpoch(ours, getattr(optim, name)(*args))
    reference = getattr(torch.optim.lr_scheduler, name)(theirs, *args)
    for epoch in range(12):
        assert rates(ours) == pytest.approx(rates(theirs), 1e-12, 1e-15)
        scheduler.step(), reference.step()
        if epoch == 3:
            jg.save(tmp_path / "run", [ours, scheduler])
            ours = both(torch)[0]
            jg.load(tmp_path / "run", into=[ours, scheduler := optim.ByEpoch(ours, scheduler.schedule)])


def test_two_schedulers_work_together_as_in_pytorch(torch):
    ours, theirs = both(torch)
    library = torch.optim.lr_scheduler
    decays = optim.ByEpoch(ours, optim.ExponentialLR(0.9)), library.ExponentialLR(theirs, 0.9)
    plateaus = optim.ReduceLROnPlateau(ours, patience=2), library.ReduceLROnPlateau(theirs, patience=2)
    for figure in FIGURES:
        for decay, plateau in zip(decays, plateaus):
            decay.step(), plateau.step(figure)
        assert rates(ours) == pytest.approx(rates(theirs), 1e-12)


def test_a_compiled_step_follows_with_no_new_trace_and_keeps_its_own_schedule(backend):
    v = jg.Variable(0.0)
    optimizer = optim.SGD([v], lr=8, schedule=optim.WarmupLR(2))
    scheduler, step = optim.ByEpoch(optimizer, optim.StepLR(1, 0.5)), optimizer.minimize(lambda: -v, backend=backend)
    traces = traces_of(step)
    for _ in range(3):
        step(), step(), scheduler.step()
    assert (v.item(), len(traces)) == (4 + 8 + 4 + 4 + 2 + 2, 1)


def fitted(epochs, **options):
    """A weight that grows by the rate in each epoch, and is best at 3.2."""
    weight = jg.Variable(0.0)
    optimizer = optim.SGD([weight], lr=1.0)
    schedulers = optim.ReduceLROnPlateau(optimizer, patience=1, factor=0.5), optim.ByEpoch(optimizer, optim.StepLR(6))
    options |= {"validation": [3.2], "epochs": epochs, "scheduler": schedulers, "backend": "numpy"}
    return jg.fit(weight, lambda x: abs(weight - x).mean(), optimizer, [100.0], **options)


def test_fit_steps_its_schedulers_after_each_epoch_and_resumes_them(tmp_path):
    history = fitted(9)
    assert np.diff(history["loss"]) == pytest.approx([-1, -1, -1, -1, -1, -0.5, -0.05, -0.025])
    assert np.diff(fitted(8, monitor="loss")["loss"]) == pytest.approx([-1] * 6 + [-0.1])
    fitted(4, checkpoint=tmp_path / "run")
    assert fitted(9, checkpoint=tmp_path / "run") == history


def fit_with(make, **options):
    v = jg.Variable(0.0)
    optimizer = optim.SGD([v])
    jg.fit(v, lambda x: v * x.sum(), optimizer, [1.0], scheduler=make(optimizer), backend="numpy", **options)


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda: optim.StepLR(optim.SGD(), 3), TypeError, r"optim.ByEpoch\(optimizer, StepLR"),
        (lambda: optim.StepLR(3).step(), AttributeError, "optim.ByEpoch"),
        (lambda: optim.ByEpoch(optim.StepLR(3), optim.SGD()), TypeError, "takes the optimizer first"),
        (lambda: optim.ReduceLROnPlateau(optim.SGD(), "low"), ValueError, "mode must be"),
        (lambda: optim.ReduceLROnPlateau(optim.SGD(), factor=1), ValueError, "factor"),
        (lambda: optim.ReduceLROnPlateau(optim.SGD(), min_lr=[0, 0]), ValueError, "2 rates for 1"),
        (lambda: optim.ReduceLROnPlateau(optim.SGD()).step([1.0, 2.0]), TypeError, "one number"),
        (lambda: optim.ReduceLROnPlateau(optim.SGD()).load_state_dict({}), ValueError, "needs the keys"),
        (jg.jit(optim.ByEpoch(optim.SGD(), optim.StepLR(3)).step, "numpy"), jg.TraceError, "between steps"),
        (lambda: fit_with(lambda _: optim.StepLR(3)), TypeError, "scheduler must be optim.ByEpoch"),
        (lambda: fit_with(lambda _: optim.ReduceLROnPlateau(optim.SGD())), ValueError, "another optimizer"),
        (lambda: fit_with(lambda x: optim.ReduceLROnPlateau(x, "max")), ValueError, "fit monitors loss"),
        (lambda: fit_with(optim.ReduceLROnPlateau, mode="max"), ValueError, "the same mode"),
        (lambda: fit_with(optim.ReduceLROnPlateau, monitor="f1", mode="min"), ValueError, "the figures are loss"),
    ],
)
def test_a_misuse_is_named(misuse, kind, message):
    with raises_here(kind, message):
        misuse()
