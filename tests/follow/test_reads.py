"""What a compiled function reads from outside is guarded exactly, and no more is."""

import collections
import contextlib
import copy
import dataclasses
import functools
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, traces_of

import jitgrad as jg
from jitgrad import nn

X = np.arange(1.0, 4)
SCALE = 2.0


def assert_follows(function, change, backend, *args):
    """The compiled function is traced once, and agrees with the plain one before and after a change that matters."""
    traces, before = traces_of(compiled := jg.jit(function, backend=backend)), function(X, *args)
    assert_same([compiled(X, *args) for _ in range(3)], [before] * 3, 1e-12)
    count = len(traces)
    assert count == 1
    change()
    assert not np.array_equal(function(X, *args), before)
    assert_same([compiled(X, *args) for _ in range(2)], [function(X, *args)] * 2, 1e-12)
    return len(traces) - count


def guards_of(compiled):
    return next(iter(compiled._traces.values()))[0].recording.guards


def test_a_global_that_appears_or_hides_a_builtin_is_seen(backend, monkeypatch):
    def optional(x):
        try:
            return x * LATER
        except NameError:
            return x

    assert_follows(optional, lambda: monkeypatch.setitem(globals(), "LATER", 3.0), backend)
    assert_follows(lambda x: x * abs(-2), lambda: monkeypatch.setitem(globals(), "abs", int), backend)
    assert_follows(lambda x: x * globals()["SCALE"], lambda: monkeypatch.setitem(globals(), "SCALE", 3.0), backend)
    assert_follows(lambda x: eval("x * SCALE"), lambda: monkeypatch.setitem(globals(), "SCALE", 4.0), backend)


class Scaled:
    def __get__(self, instance, owner):
        return instance.n * 2


class Base:
    n, described = 2, Scaled()

    def method(self, x, k=1, *, m=1):
        return x * self.n * k * m

    def __enter__(self):
        return self.n

    def __exit__(self, *failure):
        pass

    @contextlib.contextmanager
    def managed(self):
        yield self.n


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@dataclasses.dataclass(frozen=True)
class Derived:
    source: object
    n: int = 0

    def __post_init__(self):
        object.__setattr__(self, "n", self.source.n)


def by_match(owner):
    match owner:
        case Base(n=n):
            return n


def by_with(manager):
    with manager as n:
        return n


def by_class_body(owner):
    class Local:
        n = owner.n

    return Local.n


@pytest.mark.parametrize(
    "read",
    [
        lambda owner: getattr(owner, "N".lower()),
        lambda owner: vars(owner).get("n", 2),
        lambda owner: owner.__dict__.get("n", 2),
        lambda owner: 1 + ("n" in vars(owner)),
        lambda owner: owner.described,
        lambda owner: Delegating(owner).n,
        lambda owner: Derived(owner).n,
        lambda owner: by_with(owner.managed()),
        lambda owner: object.__getattribute__(owner, "n"),
        lambda owner: np.vectorize(lambda k: k * owner.n)(1),
        lambda owner: len(f"{owner.n:0{owner.n}}"),
        lambda owner: copy.copy(owner).n,
        lambda owner: copy.deepcopy(owner).n,
        by_match,
        by_with,
        by_class_body,
    ],
)
def test_an_attribute_is_seen_however_it_is_read(backend, read):
    owner = Base()
    assert_follows(lambda x: x * read(owner), lambda: setattr(owner, "n", 3), backend)


def other_method(self, x, k=1, *, m=1):
    return x * 7


@pytest.mark.parametrize(
    "change",
    [
        lambda owner: setattr(owner.method.__func__, "__code__", other_method.__code__),
        lambda owner: setattr(owner.method.__func__, "__defaults__", (5,)),
        lambda owner: owner.method.__kwdefaults__.update(m=5),
        lambda owner: setattr(type(owner), "n", 5),
        lambda owner: setattr(type(owner), "n", property(lambda self: 5)),
        lambda owner: setattr(type(owner), "method", other_method),
        lambda owner: setattr(type(owner), "__bases__", (type("Other", (Base,), {"n": 5}),)),
        lambda owner: setattr(owner, "__class__", type("Other", (Base,), {"n": 5})),
    ],
)
def test_code_that_is_edited_as_autoreload_does_is_seen(backend, change):
    class Own(Base):
        def method(self, x, k=1, *, m=1):
            return x * self.n * k * m

    owner = Own()
    assert_follows(lambda x: owner.method(x), lambda: change(owner), backend)


