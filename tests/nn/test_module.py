import copy
import pickle

import numpy as np
import pytest
from oracles import assert_same, fetched, finite_differences, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim

X = normal(4, 3, dtype=np.float32)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.LeakyReLU(0.1))
        self.extras = [nn.Linear(3, 3, bias=False), {"shift": (jg.Variable(np.ones(3, np.float32)),)}]
        self.head = nn.Linear(3, 3, bias=False)
        self.head.weight = self.body[0].weight
        self.gain = nn.Parameter(np.float32(2))
        self.register_buffer("offset", np.float32([1, 2, 3]))
        self.register_buffer("scratch", np.float32(0), persistent=False)
        self.power, self.history = 1, []

    def forward(self, x):
        x = self.extras[0](self.body(x)) + self.extras[1]["shift"][0]
        return self.gain * self.head(x) ** self.power + self.offset


class Chain(nn.Module):
    """It never names its layers."""

    def __init__(self):
        self.first, self.spare, self.rest = nn.Linear(3, 3), None, []

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


def squares(model):
    return (model(X) ** 2).mean()


def test_variables_are_found_in_attributes_and_containers():
    model = Model()
    names = ["extras.1.shift.0", "gain", "body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias"]
    assert list(dict(model.named_parameters())) == [*names, "extras.0.weight"]
    statistics = [f"body.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")]
    assert list(dict(model.named_buffers())) == ["offset", "scratch", *statistics]
    assert set(model.state_dict()) == {*names, "extras.0.weight", "head.weight", "offset", *statistics}
    assert list(dict(model.named_children())) == ["body", "extras.0", "head"]
    assert len(list(model.parameters(recurse=False))) == 2


def test_names_and_their_order_are_pytorchs(torch):

    def names(nn):
        shared = nn.Linear(2, 2)
        model = nn.ModuleDict({"z": nn.ModuleList([shared, nn.BatchNorm1d(2)]), "a": nn.Sequential(nn.ReLU(), shared)})
        model["a"].insert(0, nn.LayerNorm(2)).append(nn.PReLU())
        model["b"] = model["a"][1:]
        del model["a"][1]
        model.register_buffer("count", shared.bias.data * 0)
        visited = []
        model["z"].apply(lambda module: visited.append(type(module).__name__))
        walks = model.named_parameters(), model.named_buffers(), model.named_modules(), model.state_dict()
        return visited, [list(dict(walk)) for walk in walks]

    assert names(nn) == names(torch.nn)


def test_a_wrapped_child_counts_and_a_reference_to_a_parent_does_not():
    model = Chain()
    model.spare, model.first.parent = jg.checkpoint(jg.jit(nn.Linear(3, 3, bias=False))), model
    assert list(model.state_dict()) == ["first.weight", "first.bias", "spare.weight"]
    assert [module.training for module in model.eval().modules()] == [False] * 3
    assert repr(model).splitlines()[2] == "  (spare): Linear(in_features=3, out_features=3, bias=False)"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent_and_keeps_ties(duplicate):
    model = Model().eval()
    model.gain.requires_grad = False
    twin, expected = duplicate(model), model(X)
    model.head.weight.data *= 2
    assert twin.head.weight is twin.body[0].weight and not twin.gain.trainable and not twin.body.training
    assert_same(twin(X), expected)


