import array
import collections
import dataclasses
import functools
import itertools
import sys
import types
import weakref

import numpy as np
import pytest
from isolation import isolated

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
        (lambda: type("Settings", (), {"n": 4}), lambda owner: owner.n),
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


class Reflective:
    def __init__(self):
        self.w0, self.w1 = 1, 2

    def total(self):
        return sum(vars(self).values())


NAMES = ["w1"]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Reflective, lambda owner: owner.total()),
        (Reflective, lambda owner: sum(getattr(owner, f"w{i}") for i in range(2))),
        (Reflective, lambda owner: getattr(owner, NAMES[0])),
        (lambda: types.SimpleNamespace(w1=2), lambda owner: sum(owner.__dict__.values())),
        (lambda: dataclasses.make_dataclass("Record", ["w1"], slots=True)(2), lambda x: dataclasses.astuple(x)[0]),
        (Plain, lambda owner: 1 + hasattr(owner, "w1")),
    ],
    ids=["vars", "prefix", "stored name", "namespace", "dataclass", "new"],
)
def test_an_attribute_that_is_read_by_reflection_is_seen(backend, make, read):
    owner = make()
    assert_follows(lambda x: x * read(owner), lambda: setattr(owner, "w1", 3), backend)


def test_reflection_in_one_class_leaves_the_counters_of_another_unguarded():
    owner = Plain()
    owner.model, owner.steps = Reflective(), 0
    compiled = jg.jit(lambda x: x * owner.model.total(), backend="numpy")
    program = compiled.program(X)
    owner.steps += 1
    assert compiled.program(X) is program


def test_a_hidden_or_replaced_method_is_seen(backend):
    owner = Plain()
    assert_follows(lambda x: x * owner.through_method(), lambda: vars(owner).update(through_method=lambda: 5), backend)
    kind = type("Settings", (), {"act": staticmethod(lambda x: x)})
    assert_follows(lambda x: kind.act(x), lambda: setattr(kind, "act", np.tanh), backend)


@pytest.mark.parametrize(
    ("make", "view"),
    [
        (collections.UserDict, lambda x: x),
        (dict, collections.ChainMap),
        (dict, types.MappingProxyType),
        (lambda items: np.array([items[0]], object), lambda x: x),
    ],
    ids=["UserDict", "ChainMap", "proxy", "object array"],
)
def test_an_item_behind_a_wrapper_is_seen(backend, make, view):
    items = make({0: 2})
    seen = view(items)
    assert_follows(lambda x: x * seen[0], lambda: items.__setitem__(0, 3), backend)


def test_a_change_behind_a_dict_view_or_a_weak_reference_is_seen(backend):
    items, owner = {0: 2}, Plain()
    values, reference = items.values(), weakref.ref(owner)
    assert_follows(lambda x: x * sum(values), lambda: items.update({0: 3}), backend)
    assert_follows(lambda x: x * reference().n, lambda: setattr(owner, "n", 3), backend)


def test_freezing_a_variable_that_the_code_does_not_name_is_seen(backend):
    owner, name = Plain(), "thgiew"
    owner.weight = weight = jg.Variable(0.0)
    bias = jg.Variable(0.0)
    step = optim.SGD(lr=1.0).minimize(lambda: bias - getattr(owner, name[::-1]), backend=backend)
    step(), step()
    weight.trainable = False
    step()
    assert weight.numpy() == 2


@pytest.mark.parametrize(
    "make", [iter, lambda x: (item for item in x), itertools.cycle, lambda x: map(abs, x), lambda x: itertools.count()]
)
def test_advancing_an_outside_iterator_is_an_error(make):
    items = make([1.0, 2.0, 3.0])
    assert jg.jit(lambda x: x * (items is not None), backend="numpy")(1.0) == 1
    with pytest.raises(jg.TraceError, match="iterator"):
        jg.jit(lambda x: x * next(items), backend="numpy")(X)


@pytest.mark.parametrize(
    "source",
    [
        "t = 0\ndef f(x):\n global t\n t += 1\n return x * t",
        "def make(t):\n def f(x):\n  nonlocal t\n  t += 1\n  return x * t\n return f\nf = make(0)",
        "class F:\n t = 0\n def __call__(self, x):\n  self.t += 1\n  return x * self.t\nf = F()",
    ],
    ids=["global", "closure", "attribute"],
)
@pytest.mark.filterwarnings("ignore:the function changes")
def test_a_counter_that_the_function_uses_goes_on_counting(backend, source):
    compiled = jg.jit(module_of(source).f, backend=backend)
    assert [float(compiled(1.0)) for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("start", "line", "end"),
    [
        ("0", "t += 1", 4),
        ("[]", "t.append(1)", [1, 1, 1, 1]),
        ("[0]", "t[0] += 1", [4]),
        ("{'n': 0}", "t['n'] += 1", {"n": 4}),
    ],
)
@pytest.mark.filterwarnings("ignore:the function changes")
def test_a_function_with_no_source_logs_every_call(backend, start, line, end):
    module = module_of(f"t = {start}\ndef f(x):\n global t\n {line}\n return x")
    compiled = jg.jit(module.f, backend=backend)
    compiled(X), compiled(X[:2]), compiled(X), compiled(X)
    assert module.t == end


def test_a_change_to_a_standard_library_array_is_seen():
    weights = array.array("d", [1, 2])
    scaled = jg.jit(lambda x: x * weights[1])
    assert scaled(1.0) == 2
    weights[1] = 5
    assert scaled(1.0) == 5


def test_a_change_is_seen_after_a_dict_has_moved_its_entries(backend):
    scales = {"gone": 2.0, "kept": 2.0, "same": 2.0}

    def shuffle():
        scales["kept"] = scales.pop("kept") + 1
        del scales["gone"]
        scales.update(dict.fromkeys(range(100)))
        for key in range(1, 100):
            del scales[key]

    assert_follows(lambda x: x * scales["kept"], shuffle, backend)


def test_an_attribute_that_a_hot_loop_stores_is_seen(backend):
    class Settings:
        def __init__(self, scale):
            self.scale = scale

    def store(target, scale):
        target.scale = scale

    settings = Settings(2.0)
    for _ in range(100):  # Python specialises the store, which then need not go through a dict
        store(Settings(1.0), 1.0)
    assert_follows(lambda x: x * settings.scale, lambda: store(settings, 3.0), backend)
    assert_follows(lambda x: x * settings.scale, lambda: setattr(settings, "__dict__", {"scale": 4.0}), backend)
