import copy
import functools
import pickle

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, traces_of

import jitgrad as jg
from jitgrad import nn, optim

X = normal(5, 3, dtype=np.float32)


def network(nn):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def test_hooks_replace_inputs_and_outputs_in_pytorchs_order(torch, transform):
    theirs, ours = network(torch.nn), network(nn)
    ours.load_state_dict(theirs.state_dict())
    for model in theirs, ours:
        model[0].register_forward_pre_hook(lambda module, args: args[0] * 2)
        model[0].register_forward_pre_hook(
            lambda module, args, kwargs: ((args[0] + 1,), kwargs), prepend=True, with_kwargs=True
        )
        model[1].register_forward_hook(lambda module, args, y: y + args[0])
        model[1].register_forward_hook(lambda module, args, y: None)
        model[2].register_forward_hook(lambda module, args, kwargs, y: y * module.bias, with_kwargs=True)
        model[2].register_forward_hook(lambda module, args, y: y**2, prepend=True)
    (value := theirs(torch.tensor(X)).sum()).backward()
    expected = value.detach().numpy(), {name: x.grad.numpy() for name, x in theirs.named_parameters()}
    assert_same(transform(lambda x: jg.value_and_grad(lambda model: model(x).sum())(ours))(X), expected, 1e-5)
    assert_same(ours(X).sum(), expected[0], 1e-5)


def keep(store, module, args, output):
    store["hidden"] = output


class Keeper:
    def __init__(self, store):
        self.store = store

    def __call__(self, module, args, output):
        self.store["hidden"] = output


KEEPERS = {
    "closure": lambda store: lambda module, args, output: store.update(hidden=output),
    "partial": lambda store: functools.partial(keep, store),
    "object": Keeper,
    "method": lambda store: Keeper(store).__call__,
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_what_a_hook_stores_is_stored_by_every_compiled_call(keeper):
    model, store = network(nn), {}
    model[1].register_forward_hook(KEEPERS[keeper](store))
    predict = jg.jit(model, "numpy")
    traces = traces_of(predict)
    for x in X, 2 * X, 3 * X, 4 * X:
        predict(x)
        assert_same(store["hidden"], np.tanh(model[0](x)), 1e-5)
    assert len(traces) == 1


class Wrapper(nn.Module):
    def __init__(self):
        self.body = network(nn)

    def forward(self, x):
        return self.body(x)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.body[2]])
def test_compiled_code_follows_hooks_that_come_change_and_go(backend, part):
    model, gain = Wrapper(), [2]
    predict, plain = jg.jit(model, backend), model(X)
    traces = traces_of(predict)
    predict(X), predict(X)
    with part(model).register_forward_hook(lambda module, args, y: y * gain[0]) as handle:
        assert_same(predict(X), plain * 2, 1e-5)
        gain[0] = 3
        assert_same(predict(X), plain * 3, 1e-5)
        with part(model).register_forward_hook(lambda module, args, y: -y):
            assert_same(predict(X), plain * -3, 1e-5)
    handle.remove()
    assert_same(predict(X), plain, 1e-5)
    assert len(traces) == 4


@pytest.mark.parametrize("is_temporary", [False, True])
def test_a_loss_on_hooked_features_trains_as_one_written_out(is_temporary):
    model, features = network(nn), []
    twin = copy.deepcopy(model)

    def watch():
        return model[1].register_forward_hook(lambda module, args, y: features.append(y))

    def loss(x):
        handle = watch() if is_temporary else None
        value = model(x).sum() + (features.pop() ** 2).sum()
        if handle:
            handle.remove()
        return value

    if not is_temporary:
        watch()
    hooked = optim.SGD(model, 0.1).minimize(loss, backend="numpy")
    written = optim.SGD(twin, 0.1).minimize(lambda x: twin(x).sum() + (twin[:2](x) ** 2).sum(), backend="numpy")
    traces = traces_of(hooked)
    assert_same([hooked(X) for _ in range(3)], [written(X) for _ in range(3)], 1e-5)
    assert len(traces) == 1


def test_a_hook_inside_a_layer_of_ours_keeps_plain_arrays():
    layer, store = nn.TransformerEncoderLayer(3, 1, 8).eval(), {}
    layer.linear1.register_forward_hook(Keeper(store))
    layer(X)
    assert type(store["hidden"]) is np.ndarray and store["hidden"].shape == (5, 8)


class Negation(nn.Module):
    def forward(self, module, args, output):
        return -output


def test_copies_keep_hooks_which_are_no_part_of_the_model():
    model = nn.Tanh()
    model.register_forward_hook(Negation())
    assert list(model.children()) == []
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(other(X), -np.tanh(X))


def test_a_bad_hook_is_named():
    with raises_here(TypeError, "a hook must be a function"):
        nn.Tanh().register_forward_hook(None)
    model = nn.Tanh()
    model.register_forward_pre_hook(lambda module, args, kwargs: args, with_kwargs=True)
    with raises_here(TypeError, r"a pair \(args, kwargs\)"):
        model(X)
