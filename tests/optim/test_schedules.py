import math
import warnings

import numpy as np
import pytest
from oracles import assert_same, raises_here, traces_of

import jitgrad as jg
from jitgrad import optim

# `make(name, ...)` builds the schedule of either library.
SCHEDULES = [
    lambda make: make("StepLR", 3, 0.5),
    lambda make: make("MultiStepLR", [2, 7, 7], 0.3),
    lambda make: make("ExponentialLR", 0.9),
    lambda make: make("LinearLR"),
    lambda make: make("LinearLR", 1.0, 0.0, 9),
    lambda make: make("ConstantLR"),
    lambda make: make("PolynomialLR", 8, 2.0),
    lambda make: make("CosineAnnealingLR", 8, 0.01),
    lambda make: make("CosineAnnealingWarmRestarts", 5),
    lambda make: make("CosineAnnealingWarmRestarts", 1, 2, 0.01),
    lambda make: make("OneCycleLR", 0.7, 12, cycle_momentum=False),
    lambda make: make("OneCycleLR", 0.7, 12, pct_start=0.5, anneal_strategy="linear", cycle_momentum=False),
    lambda make: make("LambdaLR", lambda step: (step + 1) ** -0.5),
    lambda make: make("SequentialLR", [make("LinearLR", 0.1, 1.0, 3), make("CosineAnnealingLR", 9)], [3]),
    lambda make: make("ChainedScheduler", [make("ConstantLR"), make("ExponentialLR", 0.8)]),
]


def rates_of(schedules, transform, count=12):
    variables = [jg.Variable(0.0) for _ in schedules]
    optimizer = optim.SGD([{"params": v, "schedule": x} for v, x in zip(variables, schedules)], lr=0.5)
    step = transform(lambda: optimizer.apply_gradients([(-1.0, v.assign(0)) for v in variables]))
    rates = []
    for _ in range(count):
        announced = optimizer.get_last_lr()
        step()
        rates.append([v.item() for v in variables])
        assert_same(rates[-1], announced)
    return np.transpose(rates)


def test_schedules_match_pytorch(torch, transform):

    def expected(build):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)

        def make(name, *args, **options):
            first = () if name == "ChainedScheduler" else (optimizer,)
            return getattr(torch.optim.lr_scheduler, name)(*first, *args, **options)

        scheduler = build(make)
        for _ in range(12):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step(), scheduler.step()

    ours = [build(lambda name, *args, **options: getattr(optim, name)(*args, **options)) for build in SCHEDULES]
    assert_same(rates_of(ours, transform), np.array([list(expected(build)) for build in SCHEDULES]), 1e-12)


def test_warm_up_functions_and_products(transform):
    schedules = [
        optim.WarmupLR(4),
        optim.WarmupCosineLR(2, 4, eta_min=0.1),
        lambda step: np.where(step < 2, 1, 2),
        (lambda step: step) * optim.WarmupLR(2) * optim.StepLR(4, 0.5),
        optim.ExponentialLR(1e-16),
    ]
    expected = [
        [0.125, 0.25, 0.375, 0.5, 0.5, 0.5],
        [0.25, 0.5, 0.5, 0.3, 0.1, 0.1],
        [0.5, 0.5, 1, 1, 1, 1],
        [0, 0.5, 1, 1.5, 1, 1.25],
        [0.5, 0.5e-16, 0, 0, 0, 0],
    ]
    np.testing.assert_allclose(rates_of(schedules, transform, 6), expected, rtol=1e-12)


def warm_cosine(step):
    if step < 3:
        return float(step) / float(max(1, 3))
    step -= 3
    return max(0.0, 0.5 * (1.0 + math.cos(math.pi * step / 7)))


@pytest.mark.parametrize(
    "factor",
    [
        warm_cosine,
        lambda step: 1 / float(2 ** (9 * step)) ** 0.01,
        lambda step: min(8**step, 100) / 100 + 1 / (1 + math.log(8**step)),
        lambda step: 1 / math.sqrt(max(step, 4)),
        lambda step: min((step + 1) ** -0.5, (step + 1) * 4**-1.5),
        lambda step: 0.5 ** int(step / 4) if step % 2 else 10 ** -(step // 3),
        lambda step: [1.0, 0.5, 0.2][step % 3] * 0.5 ** math.floor(step / 5),
    ],
)
def test_a_function_of_the_step_may_be_plain_python(factor):
    v = jg.Variable(0.0)
    optimizer = optim.SGD([v], lr=1, schedule=factor)
    step = optimizer.minimize(lambda: -v, backend="numpy")
    traces = traces_of(step)
    for i in range(24):
        assert optimizer.get_last_lr() == pytest.approx([factor(i)], 1e-12)
        v.assign(0), step()
        assert v.item() == pytest.approx(factor(i), 1e-12)
    assert len(traces) <= 3


def test_a_schedule_needs_one_trace_and_follows_changes(backend):
    v = jg.Variable(0.0)
    optimizer = optim.SGD([v], lr=1, schedule=optim.ExponentialLR(0.5))
    step = optimizer.minimize(lambda: -v, backend=backend)
    program = step.program()
    step(), step()
    optimizer.lr, optimizer.schedule_position = 16, 1
    step()
    assert (v.item(), optimizer.schedule_position, step.program() is program) == (9.5, 2, True)
    optimizer.schedule.gamma = 2.0
    step()
    optimizer.schedule = None
    step()
    assert v.item() == 9.5 + 64 + 16


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda: optim.StepLR(optim.SGD(), step_size=3), TypeError, "optimizer.schedule = StepLR"),
        (lambda: optim.StepLR(0), ValueError, "step_size"),
        (lambda: optim.WarmupCosineLR(10, 10), ValueError, "total_steps"),
        (lambda: optim.SequentialLR([optim.WarmupLR(1)], [3]), ValueError, "one more"),
        (lambda: optim.SequentialLR([optim.WarmupLR(1)] * 3, [3, 2]), ValueError, "order"),
        (lambda: optim.SGD(schedule="cosine"), TypeError, "function of the step"),
        (lambda: optim.SGD(schedule=lambda step: np.ones(2)).get_last_lr(), ValueError, "one number"),
    ],
)
def test_a_bad_schedule_is_an_error(misuse, kind, message):
    with raises_here(kind, message):
        misuse()


def test_a_chain_that_pytorch_computes_otherwise_warns_and_a_product_does_not():
    parts = optim.ExponentialLR(0.5), optim.CosineAnnealingLR(4, eta_min=0.1)
    with pytest.warns(UserWarning, match=r"another curve.*write a \* b"):
        chain = optim.ChainedScheduler(parts)
    with warnings.catch_warnings(action="error"):
        assert chain(2) == (parts[0] * parts[1])(2) == pytest.approx(0.175)


def test_one_cycle_refuses_to_cycle_the_momentum():
    with raises_here(ValueError, "cycle_momentum=False"):
        optim.OneCycleLR(0.1, 100)
