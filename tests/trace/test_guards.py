import dataclasses
import functools
import random
import sys
import types

import numpy as np
import pytest
from backends.isolation import isolated

import jitgrad as jg
from jitgrad import nn, optim

X = np.arange(3.0)


def assert_follows(function, change, backend):
    """The compiled function agrees with the plain one before and after a change that matters."""
    compiled, before = jg.jit(function, backend=backend), function(X)
    for _ in range(2):
        np.testing.assert_allclose(np.asarray(compiled(X)), before)
    change()
    assert not np.allclose(function(X), before)
    for _ in range(2):
        np.testing.assert_allclose(np.asarray(compiled(X)), function(X))


def module_of(source, name="settings"):
    module = types.ModuleType(name)
    module.__file__ = f"/project/{name}.py"
    exec(source, vars(module))
    return module


@pytest.mark.parametrize("name", ["settings", "__main__", "profile"])
def test_a_rebound_global_is_seen_whatever_its_module_is_called(backend, name):
    module = module_of("n = 2\ndef helper(x): return sum(n * x for _ in 'a')\ndef f(x): return helper(x)", name)
    assert_follows(module.f, lambda: setattr(module, "n", 3), backend)


def test_a_redefined_helper_is_seen(backend):
    module = module_of("def helper(x): return x * 2\ndef f(x): return helper(x)")
    assert_follows(module.f, lambda: setattr(module, "helper", lambda x: x * 3), backend)


def test_a_global_that_a_constructor_reads_is_seen(backend):
    module = module_of("n = 2\nclass Box:\n def __init__(self): self.value = n\ndef f(x): return x * Box().value")
    assert_follows(module.f, lambda: setattr(module, "n", 3), backend)


def test_a_setting_imported_inside_the_function_is_seen(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", module := module_of("n = 2"))

    def function(x):
        from settings import n

        return n * x

    assert_follows(function, lambda: setattr(module, "n", 3), backend)


def test_a_rebound_closure_variable_is_seen(backend):
    n = 2.0

    def change():
        nonlocal n
        n = 3.0

    assert_follows(lambda x: n * x, change, backend)


class Plain:
    n = 2

    @property
    def through_property(self):
        return self.n

    def through_method(self):
        return self.n

    def __call__(self, x):
        return x * self.n

    def __neg__(self):
        return -self.n


class Derived(Plain):
    def through_method(self):
        return super().through_method()


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 2


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Plain, lambda owner: owner.n),
        (Plain, lambda owner: owner.through_property),
        (Plain, lambda owner: owner(1)),
        (Plain, lambda owner: -owner),
        (Plain, lambda owner: getattr(owner, "n", 0)),
        (Derived, lambda owner: owner.through_method()),
        (Slotted, lambda owner: owner.n),
        (lambda: types.SimpleNamespace(n=2), lambda owner: owner.n),
        (lambda: module_of("n = 2"), lambda owner: owner.n),
        (lambda: type("Settings", (), {"n": 2}), lambda owner: owner.n),
    ],
    ids=["plain", "property", "call", "operator", "getattr", "super", "slots", "namespace", "module", "class"],
)
def test_a_changed_attribute_is_seen(backend, make, read):
    owner = make()
    assert_follows(lambda x: x * read(owner), lambda: setattr(owner, "n", 3), backend)


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: x.__call__, functools.partial, lambda owner: lambda x, f=owner: f(x), jg.jit],
    ids=["itself", "method", "partial", "default", "inlined"],
)
def test_an_object_is_reached_however_it_is_called(backend, wrap):
    owner = Plain()
    assert_follows(wrap(owner), lambda: setattr(owner, "n", 3), backend)


def test_a_change_to_an_object_passed_as_an_argument_is_seen(backend):
    owner, compiled = Plain(), jg.jit(lambda x, owner: x * owner.n, backend=backend)
    for owner.n in (2, 2, 3, 2):
        assert float(compiled(1.0, owner)) == owner.n