def test_a_state_is_a_copy_and_loads_in_place(backend):
    model, other = Model().eval(), Model().eval()
    compiled, state, expected = jg.jit(other, backend), model.state_dict(), model(X)
    compiled(X)
    model.gain.assign(5)
    del state["body.0.weight"]  # its tie has it
    assert other.load_state_dict({**state, "offset": np.float16([1, 2, 3])}) == ([], [])
    assert_same(compiled(X), expected, 1e-5)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda state: state.pop("extras.0.weight"), ValueError, "missing keys 'extras.0.weight'"),
        (lambda state: state.update(other=1), ValueError, "unexpected keys 'other'"),
        (lambda state: state.update({"head.weight": normal(3)}), ValueError, r"'head.weight' .*\(3,\).*\(3, 3\)"),
        (lambda state: state.update({"head.weight": normal(3, 3)}), ValueError, "'head.weight' are tied"),
        (lambda state: state.update({"body.1.num_batches_tracked": 0.5}), TypeError, "tracked' has dtype float64"),
        (lambda state: state.update({"head.weight": None}), TypeError, "'head.weight' has dtype object"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, kind, message):
    model, state = Model(), Model().state_dict()
    before = model.state_dict()
    change(state)
    with raises_here(kind, message):
        model.load_state_dict(state)
    assert_same(model.state_dict(), before)


def test_a_lenient_load_reports_what_it_left():
    layer = nn.Linear(3, 2)
    assert layer.load_state_dict({"bias": [1, 2], "other": 0}, strict=False) == (["weight"], ["other"])
    assert layer.bias.tolist() == [1, 2]


def test_a_new_dtype_keeps_values_ties_and_flags():
    model = Model().eval()
    model.gain.requires_grad_(False)
    before, expected = model.state_dict(), model(X)
    assert model.to("cpu").double() is model and model.head.weight is model.body[0].weight and not model.gain.trainable
    assert_same(model.state_dict(), {k: x.astype(float) if x.dtype.kind == "f" else x for k, x in before.items()})
    assert_same(model(X), expected.astype(float), 1e-5)


def by_tape(model):
    with jg.GradientTape() as tape:
        loss = squares(tape.watch(model))
    return tape.gradient(loss, model)


@pytest.mark.parametrize(
    "gradient",
    [
        jg.grad(squares),
        jg.jacobian(squares),
        by_tape,
        jg.jit(jg.grad(squares), "numpy"),
        lambda model: jg.grad(lambda nest: squares(nest["model"]))({"model": model})["model"],
    ],
)
def test_a_modules_gradient_is_a_dict_for_its_trainable_parameters(gradient):
    model = Model().double().eval()
    model.body[1].requires_grad_(False)
    found, trainable = gradient(model), {k: x for k, x in model.named_parameters() if x.trainable}
    assert list(found) == list(trainable) and jg.ravel(model)[0].size == 25

    def loss(*values):
        model.load_state_dict(dict(zip(trainable, values)), strict=False)
        return squares(model)

    assert_same(tuple(found.values()), finite_differences(loss, *trainable.values()), 1e-6)


def test_the_gradient_checker_takes_a_module():
    jg.check_grads(lambda model, x: model(x), (nn.Sequential(nn.Linear(3, 2), nn.Tanh()).double(), X))


CHANGES = {
    "the mode": (Model, lambda model: model.eval()),
    "one layer's mode": (Model, lambda model: model.body[1].eval()),
    "an attribute": (Model, lambda model: setattr(model, "power", 2)),
    "a layer's setting": (Model, lambda model: setattr(model.body[2], "negative_slope", 0.5)),
    "a replaced layer": (Model, lambda model: model.body.__setitem__(2, nn.Tanh())),
    "a layer in a list": (Model, lambda model: model.extras.__setitem__(0, nn.Identity())),
    "a new layer": (Model, lambda model: model.body.append(nn.Tanh())),
    "a removed layer": (Model, lambda model: model.body.pop()),
    "a moved layer": (Model, lambda model: model.body.append(model.body.pop(0))),
    "a new parameter": (Model, lambda model: setattr(model.head, "bias", nn.Parameter(X[0]))),
    "a new forward": (Model, lambda model: setattr(model.head, "forward", abs)),
    "the dtype": (Model, lambda model: model.double()),
    "an unnamed layer": (Chain, lambda model: setattr(model, "first", nn.Tanh())),
    "a filled place": (Chain, lambda model: setattr(model, "spare", nn.Tanh())),
    "a filled list": (Chain, lambda model: model.rest.append(nn.Tanh())),
}


