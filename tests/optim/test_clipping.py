import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import optim


@pytest.mark.parametrize("order", [2, 1, np.inf])
def test_clipping_by_norm_matches_pytorch(torch, transform, order):
    a, b = jg.Variable(normal(3, 4, dtype="float32")), jg.Variable(normal(5, dtype="float32"))

    @transform
    def clipped(limit):
        pairs, norm = optim.clip_grad_norm([(a, a), (b, b), (b, b)], limit, order)
        return [gradient for gradient, _ in pairs], norm

    for limit in (0.5, 100.0):
        theirs = [torch.zeros(v.shape) for v in (a, b)]
        theirs[0].grad, theirs[1].grad = torch.tensor(a.numpy()), torch.tensor(2 * b.numpy())
        norm = torch.nn.utils.clip_grad_norm_(theirs, limit, order)
        assert_same(clipped(limit), ([v.grad.numpy() for v in theirs], norm.item()), 1e-6)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_step_accumulates_clips_and_follows_its_schedule_as_pytorch_does(torch, transform, accumulate):
    ours = [jg.Variable(normal(4, 3)), jg.Variable(normal(3))]
    theirs = [torch.tensor(v.numpy(), requires_grad=True) for v in ours]
    common = {"clip_value": 2.0, "clip_norm": 3.0, "accumulate": accumulate, "schedule": optim.StepLR(2, 0.5)}
    optimizer, reference = optim.AdamW(ours, lr=0.1, **common), torch.optim.AdamW(theirs, lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(reference, 2, 0.5)
    step = transform(optimizer.minimize(lambda x: ((x @ ours[0] + ours[1]) ** 2).sum()))
    for number in range(1, 11):
        x = normal(2, 4, seed=number)
        step(x)
        (((torch.tensor(x) @ theirs[0] + theirs[1]) ** 2).sum() / accumulate).backward()
        if number % accumulate == 0:
            torch.nn.utils.clip_grad_value_(theirs, 2.0)
            assert_same(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(theirs, 3.0).item(), 1e-12)
            reference.step(), scheduler.step(), reference.zero_grad()
        assert_same([v.numpy() for v in ours], [v.detach().numpy() for v in theirs], 1e-12)


def test_accumulation_works_inside_a_native_loop(transform):
    v = jg.Variable(0.0)
    step = optim.SGD([v], lr=1, momentum=0.5, accumulate=2).minimize(lambda x: x * v)
    transform(lambda xs: jg.scan(lambda carry, x: (carry, step(x)), 0.0, xs))(np.array([1.0, 3, 5, 7, 100]))
    assert v.item() == -2 - 7


def test_gradients_are_reduced_after_accumulation_and_before_clipping(backend):
    v = jg.Variable(np.zeros(2))
    optimizer = optim.SGD([v], lr=1, accumulate=2, clip_value=10)
    step = optimizer.minimize(lambda x: (x * v).sum(), backend=backend)
    step(np.array([1.0, 3]))
    optimizer.reduce_gradients = lambda pairs: [(gradient**2, variable) for gradient, variable in pairs]
    step(np.array([3.0, 5]))
    assert v.tolist() == [-4, -10]


def test_accumulated_gradients_cannot_be_dropped():
    optimizer = optim.SGD(accumulate=2)
    optimizer.apply_gradients([(1.0, jg.Variable(0.0))])
    with raises_here(ValueError, "still accumulated"):
        optimizer.accumulate = 1


@pytest.mark.parametrize("options", [{"clip_norm": 0}, {"clip_value": np.nan}, {"accumulate": 0}, {"accumulate": 1.5}])
def test_a_bad_limit_is_an_error(options):
    with raises_here(ValueError, next(iter(options))):
        optim.SGD(**options)
