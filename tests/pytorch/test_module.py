import copy
import dataclasses
import pickle
import random
import subprocess
import sys
from collections import UserDict
from unittest import mock

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, traces_of

import jitgrad as jg

torch = pytest.importorskip("torch")
nn = torch.nn

X = normal(5, 3)


@pytest.fixture
def original(torch, as_module):
    """It has tied, frozen and shared parts, both kinds of buffer, and a plain tensor."""

    def forward(model, x):
        model.calls += 1
        return model.last(model.body(model.again(x) * model.scale + model.shift))

    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    model = as_module(forward, body=body, again=body[0], last=nn.Linear(3, 3), shift=torch.ones(3).double())
    model.last.weight = body[0].weight
    model.last.bias.requires_grad_(False)
    model.register_buffer("scale", torch.rand(3), persistent=False)
    model.register_buffer("calls", torch.tensor(0))
    return model.double()


@pytest.fixture
def exports():
    with mock.patch("torch.export.export", side_effect=torch.export.export) as export:
        yield export


def test_pytorch_is_not_imported_with_jitgrad():
    code = "import sys; from jitgrad import *; assert from_torch and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_names_ties_and_frozen_weights_are_kept(original):
    model = jg.from_torch(original, X)
    assert list(model.state_dict()) == list(original.state_dict())
    for listing in ("named_parameters", "named_buffers", "named_modules"):
        assert dict(getattr(model, listing)()).keys() == dict(getattr(original, listing)()).keys()
    assert model.last.weight is model.body[0].weight and model.again is model.body[0]
    assert not model.last.bias.trainable and original.calls == 0
    assert "Linear, in_features=3" in repr(model)


def test_each_part_follows_its_own_mode(original, assert_alike, transform):
    model = jg.from_torch(original, X)
    for switch in (lambda x: x, lambda x: x.eval(), lambda x: x.train(), lambda x: x.body[1].eval()):
        switch(model), switch(original)
        assert_alike(model, original, X, transform=transform)


def test_a_compiled_call_follows_the_mode_of_a_part(original):
    compiled = jg.jit(model := jg.from_torch(original, X), "numpy")
    for training in (True, False):
        model.body[1].train(training), original.body[1].train(training)
        assert_same(compiled(X), original(torch.tensor(X)).detach().numpy())


def test_a_part_that_the_original_keeps_in_eval_mode_stays_so():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(mode)[1].eval()

    model = jg.from_torch(Frozen(nn.Dropout(), nn.BatchNorm1d(3))).eval().train()
    assert [x.training for x in model] == [True, False]


def test_a_trained_model_loads_back(original, backend):
    model, optimizer = jg.from_torch(original, X), torch.optim.SGD(original.parameters(), 0.1)
    target, before = copy.deepcopy(original), copy.deepcopy(original.state_dict())
    step = jg.optim.SGD(model, 0.1).minimize(lambda x: (model(x) ** 2).mean(), backend=backend)
    for _ in range(3):
        step(torch.tensor(X))
    torch.testing.assert_close(original.state_dict(), before)
    for _ in range(3):
        optimizer.zero_grad()
        original(torch.tensor(X)).square().mean().backward()
        optimizer.step()
    target.load_state_dict({key: torch.tensor(x) for key, x in model.state_dict().items()})
    torch.testing.assert_close(target.state_dict(), original.state_dict())


def test_a_part_can_be_called_and_the_whole_copied_and_cast():
    original = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    model, x = jg.from_torch(original, X), torch.tensor(X).float()
    assert_same(model[0](X), original[0](x).detach().numpy())
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model[0].weight.assign(0)
    for twin in twins:
        assert_same(twin(x), original(x).detach().numpy())
    assert_same(twins[0].double()(X), original.double()(torch.tensor(X)).detach().numpy())


def test_half_precision_weights_become_float32():
    original = nn.Linear(3, 2).bfloat16()
    x = torch.tensor(X).bfloat16()
    assert_same(jg.from_torch(original, x)(x), original.float()(x.float()).detach().numpy())


def test_new_sizes_share_an_export_and_a_trace(as_module, exports):
    original = as_module(lambda x: (x + torch.arange(x.shape[1])).flatten().cumsum(0) / x.shape[0] ** 0.5)
    compiled = jg.jit(jg.from_torch(original, X), "numpy")
    traces = traces_of(compiled)
    for x in (normal(rows, rows + 2) for rows in range(6, 12)):
        assert_same(compiled(x), original(torch.tensor(x)).numpy())
    assert exports.call_count == 2 and len(traces) <= 3


def by_size(x):
    if len(x) > 6:
        return x * 2
    return x.view(2, -1).sum(0) if len(x) % 2 == 0 else x + 1


@pytest.mark.parametrize(
    "function",
    [by_size, lambda x: x.squeeze(), lambda x: x[:4] if len(x) > 1 else -x, lambda x: torch.stack([*x[1:], x[0]])],
)
def test_python_that_depends_on_a_size_is_right_at_every_size(function, as_module, transform):
    run = transform(jg.from_torch(as_module(function), X))
    for x in (normal(rows, 3) for rows in (3, 4, 8, 6, 1, 7, 2, 5, 9)):
        assert_same(run(x), function(torch.tensor(x)).numpy())


def test_an_op_that_needs_fixed_sizes_is_exported_for_each(as_module):
    original = as_module(lambda x: nn.functional.interpolate(x, (len(x) + 1, 3), mode="bicubic", antialias=True))
    model = jg.from_torch(original)
    for x in (normal(n, 1, n, 4) for n in (2, 3, 4)):
        assert_same(model(x), original(torch.tensor(x)).numpy())