@pytest.mark.parametrize("name", CHANGES)
def test_compiled_code_follows_a_change_to_a_module(name, backend):
    make, change = CHANGES[name]
    model = make()
    ways = jg.jit(model, backend), jg.jit(lambda x: model(x), backend)
    taking = jg.jit(lambda model, x: model(x), backend)
    for changed in (False, True):
        for compiled in (*ways, lambda x: taking(model, x)):
            found = fetched(compiled(X))
            assert_same(found, model(X), 1e-4)
        if not changed:
            change(model)


def test_compiled_code_follows_the_order_of_a_dict_of_modules():
    layers = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Linear(3, 3)})
    first = jg.jit(lambda x: next(iter(layers.values()))(x), "numpy")
    for key in "aba":
        assert_same(first(X), layers[key](X))
        layers[key] = layers.pop(key)


def test_logs_and_a_return_to_a_mode_cost_no_new_trace():
    model = Model()
    model.epoch = 0
    model.history.append(1.0)
    compiled = jg.jit(model, "numpy")
    program = compiled.program(X)
    model.eval().history.append(2.0)
    model.epoch += 1
    assert compiled.program(X) is not program
    model.train()
    assert compiled.program(X) is program


def test_a_flag_that_a_call_changes_is_seen_by_the_next(backend):
    class Centred(nn.Module):
        def __init__(self):
            self.ready, self.centre = False, nn.Buffer(np.float32(0))

        def forward(self, x):
            if not self.ready:
                self.centre.assign(x.mean())
                self.ready = True
            return x - self.centre

    compiled = jg.jit(Centred(), backend)
    compiled(X)
    assert_same(compiled(X + 1), X + 1 - X.mean())
    norm = nn.BatchNorm1d(3)
    once = jg.jit(lambda x: (norm(x), norm.eval())[0], backend)
    once(X)
    assert_same(once(X), norm(X))


def test_freezing_after_a_step_was_compiled_takes_effect(backend):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    step = optim.SGD(model.parameters(), lr=0.1).minimize(lambda: squares(model), backend=backend)
    for frozen in (False, True, False):
        model[0].requires_grad_(not frozen)
        before = model.state_dict()
        step()
        assert [(x == before[key]).all() for key, x in model.state_dict().items()] == [frozen, frozen, False, False]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nn.Module()(X), NotImplementedError, "forward"),
        (lambda: setattr(nn.Linear(3, 4), "weight", X), TypeError, r"\.weight\.assign"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "call the class"),
        (lambda: nn.Sequential(nn.ReLU())[1], IndexError, "index 1"),
        (lambda: nn.ModuleDict({"keys": nn.ReLU()}), ValueError, "'keys'"),
        (lambda: nn.Module().register_buffer("a.b", X), ValueError, "no dot"),
        (lambda: nn.Parameter([1, 2]), TypeError, "floating-point"),
        (lambda: nn.Module().train("eval"), TypeError, "True or False"),
        (lambda: jg.stop_gradient(nn.Module()), TypeError, "requires_grad_"),
        (lambda: nn.Module().to("cuda"), ValueError, "backend="),
    ],
)
def test_misuse_is_an_error_that_names_the_cause(call, kind, message):
    with raises_here(kind, message):
        call()


def test_containers_hold_modules_that_are_checkpointed():
    plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    wrapped, x = nn.Sequential(*map(jg.checkpoint, plain)), normal(5, 3)
    gradient = jg.grad(lambda model: model(x).sum())
    assert_same(gradient(wrapped), gradient(plain))
    assert not wrapped.eval()[1:][0].__wrapped__.training and len(wrapped) == 3


def test_an_optimizer_from_before_a_cast_raises_rather_than_skip_the_layer():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    step = jg.optim.SGD(model).minimize(lambda x: model(x).sum(), backend="numpy")
    step(normal(5, 3))
    model[1].double()
    with pytest.raises(ValueError, match="make the optimizer after astype"):
        step(normal(5, 3))
