"""The native entry takes every call that Python would give to the same trace, and no other."""

import collections
import contextlib
import copy
import dataclasses
import gc
import pickle
import sys
import threading
import time
import tracemalloc
import types
from unittest import mock

import numpy as np
import pytest
from backends.cpu.fences import SIDES, fenced

import jitgrad as jg
from jitgrad import nn
from jitgrad.compiled import Compiled
from jitgrad.trace.inputs import flatten_in_order
from jitgrad.trace.nests import CATEGORIES, members

pytestmark = pytest.mark.filterwarnings("ignore:.*traced again")

Pair = collections.namedtuple("Pair", "low high")
MATRIX = np.arange(6.0).reshape(2, 3)


@dataclasses.dataclass
class Plain:
    z: object
    a: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    z: object


@dataclasses.dataclass
class Defaulted:
    z: object
    name: str = dataclasses.field(default="kept in the class", init=False)


def natively():
    return mock.patch.object(Compiled, "_call", lambda *args: pytest.fail("the call went through Python"))


def described(nest):
    """All that a caller can see of a nest."""
    if CATEGORIES[type(nest)]:
        setting = getattr(nest, "maxlen", None), getattr(nest, "default_factory", None)
        return type(nest), setting, [(repr(key), described(x)) for key, x in members(nest).items()]
    return (type(nest), nest.dtype, nest.tolist()) if hasattr(nest, "dtype") else repr(nest)


def read_only(x):
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "array": lambda x: x,
    "column": lambda x: x[:, 1],
    "reversed": lambda x: x[::-1, ::-1],
    "Fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[0], (2, 3)),
    "read-only": read_only,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "subclass": lambda x: x.view(np.recarray),
    "long long": lambda x: x.astype(np.longlong),
    "empty": lambda x: x[:0],
    "no axes": lambda x: np.array(x[0, 1]),
    "scalars": lambda x: (x[0, 1], np.float32(x[0, 2]), float(x[1, 0]), np.int8(x[1, 1]), x[0, 0] > 0),
    "numbers": lambda x: x.tolist(),
    "nest": lambda x: {"z": [x, None, (x[0], "text")], "a": {}, (1, "b"): ()},
    "values": lambda x: (x, int("1000"), "".join(["a", "b"]), True, np.dtype("f4"), Plain),
    "namedtuple": lambda x: Pair(x, Pair(None, -x)),
    "struct sequence": lambda x: (x, time.gmtime(0)),
    "OrderedDict": lambda x: collections.OrderedDict(z=x, a=-x),
    "defaultdict": lambda x: collections.defaultdict(list, z=x, a=-x),
    "deque": lambda x: collections.deque([x, -x], 4),
    "dataclass": lambda x: Plain(x, Plain(-x)),
    "slots": Slotted,
    "default of a class": Defaulted,
    "namespace": lambda x: types.SimpleNamespace(z=x, a=-x),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_repeated_call_takes_the_native_entry(form):
    compiled, reference = (jg.jit(lambda *args, **kwargs: (args, kwargs), name) for name in ("cpu", "numpy"))
    first, second = (FORMS[form](MATRIX + shift) for shift in (0, 1))
    expected = described(reference(second, None, key=first))
    compiled(first, None, key=second)
    with natively():
        assert described(compiled(second, None, key=first)) == expected


def test_no_call_takes_the_trace_of_another():
    def variants(x):
        moved = collections.OrderedDict(z=x, a=-x)
        moved.move_to_end("z")
        extended = Plain(x)
        extended.more = 1
        yield from (form(x.copy()) for form in FORMS.values())
        yield from (x.T, x[:1], x[None], x.astype("f4"), x.astype("i8"), x.astype("u8"), x.astype("i4"), x.astype(bool))
        yield from ((x,), [x], (x, x), {1: x}, {1.0: x}, {True: x}, {(1,): x}, {(1.0,): x}, {0.0: x}, {-0.0: x})
        yield from ({"z": x, "a": -x}, {"a": -x, "z": x}, moved, collections.defaultdict(int, z=x, a=-x), extended)
        yield from (Plain(x), collections.deque([x, -x]), [[1, 2, 3], [4, 5, 6]], [[1.0], 2.0], 1, True, 1000, None)

    compiled, reference = (jg.jit(lambda x: (x, str(flatten_in_order(x)[1])), name) for name in ("cpu", "numpy"))
    for value in variants(MATRIX):
        compiled(value)
    for value in variants(MATRIX + 1):
        assert described(compiled(value)) == described(reference(value))