def test_an_edited_forward_is_seen(backend):
    class Layer(nn.Module):
        def forward(self, x):
            return x * 2

    model = nn.Sequential(Layer())
    assert_follows(model, lambda: setattr(Layer.forward, "__code__", (lambda self, x: x * 3).__code__), backend)
    assert_follows(model, lambda: setattr(Layer, "forward", lambda self, x: x * 4), backend)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_the_order_of_a_dict_is_seen(backend, kind):
    terms = kind(a=1.0, b=2.0)
    assert_follows(lambda x: x * next(iter(terms.values())), lambda: terms.update(a=terms.pop("a")), backend)


@pytest.mark.parametrize("total", [sum, lambda items: np.array(items).sum(), lambda items: sum(x for x in items)])
def test_one_item_of_a_long_list_is_seen(backend, total):
    items = [1.0] * 3000
    assert_follows(lambda x: x * total(items), lambda: items.__setitem__(777, 9.0), backend)


def test_containers_that_a_rolled_loop_or_a_merged_branch_reads_are_seen(backend):
    rows, first, second = [{"k": float(i)} for i in range(200)], {"k": 1.0}, {"k": 2.0}

    def function(x):
        for row in rows:
            x = np.sin(x) * 0.5 + row["k"] + x
        chosen = first if x[0] > 0 else second
        return x * chosen["k"]

    assert_follows(function, lambda: rows[150].update(k=-3.0), backend)
    assert_follows(function, lambda: first.update(k=3.0), backend)


@pytest.mark.parametrize(
    "use",
    [
        lambda a: (1 / a**2).sum(),
        lambda a: a.min() + a[777],
        lambda a: a[::7].sum(),
        lambda a: a.reshape(20, 1000)[:, 777].sum(),
        lambda a: a[np.array([3, 777])].sum(),
        lambda a: max(a),
        lambda a: np.asarray(a, np.float32).sum(),
        lambda a: a.flat[777],
        lambda a: copy.copy(a)[777] + 0,
        lambda a: ((items := []).extend(a), items[777])[1],
        lambda a: a.tolist()[777],
    ],
)
def test_one_element_of_an_array_that_python_computes_on_is_seen(backend, use):
    sigma = np.ones(20_000)
    assert_follows(lambda x: x * use(sigma), lambda: sigma.put(777, 9.0), backend)


@pytest.mark.parametrize(
    "use",
    [
        lambda a, x: a @ x,
        lambda a, x: a.dot(x),
        lambda a, x: np.dot(x, a.T),
        lambda a, x: x - a[:100],
        lambda a, x: (x + 1) ** np.asarray(a).reshape(-1, 3),
        lambda a, x: np.where(x < 2, a, 0),
        lambda a, x: np.einsum("ij,j", a, x),
        lambda a, x: np.concatenate([x[None], a]),
        lambda a, x: np.outer(a[:, 0], x),
        lambda a, x: a[np.argmin(x)] * x,
        lambda a, x: np.maximum(a, x) * len(a) + np.zeros_like(a),
        lambda a, x: jg.grad(lambda x, a: (a @ x).sum())(x, a),
        lambda a, x: jg.vmap(lambda row: row @ x)(a),
        lambda a, x: jg.scan(lambda total, row: (total + row, None), x, a)[0],
    ],
)
def test_an_array_that_only_traced_ops_read_needs_no_check_and_no_new_trace(backend, use):
    data = normal(300, 3)
    assert not assert_follows(lambda x: use(data, x), lambda: data.put(0, 9.0), backend)


def test_a_layer_reads_a_large_array_in_place():
    data, model = normal(2000, 3), nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 1)).double()
    assert not assert_follows(lambda x: model(data).sum() * x, lambda: data.put(0, 9.0), "numpy")


def test_only_the_elements_that_python_reads_are_compared_and_in_one_run():
    data = np.arange(10_000.0)
    compiled = jg.jit(lambda x: x * (data[11] + data[10] + data[12:20].sum()), "numpy")
    compiled(X)
    assert [len(x.expected) for x in guards_of(compiled) if x.kind == "bytes"] == [80]


def test_an_array_that_is_reshaped_in_place_is_seen(backend):
    data = normal(3, 2)
    assert_follows(lambda x: x * len(data), lambda: data.resize(2, 3, refcheck=False), backend)


def test_a_change_inside_a_sparse_matrix_is_seen(backend):
    matrix = pytest.importorskip("scipy.sparse").csr_array(np.eye(3))
    assert_follows(lambda x: matrix.toarray() @ x, lambda: matrix.data.put(1, 5.0), backend)
    assert_follows(lambda x, a: x * a.sum(), lambda: matrix.data.put(1, 7.0), backend, matrix)


