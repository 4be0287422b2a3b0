"""State that compiled code is known to freeze, share or lose."""

import collections
import concurrent.futures
import copy
import dataclasses
import functools
import operator
import pickle
import random
import types

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim


def reverse(a, b):
    a.assign(a[::-1])


def transpose(a, b):
    a.assign(a.T)


def square(a, b):
    a.assign(a @ a)


def swap(a, b):
    kept = a + 0
    a.assign(b)
    b.assign(kept)


def centre(a, b):
    a -= a.mean(0)
    b += a[0]


def read_between_writes(a, b):
    first = a * 1
    a += b
    second = a.copy()
    a *= 0.5
    b.assign(0)
    return first, second, a.sum()


class Plain(np.ndarray):
    """What a Variable should act like."""

    def assign(self, value):
        self[...] = np.array(value)


@pytest.mark.parametrize("program", [reverse, transpose, square, swap, centre, read_between_writes])
@pytest.mark.parametrize("size", [3, 70])
def test_reads_and_writes_follow_program_order(transform, program, size):
    starts = [normal(size, size, seed=seed) / size for seed in range(2)]
    variables, arrays = [jg.Variable(x) for x in starts], [x.copy().view(Plain) for x in starts]
    function = transform(lambda: program(*variables))
    for _ in range(2):
        assert_same(function(), program(*arrays), 1e-12)
        assert_same([x.numpy() for x in variables], arrays, 1e-12)


def test_values_handed_in_or_out_are_copies(transform):
    start = np.zeros(3)
    variable = jg.Variable(start)
    step = transform(lambda: variable.assign(variable + 1)[...])
    kept = [variable.numpy(), np.asarray(variable), step(), step(), step()]
    assert_same([start, *kept], [np.full(3, value) for value in (0.0, 0.0, 0.0, 1.0, 2.0, 3.0)])


def test_a_variable_made_on_every_call_is_an_error(backend):
    with raises_here(jg.TraceError, r"(?s)every call.*jg\.Variable\(1\.0\)"):
        jg.jit(lambda x: x * jg.Variable(1.0), backend)(1.0)


@pytest.mark.parametrize("use", [lambda x: x + 1, np.asarray, float, jg.grad(np.sin), jg.jit(np.sin, "numpy")])
def test_an_array_kept_after_its_trace_names_the_line_that_made_it(use):
    kept = []
    jg.vmap(lambda x: (kept.append(np.cos(x)), x)[1])(np.ones(2))
    with raises_here(jg.TraceError, r"(?s)kept after its trace.*np\.cos\(x\)"):
        use(kept[0])


def test_a_short_last_batch_is_divided_by_its_own_size(transform):
    loss = transform(nn.cross_entropy)
    for size in (5, 2):
        assert_same(loss(np.zeros((size, 4)), np.zeros(size, int)), np.log(4))


def test_a_step_has_a_new_mask_at_each_call_and_none_in_evaluation(backend):
    weights, dropout = jg.Variable(normal(64)), nn.Dropout()
    step = optim.SGD(lr=0).minimize(lambda: dropout(weights).sum(), backend=backend)
    assert len({float(step()) for _ in range(4)}) == 4
    dropout.eval()
    assert_same(step(), weights.numpy().sum(), 1e-12)


def test_an_array_overwritten_after_the_block_keeps_its_gradient():
    plain = np.array(3.0)
    with jg.GradientTape() as tape:
        x = tape.watch(plain)
        y = x**2
    plain[...] = 5
    assert tape.gradient(y, x) == 6


@pytest.mark.parametrize("collect", [list, iter, set, lambda vs: dict(enumerate(vs)), lambda vs: [{0: vs}.values()]])
def test_only_listed_variables_move_and_each_moves_once(backend, collect):
    twice, unlisted, unused = jg.Variable(1.0), jg.Variable(2.0), jg.Variable(3.0)
    optimizer = optim.SGD(collect([twice, unused, twice]), lr=1)
    optimizer.minimize(lambda: twice * unlisted + twice, backend=backend)()
    assert [x.numpy() for x in (twice, unlisted, unused)] == [-2, 2, 3]


def test_two_optimizers_in_one_step_run_in_order(transform):
    a, b = jg.Variable(2.0), jg.Variable(3.0)
    first, second = (optim.SGD([v], lr=1).minimize(lambda: a * b) for v in (a, b))
    assert_same(transform(lambda: (first(), second()))(), (6.0, -3.0))
    assert [x.numpy() for x in (a, b)] == [-1, 4]


def test_kept_weights_do_not_change_as_training_goes_on(backend):
    model = nn.Linear(2, 1)
    step = optim.SGD(model, lr=1.0).minimize(lambda x: model(x).sum(), backend=backend)
    best = model.state_dict(), model.weight.numpy()
    expected = copy.deepcopy(best)
    step(normal(3, 2))
    assert_same(best, expected)