@pytest.mark.parametrize(
    "change",
    [
        lambda nest: nest["list"].__setitem__(0, 5),
        lambda nest: nest["list"].append(5),
        lambda nest: nest["list"].pop(),
        lambda nest: nest.update(list=[7]),
        lambda nest: nest.update(extra=1),
        lambda nest: nest["tuple"][0].update(n=4),
        lambda nest: nest["set"].add(4),
        lambda nest: nest["set"].symmetric_difference_update({1, 4}),
    ],
    ids=["item", "append", "pop", "rebind", "new key", "deep", "set grows", "set changes"],
)
def test_a_changed_container_is_seen(backend, change):
    nest = {"list": [1, 2], "tuple": ({"n": 1},), "set": {1}}

    def function(x):
        return x * (sum(nest["list"]) + nest.get("extra", 0) + nest["tuple"][0]["n"] + sum(nest["set"]))

    assert_follows(function, lambda: change(nest), backend)


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("step", [1, -2])
def test_a_refilled_array_is_seen_even_where_numpy_computed_on_it_unseen(backend, size, step):
    array = np.arange(1.0, size + 2)[::step]
    assert_follows(lambda x: x[:, None] * (array / array.sum()) * size, lambda: array.fill(2), backend)


def test_one_changed_element_of_a_small_array_is_seen(backend):
    array = np.ones(5000)
    assert_follows(lambda x: x * array.sum(), lambda: array.put(1234, 1000), backend)


@pytest.mark.parametrize("view", [lambda x: x, np.transpose, lambda x: x[::2]], ids=["whole", "transposed", "strided"])
def test_one_changed_element_of_a_large_array_that_is_used_directly_is_seen(backend, view):
    array = np.ones((400, 300))
    assert_follows(lambda x: (x[1] * view(array)).sum(), lambda: array.put(1234, 1000), backend)


def test_a_changed_optimizer_setting_is_seen(backend):
    weight = jg.Variable(0.0)
    optimizer = optim.SGD([weight], lr=1.0, momentum=0.5)
    step = optimizer.minimize(lambda: -weight, backend=backend)
    step(), step()
    optimizer.momentum = 2.0
    step()
    assert weight.numpy() == 1 + 1.5 + 4


@pytest.mark.parametrize(
    "owner", [np.random, random, np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
)
def test_a_random_draw_is_an_error(owner):
    draw = owner.random
    for function in (lambda x: x + owner.random(), lambda x: x + draw()):
        with pytest.raises(jg.TraceError, match="random"):
            jg.jit(function, backend="numpy")(X)


def seed_a_generator_while_tracing():
    jg.jit(lambda x: x + np.random.default_rng(0).random(), backend="numpy")(X)


def test_a_generator_that_is_seeded_inside_the_function_is_no_error():
    isolated(seed_a_generator_while_tracing)  # there, np.random has yet to be imported


def test_an_equal_value_and_an_earlier_one_need_no_new_trace():
    owner = Plain()
    compiled, programs = jg.jit(owner, backend="numpy"), []
    for text in ("2.5", "2.5", "3.5", "2.5"):
        owner.n = float(text)
        programs.append(compiled.program(X))
    assert [program is programs[0] for program in programs] == [True, True, False, True]


def test_a_training_script_is_traced_once(backend):
    script = module_of("""
import numpy as np
import jitgrad as jg
from jitgrad import nn

class Model:
    def __init__(self):
        self.weights = jg.Variable(np.ones((3, 3)))
        self.count, self.results, self.step, self.np = 0, [], 0, 0

    def loss(self, x):
        return nn.cross_entropy(x @ self.weights, x).mean()

model = Model()
loss = mean = 0

def objective(x):
    return model.loss(x)
""")
    optimizer = optim.Adam()
    step = optimizer.minimize(script.objective, backend=backend)
    program, model = step.program(X), script.model
    for number in range(1, 4):
        script.loss = script.mean = float(step(X))  # globals that share their names with attributes
        model.results.append(script.loss)
        model.count = model.step = model.np = number
        model.weights.assign(model.weights * 0.5)
        optimizer.lr = 0.1 / number
        assert step.program(X) is program


def test_a_second_signature_does_not_spoil_the_first():
    weights = jg.Variable(np.ones((3, 3)))
    step = optim.Adam().minimize(lambda x: nn.relu(x @ weights).sum(), backend="numpy")
    program = step.program(X)
    step(X[None])
    assert step.program(X) is program
