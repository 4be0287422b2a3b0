import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, optim

SETTINGS = {
    "SGD": [
        {},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True, "maximize": True},
    ],
    "Adam": [
        {"betas": (0.0, 0.9), "eps": 1e-3},
        {"betas": (0.8, 0.5), "amsgrad": True, "weight_decay": 0.1, "maximize": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    "AdamW": [{}, {"weight_decay": 0.3, "amsgrad": True, "maximize": True}],
    "RMSprop": [{}, {"alpha": 0.8, "centered": True, "momentum": 0.7, "weight_decay": 0.1, "maximize": True}],
    "Adagrad": [{}, {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "weight_decay": 0.1, "maximize": True}],
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_every_option_matches_pytorch(torch, transform, name, dtype, tolerance):
    start = normal(3, 5, dtype=dtype)
    ours = [jg.Variable(start) for _ in SETTINGS[name]]
    theirs = [torch.tensor(start, requires_grad=True) for _ in ours]
    optimizers = [getattr(optim, name)([v], **options) for v, options in zip(ours, SETTINGS[name])]
    references = [getattr(torch.optim, name)([v], **options) for v, options in zip(theirs, SETTINGS[name])]

    @transform
    def step(x):
        for v, optimizer in zip(ours, optimizers):
            optimizer.apply_gradients([(x * v, v)])

    for number in range(7):
        x = normal(3, 5, dtype=dtype, seed=number)
        step(x)
        for v, optimizer, reference in zip(theirs, optimizers, references):
            v.grad = torch.tensor(x) * v.detach()
            reference.step()
            if number == 2:
                optimizer.lr = reference.param_groups[0]["lr"] = 0.05
    assert_same([v.numpy() for v in ours], [v.detach().numpy() for v in theirs], tolerance)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_variable_counts_only_its_own_updates(torch, backend, accumulate):
    ours = [jg.Variable(normal(3, seed=i)) for i in range(3)]
    theirs = [torch.tensor(v.numpy(), requires_grad=True) for v in ours]
    optimizer, reference = optim.AdamW(ours, lr=0.1, accumulate=accumulate), torch.optim.AdamW(theirs, lr=0.1)
    step = optimizer.minimize(lambda used: sum((ours[i] ** 2).sum() for i in used), backend=backend)
    for number, used in enumerate([(0, 1), (0, 1), (0,), (0,), (0, 1), (2,), (2,), (0, 1), (0, 1), (0,)], 1):
        step(used)
        (sum((theirs[i] ** 2).sum() for i in used) / accumulate).backward()
        if number % accumulate == 0:
            reference.step()
            reference.zero_grad()
        assert_same([v.numpy() for v in ours], [v.detach().numpy() for v in theirs], 1e-12)


def test_variables_that_move_together_share_their_scalars():
    def scalars(count):
        variables = [jg.Variable(normal(3)) for _ in range(count)]
        step = optim.AdamW(variables).minimize(lambda: sum(v.sum() for v in variables), backend="numpy")
        return sum(not buffer.shape for buffer in step.program().of_kind("variable")), step.program().details().count(
            "= expm1"
        )

    assert scalars(20) == scalars(2)


@pytest.mark.parametrize(
    "options", [{}, {"schedule": optim.WarmupCosineLR(2, 9), "clip_value": 1.0}, {"accumulate": 2}], ids="-".join
)
@pytest.mark.parametrize("name", SETTINGS)
def test_the_update_stays_in_the_gradients_matmul(name, options):
    weights = jg.Variable(normal(20, 30))
    optimizer = getattr(optim, name)([weights], **SETTINGS[name][1], **options)
    step = optimizer.minimize(lambda x: np.tanh(x @ weights).sum(), backend="numpy")
    program = step.program(normal(8, 20))
    assert not [x for x in program.of_kind("temporary") if np.prod(x.shape) == weights.size]


def test_a_module_trains_its_unfrozen_and_tied_parameters_once(backend):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight, model[0].bias.trainable = model[0].weight, False
    x = normal(4, 2, dtype="float32")

    def loss(model):
        return model(x).sum()

    for given, jac in [(model, None), (model.named_parameters(), None), (model, lambda: jg.grad(loss)(model))]:
        before, gradients = model.state_dict(), jg.grad(loss)(model)
        optim.SGD(given, lr=0.1).minimize(lambda: loss(model), jac, backend=backend)()
        for name, variable in model.named_parameters():
            assert_same(variable.numpy(), before[name] - 0.1 * gradients.get(name, 0))