def test_the_same_seed_gives_the_same_masks_however_dropout_is_run(transform):
    def masks(run, layer):
        jg.random.seed(1)
        function = run(jg.grad(lambda x: layer(x, 0.5).sum()))
        return [function(np.ones(64)) for _ in range(2)]

    assert_same(masks(transform, jg.checkpoint(nn.dropout)), masks(lambda f: f, nn.dropout))


class Settings:
    shared = 2.0

    def __init__(self):
        self.own, self.nest, self.array = 2.0, {"a": [2.0]}, np.full(3, 2.0)

    doubled = property(lambda self: self.own * 2)
    of_class = classmethod(lambda cls: cls.shared)


def in_default(s):
    return lambda x, nest=s.nest, *, array=s.array: x * nest["a"][0] * array.sum()


def in_pandas(make):
    def reader(s):
        table = make(pytest.importorskip("pandas"))
        s.table = table
        return lambda x: x * float(table.mean(axis=None))

    return reader


def in_pytorch(s):
    s.table = pytest.importorskip("torch").ones(2)
    return lambda x: x * float(s.table.sum())


def set_item(container, key):
    return lambda s: container(s).__setitem__(key, 5.0)


@pytest.mark.parametrize(
    ("reader", "change"),
    [
        (lambda s: lambda x: x * s.doubled, lambda s: setattr(s, "own", 5.0)),
        (lambda s: lambda x: x * s.of_class(), lambda s: setattr(type(s), "shared", 5.0)),
        (lambda s: lambda x: x * type(s).shared, lambda s: setattr(type(s), "shared", 5.0)),
        (lambda s: lambda x: x * s.shared, lambda s: setattr(s, "shared", 5.0)),
        (lambda s: lambda x: x * s.own, lambda s: setattr(s, "__dict__", {**vars(s), "own": 5.0})),
        (lambda s: lambda x: x * s.nest["a"][0], set_item(lambda s: s.nest["a"], 0)),
        (lambda s: functools.partial(lambda x, a: x * a[0], a=s.nest["a"]), set_item(lambda s: s.nest["a"], 0)),
        (lambda s: functools.partial(np.multiply, s.array), set_item(lambda s: s.array, 0)),
        (lambda s: jg.grad(lambda x: (x * x * s.own).sum()), lambda s: setattr(s, "own", 5.0)),
        (lambda s: jg.vmap(jg.checkpoint(lambda x: x * s.own)), lambda s: setattr(s, "own", 5.0)),
        (lambda s: lambda x: x * (s.array / s.array.sum()), set_item(lambda s: s.array, 0)),
        (lambda s: lambda x: x * operator.attrgetter("own")(s), lambda s: setattr(s, "own", 5.0)),
        (in_pytorch, set_item(lambda s: s.table, 0)),
        (in_default, set_item(lambda s: s.array, 0)),
        (in_pandas(lambda pd: pd.Series([1.0, 2.0])), set_item(lambda s: s.table.iloc, 0)),
        (in_pandas(lambda pd: pd.DataFrame({"a": [1.0, 2.0]})), set_item(lambda s: s.table.loc, (0, "a"))),
        (in_pandas(lambda pd: pd.DataFrame({"a": [1.0, 2.0]})), set_item(lambda s: s.table, "a")),
        (in_pandas(lambda pd: pd.DataFrame({"a": [1.0, 2.0]})), set_item(lambda s: s.table, "b")),
    ],
)
def test_a_change_to_what_a_function_reads_is_never_answered_with_the_old_result(backend, reader, change):
    settings = type("Own", (Settings,), {})()
    function, x = reader(settings), np.arange(1.0, 4)
    compiled, before = jg.jit(function, backend=backend), function(x)
    assert_same([compiled(x), compiled(x)], [before, before])
    change(settings)
    assert not np.allclose(function(x), before)
    assert_same([compiled(x), compiled(x)], [function(x)] * 2)