def test_modules_methods_and_several_signatures_take_the_native_entry():
    layers = [nn.Linear(3, 2), nn.Linear(3, 2)]
    apply = jg.jit(lambda layer, x: layer(x))

    def calls():
        for rows in range(2, 12):
            x = np.ones((rows, 3), np.float32)
            yield from ((layers[0], x), (layers[1], x), (layers[0].forward, x))

    for layer, x in calls():
        apply(layer, x)
    with natively():
        for layer, x in calls():
            np.testing.assert_allclose(apply(layer, x), layer(x), atol=1e-6)


def test_a_table_takes_the_native_entry_unless_its_labels_matter():
    pandas = pytest.importorskip("pandas")
    x, turned = pandas.Series([1.0, 2.0]), pandas.Series([1.0, 2.0], index=[1, 0])
    total, product = jg.jit(lambda x: x.sum()), jg.jit(lambda x, y: (x * y).sum())
    assert total(x) == 3 and product(x, x + 0) == product(x, x + 0) == 5
    with natively():
        assert total(turned) == 3
    with contextlib.suppress(jg.TraceError):
        assert product(x, turned) == 4


def test_a_strided_array_that_is_captured_is_read_afresh():
    whole = np.ones((1 << 14, 2))
    column = whole[:, 0]
    compiled = jg.jit(lambda x: (x * column).sum())
    x = np.ones(1 << 14)
    assert compiled(x) == 1 << 14
    with natively():
        assert compiled(x) == 1 << 14
    whole[777, 0] = 2
    assert compiled(x) == (1 << 14) + 1


@pytest.mark.parametrize("side", SIDES)
def test_a_view_is_read_only_within_its_memory(side):
    compiled, x = jg.jit(lambda x: x), fenced(MATRIX, side)
    for view in (x[:, 0], x[:, -1], x[::-1, ::-1], x.T, np.broadcast_to(x[-1, -1:], (64,))) * 2:
        np.testing.assert_array_equal(compiled(view), view)


def test_a_function_that_returns_not_implemented_runs_once_a_call():
    count = jg.Variable(0)
    compiled = jg.jit(lambda: (count.assign(count + 1), NotImplemented)[1])
    assert [compiled() for _ in range(3)] == [NotImplemented] * 3 and count.numpy() == 3


def test_an_interrupt_while_an_argument_is_converted_is_not_swallowed():
    class Source:
        failures = ()

        def __array__(self, dtype=None, copy=None):
            if self.failures:
                raise self.failures.pop()
            return MATRIX

    compiled, source = jg.jit(lambda x: x), Source()
    compiled(source)
    source.failures = [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        compiled(source)


def test_an_argument_outlives_its_place_in_a_container_that_another_thread_changes():
    compiled, nest, done = jg.jit(lambda nest: nest["x"].sum()), {"x": np.ones(1 << 23)}, threading.Event()

    def replace():
        while not done.is_set():
            nest["x"] = np.ones(1 << 23)  # so large that the system takes its memory back at once

    (thread := threading.Thread(target=replace)).start()
    try:
        assert all(compiled(nest) == 1 << 23 for _ in range(20))
    finally:
        done.set()
        thread.join()


def test_nests_leak_neither_references_nor_memory():
    @jg.jit
    def function(nest, index):
        return nest, nest[0][index]

    nest = [form(MATRIX.copy()) for form in FORMS.values()]
    other = [*copy.copy(nest[:-1]), MATRIX]  # which fails to match only at its end
    calls = [(nest, np.int64(1)), (other, np.int64(1)), (nest, np.int64(9))]
    watched = [*nest, *(x for x in flatten_in_order(nest)[0] if isinstance(x, np.ndarray)), MATRIX.dtype, Plain, Pair]

    def call(count):
        for arguments in calls * count:
            with contextlib.suppress(IndexError):
                function(*arguments)
        gc.collect()
        return list(map(sys.getrefcount, watched)), tracemalloc.get_traced_memory()[0]

    call(3)
    tracemalloc.start()
    try:
        (references, memory), (later_references, later_memory) = call(10), call(500)
    finally:
        tracemalloc.stop()
    assert later_references == references
    assert later_memory - memory < 8000


def test_an_executable_runs_on_any_arrays_of_its_shapes_and_dtypes():
    compiled = jg.jit(lambda x, y: (x * y, y))
    compiled.compile(MATRIX, np.float64(2))
    run = next(iter(compiled._traces.values()))[0].bindings[0].executable.run
    for x, y in [(MATRIX, np.array(2.0)), (np.asfortranarray(MATRIX), np.float64(3)), (MATRIX.tolist(), 4.0)]:
        np.testing.assert_equal(run(x, y), (MATRIX * y, y))
    for wrong in [(MATRIX,), (MATRIX.T, 1.0), (MATRIX, 1)]:
        with pytest.raises(TypeError, match="the program takes"):
            run(*wrong)
