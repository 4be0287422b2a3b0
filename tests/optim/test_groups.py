import itertools

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import optim


def test_groups_and_changes_to_them_match_pytorch(torch, backend):
    ours = [jg.Variable(normal(3, seed=i)) for i in range(3)]
    theirs = [torch.tensor(v.numpy(), requires_grad=True) for v in ours]
    optimizer, reference = (
        module.AdamW(iter([{"params": iter(vs[:1])}, {"params": vs[1], "lr": 0.02, "weight_decay": 0}]), lr=0.1)
        for module, vs in [(optim, ours), (torch.optim, theirs)]
    )
    step = optimizer.minimize(lambda: sum((v**2).sum() for v in ours), backend=backend)
    changes = [
        lambda o, vs: None,
        lambda o, vs: o.param_groups[1].update(lr=o.param_groups[1]["lr"] * 3),
        lambda o, vs: o.param_groups[0].update(betas=(0.5, 0.7)),
        lambda o, vs: o.param_groups[1].update(weight_decay=0.5),
        lambda o, vs: o.add_param_group({"params": vs[2:], "eps": 0.1, "name": "head"}),
        lambda o, vs: None,
    ]
    programs = []
    for change in changes:
        change(optimizer, ours), change(reference, theirs)
        programs.append(step.program())
        step()
        for v in theirs:
            v.grad = 2 * v.detach()
        reference.step()
    assert_same([v.numpy() for v in ours], [v.detach().numpy() for v in theirs], 1e-12)
    assert [a is b for a, b in itertools.pairwise(programs)] == [True, False, False, False, True]
    for group, expected in zip(optimizer.param_groups, reference.param_groups):
        assert all(group[key] == expected[key] for key in group.keys() - {"params", "schedule"})


def test_a_setting_of_the_optimizer_holds_for_every_group(backend):
    a, b = jg.Variable(1.0), jg.Variable(1.0)
    optimizer = optim.SGD([{"params": a}, {"params": b, "lr": 3, "maximize": True}], lr=1)
    step = optimizer.minimize(lambda: a + b, backend=backend)
    step()
    optimizer.lr, optimizer.maximize = 2, False
    step()
    assert (a.item(), b.item(), optimizer.lr) == (-2, 2, 2)


def test_a_nest_with_the_key_params_is_not_a_group():
    a, b = jg.Variable(1.0), jg.Variable(1.0)
    assert len(optim.SGD([{"params": a, "others": [b]}]).variables) == 2


class Lion(optim.Optimizer):
    def __init__(self, variables=None, lr=0.1, beta=0.9, **common):
        super().__init__(variables, lr, **common)
        self.beta = beta

    def update(self, variable, gradient, lr):
        mean = self.slot(variable, "exp_avg")
        mean.assign(optim.flushed(self.beta * mean + (1 - self.beta) * gradient))
        variable -= lr.astype(variable.dtype) * np.sign(mean)


def test_an_optimizer_of_the_users_gets_every_feature(backend):
    def made():
        a, b = jg.Variable(0.0), jg.Variable(0.0)
        groups = [{"params": a}, {"params": b, "beta": 0, "lr": 2}]
        optimizer = Lion(groups, lr=1, accumulate=2, clip_value=1, schedule=optim.ExponentialLR(0.5))
        return a, b, optimizer, optimizer.minimize(lambda x: x * (a + b), backend=backend)

    a, b, optimizer, step = made()
    step(1.0), step(1.0), step(-100.0)
    c, d, resumed, later = made()
    c.assign(a), d.assign(b), resumed.load_state_dict(optimizer.state_dict())
    later(1.0)
    assert (c.item(), d.item(), resumed.beta) == (-0.5, -1, 0.9)
    assert_same(resumed.state_dict()["state.0.exp_avg"], -0.01)


def test_the_signatures_of_a_users_optimizer_do_not_spoil_each_other():
    v = jg.Variable(np.ones(2))
    step = Lion(accumulate=2).minimize(lambda x: (x * v).sum(), backend="numpy")
    program = step.program(1.0)
    step(1.0), step(np.ones(2))
    assert step.program(1.0) is program


A, B = jg.Variable(1.0), jg.Variable(2.0)


def grouped():
    return optim.Adam([{"params": A}, {"params": B, "lr": 1}])


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda: optim.Adam([{"params": A, "momentum": 0.9}]), ValueError, "'momentum' is not an option"),
        (lambda: optim.Adam([{"params": A, "clip_norm": 1}]), ValueError, "'clip_norm' is not an option"),
        (lambda: Lion([{"params": A, "bta": 0}]).minimize(lambda: A * 1)(), ValueError, "'bta'.*beta"),
        (lambda: optim.Adam([{"params": A, "eps": -1}]), ValueError, "eps"),
        (lambda: optim.Adam([{"params": [A, B]}, {"params": B}]), ValueError, "earlier group"),
        (lambda: grouped().param_groups[0].update(weight_decy=1), ValueError, "weight_decy"),
        (lambda: grouped().param_groups[0].update(betas=0.9), ValueError, "two numbers"),
        (lambda: grouped().param_groups[0].update(params=[B]), TypeError, "add_param_group"),
        (lambda: grouped().param_groups[0].update(lr="1"), TypeError, "lr"),
        (lambda: grouped().lr, ValueError, "own rate"),
        (lambda: grouped().add_param_group([A]), TypeError, "dict"),
        (lambda: grouped().apply_gradients([(1.0, jg.Variable(1.0))]), ValueError, "none of the parameter groups"),
        (lambda: optim.Adam().add_param_group({"params": A}), ValueError, "no variables"),
        (lambda: setattr(grouped(), "weight_decay", -1), ValueError, "weight_decay"),
    ],
)
def test_misuse_of_groups_is_an_error(misuse, kind, message):
    with raises_here(kind, message):
        misuse()


def test_groups_keep_their_options_when_a_subclass_sets_its_defaults():
    class Shrink(optim.Optimizer):
        def __init__(self, variables, factor=0.25):
            super().__init__(variables)
            self.factor = factor

        def update(self, variable, gradient, lr):
            variable *= self.factor

    a, b = jg.Variable(1.0), jg.Variable(1.0)
    optimizer = Shrink([{"params": [a]}, {"params": [b], "factor": 0.5}])
    step = optimizer.minimize(lambda: a * b, backend="numpy")
    step()
    assert (a.numpy(), b.numpy()) == (0.25, 0.5)
    optimizer.factor = 4
    step()
    assert (a.numpy(), b.numpy()) == (1, 2)