@pytest.mark.parametrize(
    ("start", "lines"),
    [
        ("{'t': 0}", "state['t'] += 1; return x * state['t']"),
        ("{}", "state['t'] = state.get('t', 0) + 1; return x * state['t']"),
        ("[0]", "state[0] += 1; return x * state[0]"),
        ("[]", "state.append(1); return x * len(state)"),
        ("[4, 3, 2, 1]", "return x * state.pop()"),
        ("collections.deque([1, 2, 3, 4])", "state.rotate(-1); return x * state[-1]"),
        ("np.zeros(1)", "state[:] += 1; return x * state[0]"),
        ("types.SimpleNamespace(t=np.int64(0))", "state.t += 1; return x * state.t"),
        ("types.SimpleNamespace(t=np.zeros(()))", "state.t = state.t + 1; return x * state.t"),
        ("types.SimpleNamespace()", "state.t = getattr(state, 't', 0) + 1; return x * state.t"),
        ("types.SimpleNamespace(t='')", "state.t += 'a'; return x * len(state.t)"),
    ],
)
@pytest.mark.filterwarnings("ignore:the function changes")
def test_python_state_that_the_function_changes_and_reads_goes_on_changing(backend, start, lines):
    space = {"collections": collections, "np": np, "types": types, "__name__": "script"}
    exec(f"state = {start}\ndef f(x): {lines}", space)
    compiled = jg.jit(space["f"], backend=backend)
    assert [float(compiled(1.0)) for _ in range(4)] == [1, 2, 3, 4]


def test_a_cache_or_a_scratch_value_settles_after_one_more_trace():
    owner, cache, scratch = types.SimpleNamespace(shape=None, outputs=[]), {}, np.zeros(3)

    def function(x):
        owner.shape, owner.outputs, scratch[:] = (*x.shape, 1), [], 2
        owner.outputs.append(x * cache.setdefault(len(x), np.ones(len(x))) * scratch)
        return owner.outputs[0].reshape(owner.shape)

    compiled, x = jg.jit(function, backend="numpy"), np.ones(3)
    assert_same(compiled(x), np.full((3, 1), 2.0))
    assert compiled.program(x) is compiled.program(x)


def test_a_change_to_a_container_that_was_passed_in_reaches_it(backend):
    def count(state, x):
        state["t"] += 1
        return x * state["t"]

    def update(state):
        state["h"] = state["h"] + 1
        return state

    for state in ({"t": 0}, {"t": 0.0}):
        counting = jg.jit(count, backend)
        assert [float(counting(state, 1.0)) for _ in range(3)] == [1, 2, 3]
    state = {"h": np.ones(2), "kept": (kept := np.zeros(2))}
    updating = jg.jit(lambda state: update(state)["h"], backend)
    assert_same([[updating(state) for _ in range(3)][-1], state["h"]], [np.full(2, 4.0)] * 2)
    assert state["kept"] is kept
    assert_same(jg.jit(update, backend)({"h": 1.0}), {"h": 2.0})


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_equal_arguments_and_keys_of_different_types_never_share_a_trace(backend):
    compiled = jg.jit(lambda nest, x: x * len(repr(next(iter(nest)))), backend)
    for key in (1, 1, True, 1.0, 1, (1,), (True,)):
        for nest in ({key: np.ones(1)}, frozenset([key])):
            assert [float(compiled(nest, 1.0)) for _ in range(2)] == [len(repr(key))] * 2
    compiled = jg.jit(lambda nest: next(iter(nest)) + np.ones(1, bool), backend)
    assert [np.asarray(compiled({key: None})).dtype for key in (1, 1.0, True)] == [np.int64, np.float64, bool]


def test_two_instances_of_one_class_never_share_a_trace(backend):
    compiled, first, second = jg.jit(lambda s, x: x * s.own, backend), Settings(), Settings()
    second.own = 3.0
    assert [float(compiled(s, 1.0)) for s in (first, second, first)] == [2, 3, 2]


@dataclasses.dataclass(frozen=True, slots=True)
class Body:
    position: object
    mass: float = 2.0
    name: str = "a"

    def __post_init__(self):
        assert self.mass > 0


@dataclasses.dataclass
class Model:
    w: object
    b: object


def test_a_dataclass_of_arrays_goes_in_and_out_with_one_trace(backend):
    step = jg.jit(lambda body: dataclasses.replace(body, position=body.position * body.mass, mass=1.0), backend)
    moved = step(Body(np.ones(2)))
    assert (type(moved), moved.name) == (Body, "a")
    assert_same((moved.position, moved.mass), (np.full(2, 2.0), 1.0))
    assert step.program(Body(np.ones(2))) is step.program(Body(np.zeros(2), 3.0))
    assert_same(jg.jit(lambda x: types.SimpleNamespace(y=[x + 1]), backend)(1.0).y, [2.0])


def test_a_dataclass_can_be_differentiated_mapped_and_carried(transform):
    def function(w):
        gradient = jg.grad(lambda m: m.w.sum() * m.b.w * m.b.b)(Model(w, Model(2.0, 3.0)))
        mapped = jg.vmap(lambda m: Model(m.b, m.w * 2))(Model(w, w))
        carried, _ = jg.scan(lambda m, x: (Model(m.b, m.w + m.b), None), Model(0.0, 1.0), length=5)
        return gradient.w, gradient.b.b, mapped.b, carried.b

    assert_same(transform(function)(np.ones(2)), (np.full(2, 6.0), 4.0, np.full(2, 2.0), 8.0))