def test_a_change_inside_a_librarys_object_is_seen(backend):
    masked, polynomial, local = np.ma.array(X, mask=[0, 0, 0]), np.polynomial.Polynomial([1.0, 2.0]), threading.local()
    local.n = 2
    assert_follows(lambda x: x * masked.sum(), lambda: masked.__setitem__(1, np.ma.masked), backend)
    assert_follows(lambda x: x * polynomial(2.0), lambda: polynomial.coef.put(0, 5.0), backend)
    assert_follows(lambda x: polynomial(x), lambda: polynomial.coef.put(0, 7.0), backend)
    assert_follows(lambda x: x * local.n, lambda: setattr(local, "n", 3), backend)


@pytest.mark.parametrize("dtype", [object, "str"])
def test_a_change_to_a_text_column_is_seen(backend, dtype):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"group": pd.Series(["a", "b", "a"], dtype=dtype)})
    change = functools.partial(frame.loc.__setitem__, (1, "group"), "a")
    assert_follows(lambda x: x * (frame["group"] == "a").to_numpy(), change, backend)


def test_what_a_librarys_callback_reads_is_seen(backend):
    quad, owner = pytest.importorskip("scipy.integrate").quad, Base()
    assert_follows(lambda x: x * quad(lambda t: t * owner.n, 0, 1)[0], lambda: setattr(owner, "n", 3), backend)


def test_a_function_of_mpmath_takes_one_trace_and_few_guards(backend, monkeypatch):
    mpmath = pytest.importorskip("mpmath")
    assert_follows(
        function := lambda x: x * float(mpmath.zeta(3)), lambda: monkeypatch.setattr(mpmath.mp, "prec", 8), backend
    )
    (compiled := jg.jit(function, "numpy"))(X)
    assert len(guards_of(compiled)) < 20


def test_what_the_function_does_not_read_may_change():
    owner = types.SimpleNamespace(n=2, steps=0, options={"a": 1, "b": 2}, items=[1, 2], debug=False)
    traces = traces_of(
        compiled := jg.jit(
            lambda x: x * owner.n * owner.options["a"] * owner.items[0] if not owner.debug else owner.steps, "numpy"
        )
    )
    for owner.steps in range(3):
        owner.options["b"], owner.options[owner.steps], owner.items[1] = owner.steps, 0, owner.steps
        compiled(X)
    assert len(traces) == 1


def test_the_environment_and_files_are_read_on_every_call(backend, monkeypatch, tmp_path):
    assert_follows(lambda x: x * float(os.environ.get("SCALE", "1")), lambda: monkeypatch.setenv("SCALE", "2"), backend)
    assert_follows(lambda x: x * float(os.getenv("SCALE")), lambda: monkeypatch.setenv("SCALE", "3"), backend)
    assert_follows(lambda x: x * float(os.environ["SCALE"]), lambda: monkeypatch.setenv("SCALE", "4"), backend)
    assert_follows(lambda x: x * float(os.path.expandvars("$SCALE")), lambda: monkeypatch.setenv("SCALE", "5"), backend)
    (file := tmp_path / "scale").write_text("2")
    assert_follows(lambda x: x * np.loadtxt(file), lambda: file.write_text("3"), backend)
    assert_follows(lambda x: x * float(file.read_text()), lambda: file.write_text("4"), backend)
    assert_follows(lambda x: x * os.path.exists(os.path.normpath(file)), file.unlink, backend)
    assert_follows(lambda x: x * os.path.isdir(file), file.mkdir, backend)


def test_an_array_is_seen_through_a_record_or_a_flat_iterator(backend):
    records, numbers = np.ones(2, [("mass", float)]), np.ones(2)
    record, flat = records[0], numbers.flat
    assert_follows(lambda x: x * record["mass"], lambda: records["mass"].fill(2), backend)
    assert_follows(lambda x: x * flat[1], lambda: numbers.fill(2), backend)