def test_an_input_that_does_not_fit_is_refused():
    model = jg.from_torch(nn.Linear(3, 2), X)
    model(X[:2])
    with pytest.raises(RuntimeError, match="same reduction dim"):
        model(normal(2, 4))


def test_keywords_dicts_and_settings_are_passed_on(as_module):
    def function(batch, *, flip=False, scale=1.0, mask=None):
        y = (batch["a"] - batch["b"]) * (-scale if flip else scale)
        return {"y": y if mask is None else y * mask, "nothing": None}

    model, batch = jg.from_torch(as_module(function), {"a": X, "b": X}, scale=2.0), UserDict(b=X, a=3 * X)
    assert_same(model(batch), {"y": 2 * X, "nothing": None})
    assert_same(model(batch, mask=X > 0, flip=True)["y"], -2 * X * (X > 0))
    compiled = jg.jit(model, "numpy")
    for scale in (0.5, 3.0):
        assert_same(compiled(dict(batch), scale=scale)["y"], 2 * scale * X)


@dataclasses.dataclass
class Output(dict):
    loss: object = None
    logits: object = None
    cache: object = None


class Cache:
    def __init__(self, rows):
        self.rows, self.device = [rows], rows.device

    def extended(self, rows):
        self.rows[0] = torch.cat([self.rows[0], rows.to(self.device)])
        return self


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: jg.jit(model, "numpy")])
def test_an_object_that_is_returned_can_be_read_and_passed_back(as_module, wrap):
    def function(x, cache=None):
        cache = Cache(x) if cache is None else cache.extended(x)
        return Output(logits=cache.rows[0].sum(0), cache=cache)

    model, cache = wrap(jg.from_torch(as_module(function), X)), None
    for row in X:
        cache = (output := model(row[None], cache)).cache
    assert output.loss is None and output.keys() == ["logits", "cache"]
    for found in (output.logits, output["logits"], output[0], pickle.loads(pickle.dumps(output)).logits):
        assert_same(found, X.sum(0))


def test_layer_drop_at_a_rate_of_zero_is_no_branch(as_module):
    model = jg.from_torch(as_module(lambda x: x if torch.rand([]) < 0.0 else 2 * x), X)
    assert_same(model(X), 2 * X)


def test_each_unsupported_op_is_named_with_its_place(as_module):
    original = nn.Sequential(nn.Tanh(), nn.Sequential(as_module(lambda x: x.erfinv()), nn.FractionalMaxPool2d(2, 2)))
    with raises_here(jg.TraceError, r"(?s)aten.erfinv.default, in 1.0 \(Model\).*max_pool2d.default, in 1.1 \(Fract"):
        jg.from_torch(original, normal(1, 4, 4))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, dy):
        return -dy


def with_old_data(x):
    old, x.data = x.data, x.data * 2
    return old + x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on the values of a tensor"),
        (lambda x: x * random.random(), "draws from `random`"),
        (with_old_data, "kept across an assignment"),
        (Reversal.apply, "the backward pass of the Function Reversal"),
        (lambda x: (x * 2).requires_grad_().register_hook(torch.neg) and x, "hook"),
    ],
)
def test_what_an_export_would_lose_is_refused(function, message, as_module):
    with pytest.raises(jg.TraceError, match=rf"{message}.*\n  at .*(test_module|conftest).py"):
        jg.from_torch(as_module(function), X)


@pytest.mark.parametrize(
    "update",
    [
        lambda model, new: setattr(model, "level", new),
        lambda model, new: setattr(model.level, "data", new),
        lambda model, new: model.level[1:].data.copy_(new[1:]),
    ],
)
def test_each_way_to_write_a_buffer_is_kept(update, as_module, assert_alike):
    def forward(model, x):
        before = model.level.clone()
        update(model, 0.5 * model.level.data + x.detach().mean(0))
        return x + model.level, before

    original = as_module(forward, unused=None)
    original.register_buffer("level", torch.ones(3).double())
    model = jg.from_torch(original, X)
    for _ in range(2):
        assert_alike(model, original, X)


def test_state_that_is_not_a_buffer_gets_a_warning(as_module):
    def forward(model, x):
        model.calls += 1
        return x * model.calls

    with pytest.warns(UserWarning, match="sets calls"):
        jg.from_torch(as_module(forward, calls=0), X)


def test_a_change_that_would_be_ignored_is_refused(original):
    model = jg.from_torch(original)
    for owner, name, value in ((model, "last", jg.nn.Identity()), (model.body[1], "momentum", 0.5)):
        with raises_here(TypeError, "change the PyTorch module"):
            setattr(owner, name, value)


def test_a_hook_that_would_not_run_is_refused(original):
    compiled = jg.jit(model := jg.from_torch(original), "numpy")
    compiled(X)
    model.last.register_forward_hook(print)
    with raises_here(jg.TraceError, "not the hook on 'last'"):
        compiled(X)


def test_a_bad_index_is_an_error(as_module, transform):
    model = jg.from_torch(as_module(lambda x, i: x.gather(0, i)), X[0], np.array([0]))
    with pytest.raises(IndexError, match="index -1 is out of range"):
        transform(model)(X[0], np.array([-1]))


def test_what_is_no_module_with_weights_is_refused():
    with raises_here(TypeError, "not builtin_function"):
        jg.from_torch(torch.tanh, X)
    with raises_here(ValueError, "'weight' has no values yet"):
        jg.from_torch(nn.LazyLinear(2), X)