def test_a_dataclass_whose_values_steer_python_is_an_object(backend):
    def function(model, x):
        return x * np.unique(model.w).size if model.b > 0 else -x

    compiled, model = jg.jit(function, backend), Model(np.array([1, 1, 2]), 1.0)
    assert float(compiled(model, 1.0)) == 2
    model.b = -1.0
    assert float(compiled(model, 1.0)) == -1


def test_another_object_that_holds_a_traced_array_cannot_be_returned():
    def boxed(x):
        box = Settings()
        box.nest["y"] = x + 1
        return x, box

    with raises_here(jg.TraceError, r"(?s)returns a Settings that holds a traced array.*x \+ 1"):
        jg.jit(boxed, "numpy")(1.0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("wrap", [jg.checkpoint, jg.vmap, jg.jit, lambda child: jg.checkpoint(child.forward)])
def test_a_copy_of_a_module_does_not_share_a_wrapped_child(duplicate, wrap):
    model, x = nn.Module(), normal(3, 2, dtype=np.float32)
    model.child = nn.Linear(2, 2)
    model.forward = wrap(model.child)
    twin = duplicate(model)
    before = model(x)
    for parameter in twin.parameters():
        parameter.assign(0)
    assert_same((model(x), twin(x)), (before, np.zeros_like(before)))


GENERATOR, LEGACY, PYTHONS = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
DRAWS = [
    lambda: np.random.rand(),
    lambda: random.random(),
    lambda: GENERATOR.normal(),
    lambda draw=GENERATOR.random: draw(),
    lambda: LEGACY.rand(),
    lambda: PYTHONS.random(),
    lambda: np.random.default_rng().random(),
    lambda seed=None: np.random.default_rng(seed).random(),
    lambda: np.random.Generator(np.random.PCG64()).random(),
    lambda: np.random.RandomState().rand(),
    lambda: random.Random().random(),
    lambda: random.SystemRandom().random(),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_that_would_repeat_is_an_error_that_points_to_jg_random(draw):
    with raises_here(jg.TraceError, r"jg\.random") as caught:
        jg.jit(lambda x: x + draw(), backend="numpy")(1.0)
    assert f":{draw.__code__.co_firstlineno}:" in str(caught.value)
    for run in (
        lambda: jg.vmap(lambda x: x + draw())(np.ones(2)),
        lambda: jg.scan(lambda x, _: (x + draw(), None), 0.0, length=2),
        lambda: jg.while_loop(lambda x: x < -9, lambda x: x + draw(), 0.0),
    ):
        with raises_here(jg.TraceError, r"jg\.random"):
            run()
    assert jg.grad(lambda x: x + draw())(1.0) == 1  # this runs every time


def test_a_generator_that_vmap_is_given_is_watched_too():
    with raises_here(jg.TraceError, r"jg\.random"):
        jg.vmap(lambda x, rng: x + rng.random(), (0, None))(np.ones(2), np.random.default_rng(0))


@pytest.mark.parametrize("transform", [lambda f: jg.jit(f, "numpy"), jg.vmap])
def test_a_draw_on_another_thread_is_not_blamed_on_the_function(transform):
    with concurrent.futures.ThreadPoolExecutor(1) as loader:
        load = functools.cache(lambda: loader.submit(lambda: np.random.default_rng().random() + np.random.rand()))
        assert transform(lambda x: (load().result(), x + 1)[1])(np.ones(1)) == 2
        with raises_here(jg.TraceError, r"jg\.random"):
            transform(lambda x: x + np.random.rand())(np.ones(1))


@dataclasses.dataclass(frozen=True)
class Clock:
    time: float


@pytest.mark.filterwarnings("ignore:the function changes")
@pytest.mark.parametrize("advance", [list.reverse, lambda state: state.insert(0, Clock(state.pop(0).time + 1))])
def test_outside_objects_that_are_swapped_or_replaced_are_so_on_every_call(advance):
    def calls(wrap):
        state = [types.SimpleNamespace(time=jg.Variable(x)) for x in (1.0, 2.0)]
        state = state if advance is list.reverse else [Clock(0.0)]
        function = wrap(lambda x: (advance(state), x * state[0].time)[1])
        return [function(1.0) for _ in range(5)]

    assert calls(lambda function: jg.jit(function, "numpy")) == calls(lambda function: function)


def test_a_variable_may_be_drawn_on_first_use():
    made = []

    def function(x):
        if not made:
            made.append(jg.Variable(np.random.default_rng().random()))
        return x * made[0]

    assert jg.jit(function, backend="numpy")(1.0) == made[0].numpy()