def test_a_cache_that_is_cleared_is_seen(backend):
    owner = Base()
    cached = functools.cache(lambda k: np.full(3, k * owner.n))
    assert_follows(lambda x: x * cached(2), lambda: (setattr(owner, "n", 3), cached.cache_clear()), backend)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: time.time(), "clock"),
        (lambda: time.perf_counter(), "clock"),
        (lambda: sys.modules["pandas"].Timestamp.now().second, "clock"),
        (lambda: len(open(__file__).name), "open"),  # noqa: SIM115
        (lambda: os.urandom(1)[0], "jg.random"),
        (lambda: sys.modules["torch"].randn(3), "jg.random"),
        (lambda: sys.modules["scipy.stats"].norm.rvs(), "jg.random"),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_what_a_program_would_freeze_is_an_error_that_names_the_line(call, message):
    for name in {"torch", "scipy.stats", "pandas"}.intersection(call.__code__.co_consts):
        pytest.importorskip(name)
    with raises_here(jg.TraceError, message) as caught:
        jg.jit(lambda x: x + call(), "numpy")(X)
    assert f":{call.__code__.co_firstlineno}:" in str(caught.value)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng(0).normal(size=3),
        lambda: np.random.RandomState(0).randn(3),
        lambda: np.random.Generator(np.random.PCG64(0)).random(3),
        lambda: np.random.default_rng(seed=1).spawn(2)[1].random(3),
        lambda: random.Random(0).gauss(0, 1),
    ],
)
def test_a_generator_that_the_function_seeds_is_no_error(draw):
    traces = traces_of(compiled := jg.jit(lambda x: x + draw(), "numpy"))
    assert_same([compiled(X), compiled(X), jg.vmap(lambda x: x + draw())(X[None])[0]], [X + draw()] * 3)
    assert len(traces) == 1


def test_seeding_the_global_generator_happens_on_every_call():
    def function(x):
        np.random.seed(3)
        return x + np.random.rand(3)

    expected, compiled = (function(X), np.random.rand()), jg.jit(function, "numpy")
    assert_same([(compiled(X), np.random.rand()) for _ in range(3)], [expected] * 3)


def test_a_generator_that_is_seeded_outside_a_body_would_repeat_in_it():
    def function(x):
        generator = np.random.default_rng(0)
        return jg.scan(lambda x, _: (x + generator.random(), None), x, length=2)[0]

    with raises_here(jg.TraceError, "at every step"):
        jg.jit(function, "numpy")(1.0)


def without_source(source):
    space = {"__name__": "script", "np": np, "time": time, "random": random, "verbose": False}
    exec(source, space)
    return space["f"]


@pytest.mark.parametrize("call", ["np.random.rand()", "random.random()", "time.time()"])
def test_a_function_with_no_source_is_not_frozen(call):
    function = without_source(f"def f(x): return x + {call}")
    with pytest.raises(jg.TraceError, match=r"random|clock"):
        jg.jit(function, "numpy")(1.0)
    if "random" in call:
        with pytest.raises(jg.TraceError, match=r"jg\.random"):
            jg.vmap(function)(X)


def test_a_function_with_no_source_is_traced_again_only_if_it_does_print(capsys):
    function = without_source("def f(x):\n if verbose: print(x * 2)\n return x + np.random.default_rng(0).random()")
    traces = traces_of(compiled := jg.jit(function, "numpy"))
    compiled(1.0), compiled(2.0)
    assert len(traces) == 1
    function.__globals__["verbose"] = True
    with pytest.warns(RuntimeWarning, match="print"):
        compiled(1.0), compiled(1.0), compiled(2.0)
    assert capsys.readouterr().out == "2.0\n2.0\n4.0\n"


@pytest.mark.filterwarnings("ignore:the function changes")
def test_a_class_with_no_source_and_no_module_has_its_effects_with_values():
    space = {}
    exec("class F:\n h = 1.0\n def __call__(self, x):\n  self.last = self.h = self.h + x\n  return x", space)
    compiled = jg.jit(function := space["F"](), "numpy")
    compiled.compile(1.0)
    assert vars(function) == {}
    assert [(compiled(x), function.last)[1] for x in (1.0, 2.0, 3.0, 4.0)] == [2, 4, 7, 11]


def test_joining_containers_reads_none_of_their_arrays():
    weights = np.ones(1000)
    defaults, layers = {"w": weights, "scale": 2.0}, [weights]

    def function(x):
        settings = defaults | {"x": x}
        settings |= defaults
        return sum([y * settings["x"] for y in layers * 2 + [settings["w"]]]) * settings["scale"]

    compiled, x = jg.jit(function, "numpy"), np.arange(1000.0)
    compiled(x)
    assert not [guard for guard in guards_of(compiled) if guard.kind == "bytes"]
    for change in (lambda: weights.fill(3), lambda: layers.append(x), lambda: defaults.update(scale=5.0, w=x)):
        change()
        np.testing.assert_array_equal(compiled(x), function(x))
