"""Functions that use much of Python's syntax on plain values. Each takes a `Log`, and what it returns is compared too.

They are not in a test module, where pytest would rewrite their asserts.
"""

# ruff: noqa

import abc
import asyncio
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import math
import operator
import sys
import types
import typing
import warnings

import numpy as np

CASES = []
COUNT = 0


def case(function):
    CASES.append(function)
    return function


class Log(list):
    def __call__(self, x):
        self.append(repr(x))
        return x

    def attempt(self, *functions):
        for function in functions:
            try:
                self(function())
            except Exception as failure:
                self(failure)


class Truth:
    def __init__(self, log, value):
        self.log, self.value = log, value

    def __bool__(self):
        return self.log(self.value)

    def __lt__(self, other):
        return Truth(self.log, self.value)

    def __repr__(self):
        return f"Truth({self.value})"


@case
def closures(log):
    total, late = 0, [lambda: i for i in range(3)]

    def add(x, /, y=log(1) or log(2), *rest, z=total if log else 5, **more):
        nonlocal total
        total += x + y + z + sum(rest) + len(more)
        return total

    for i in range(3):
        late.append(lambda j=i: (i, j))
    return add(1), add(1, 2, 3, z=4, x=5), [f() for f in late], add.__qualname__, add.__defaults__


@case
def globals_and_nonlocals(log):
    global COUNT, ABSENT
    COUNT = 1
    COUNT += 2
    for COUNT in range(COUNT):
        log(COUNT)
    (COUNT := COUNT + 1), [COUNT := COUNT + x for x in range(3)]
    ABSENT, *_ = 1, 2
    del ABSENT
    x = 1

    def remove():
        nonlocal x
        del x

    def raise_it():
        nonlocal x
        x += 1

    def count_absent():
        global ABSENT
        ABSENT += 1

    log.attempt(raise_it, remove, remove, raise_it, count_absent, lambda: x)
    return COUNT


@case
def declarations_in_blocks(log):
    try:
        if log is not None:
            global COUNT
            COUNT = 5
    finally:
        global _LATE
        _LATE = COUNT
    return _LATE


class _Private:
    __shared = 1
    __slots__ = ("__x", "__dict__")

    def __init__(self, __value=2):
        self.__x = __local = __value
        if __local:
            self.__x += self.__shared
            self.__y__ = [self.__x + __i for __i in range(2)]
        global __hidden
        __hidden = self.__method()

    def __method(self):
        __count = 0

        def inner():
            nonlocal __count
            __count += self.__x

        inner()
        return __count, (lambda: self.__shared)()


@case
def private_names(log):
    x = _Private()
    return x._Private__x, vars(x), globals()["_Private__hidden"]


class Base:
    def __init__(self, x):
        self.x = x

    def __init_subclass__(cls, tag=None):
        super().__init_subclass__()
        cls.tag = tag

    def name(self):
        return "base"

    @classmethod
    def make(cls):
        return cls(0)

    @property
    def size(self):
        return self.x

    @size.setter
    def size(self, value):
        self.x = value

    @staticmethod
    def twice(x):
        return 2 * x


class Derived(Base, tag=1):
    def __init__(self, x):
        if x >= 0:
            self = self
            super().__init__(x + 1)

    def name(self):
        for x in super().name():
            pass
        return x, super(Derived, self).name(), __class__.__name__, [y for y in super().name()]

    @classmethod
    def make(cls):
        return super().make()

    @functools.cached_property
    def once(self):
        return super().size + 1


@case
def classes(log):
    class Local(Derived, tag=log(2) and log(3)):
        y = [i for i in range(2)] if log else None

        def name(self):
            return super().name(), self.y

    x = Local.make()
    x.size += 3
    log.attempt(lambda: delattr(x, "size"), lambda: Derived(), lambda: Derived(-1).size, lambda: Base(1, 2))
    return x.name(), x.once, x.twice(2), x.tag, Local.__qualname__, vars(x)


class Meta(type):
    def __call__(cls, *args):
        return args, super().__call__().__class__.__name__

    def __getitem__(cls, key):
        return key


class Abstract(abc.ABC):
    def __init__(self):
        pass

    @abc.abstractmethod
    def f(self): ...


class Single:
    def __new__(cls, x):
        return x if x else super().__new__(cls)

    def __init__(self, x):
        return x


@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    y: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        object.__setattr__(self, "x", self.x + 1)


class Pair(typing.NamedTuple):
    a: int
    b: int = 2


class Colour(enum.IntFlag):
    RED, BLUE = 1, 2


class Box(typing.Generic[typing.AnyStr]):
    def __init__(self, kind=None, function=None):
        self.kind = kind


class Failure(Exception):
    def __init__(self, a, b):
        self.a = a


@case
def construction(log):
    class Made(metaclass=Meta):
        pass

    def freeze():
        Point(1).x = 2

    log.attempt(Abstract, freeze, lambda: Single(0), lambda: Colour(8), lambda: Point(1) < 3, lambda: Pair())
    made = Made(1), Made[2], Single(3), Box[str](kind=1, function=2).kind, Failure(1, 2).args, Colour.RED | 2
    return made, Point(1) < Point(2), dataclasses.replace(Point(1), y=[1]), Pair(1) + (3,), 2 * Pair(1), Pair(1)[::-1]


@case
def decorators(log):
    def tagged(tag):
        def decorate(function):
            log(tag)

            @functools.wraps(function)
            def call(*args, **kwargs):
                """Its own."""
                return tag, function(*args, **kwargs)

            return call

        return decorate

    @tagged(log(1))
    @tagged(log(2) if log else 0)
    def f(x: log(5) = log(3)) -> int:
        """The docstring."""
        return x

    @functools.lru_cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @functools.singledispatch
    def kind(x):
        return "any"

    kind.register(int, lambda x: "int")
    return f(), f.__doc__, f.__annotations__, fibonacci(20), kind(1), kind(""), functools.partial(f, x=4)()


@case
def generators(log):
    def inner():
        try:
            sent = yield 1
            while sent and (yield sent):
                sent -= 1
        except KeyError:
            yield "caught"
        finally:
            log("closed")
        return "done"

    def outer():
        log((yield from inner()))
        yield from [x for x in (yield)]

    def stopping():
        yield next(iter(()))

    a, b, c = outer(), inner(), inner()
    log([next(a), a.send(2), a.send(1), a.send(0), a.send("xy"), next(b), b.throw(KeyError()), next(c), c.close()])
    log.attempt(lambda: list(stopping()), lambda: [next(iter(())) for _ in "a"], lambda: sum(next(c) for _ in "a"))
    return list(a), list(b), a.__name__, a.__qualname__, list((lambda: (yield 3))())


@case
def a_loop_leaves_its_iterator_open(log):
    numbers, pairs = (log(x) for x in range(9)), iter("abcdef")
    for x in numbers:
        if x == 2:
            break
    for i, (a, b) in enumerate(zip(pairs, pairs)):
        if i:
            break
    for x, y in zip(numbers, range(2)):
        pass
    return list(numbers), list(pairs)


@case
def lazy_consumers(log):
    def max(items):
        return items

    kept = []
    for k in range(3):
        kept.append(max(log(x) for x in range(k + 1)))
    return [list(x) for x in kept], any(log(x) for x in (0, 1, 2)), min((x for x in ()), default=1)


@case
def asynchronous(log):
    class Lock:
        async def __aenter__(self):
            return log("in")

        async def __aexit__(self, *failure):
            log("out")

    @types.coroutine
    def pause():
        yield

    async def count(n):
        for i in range(n):
            await pause()
            yield i

    async def main():
        async with Lock() as name:
            async for i in count(3):
                if i and await asyncio.sleep(0, i):
                    break
            else:
                log("never")
        return name, [x async for x in count(2)], [await asyncio.sleep(0, x) for x in "ab" if x]

    running = main()
    try:
        while True:
            running.send(None)
    except StopIteration as stop:
        return stop.value


@case
def comprehensions(log):
    x, rows = "outer", [[1, 2], [], [3]]
    if rows:
        x = x + "!"
    log([x for x in rows if x for x in x if x > 1 if log(x)])
    log({log(k): log(v) for k, v in zip("ab", (1, 2))})
    log([[y if y > 1 else -y for y in row or [0]] for row in rows and rows])
    log([y for row in rows for y in [z or 1 for z in row]])
    log([last := y for y in range(3) if (seen := y) != 1])
    log([0 for rows[1][:] in ("ab",)])
    log([lambda: y for y in range(2)][0]())
    log(sum([[y] for y in range(3)], []) + [sum(y for y in (0.1,) * 10), math.fsum(y for y in (0.1,) * 10)])
    return x, last, seen, rows, {y % 2 for y in range(5)}, tuple(a + b for a, *_, b in ("abc", "de"))


@case
def matching(log):
    for subject in (0, "a", None, [1, 2, 3], (1,), {"k": 1, "j": 2}, Point(4), Pair(1), 2.5, Colour.RED):
        match subject:
            case 0 | None:
                continue
            case str(text) if log(text) and len(text) < 2:
                log(text)
            case Pair(a, b=2):
                log(a)
            case [first, *rest] if rest:
                log((first, rest))
            case {"k": value, **others}:
                log((value, others))
            case Point(x=5) as point:
                log(point)
            case Colour.RED:
                return "red"
            case _:
                log("other")
        log("next")


@case
def context_managers(log):
    @contextlib.contextmanager
    def block(name):
        log(name)
        try:
            yield name, name
        finally:
            log(sys.exception())

    holder, places = types.SimpleNamespace(), {}
    for i in range(4):
        with block("a") as (holder.x, places[i]), contextlib.suppress(KeyError), block("b"):
            if i == 0:
                continue
            if i == 1:
                raise KeyError(i)
            if i == 3:
                return log((holder, places))
        log("after")


@case
def exceptions(log):
    def run(way):
        for _ in range(2):
            try:
                if way == "return":
                    return log(way)
                if way == "break":
                    break
                if way == "continue":
                    continue
                if way:
                    raise way
            except (KeyError, IndexError) as failure:
                raise ValueError(log(1)) from failure
            except OSError:
                raise
            except TypeError as failure:
                log(failure)
            else:
                log("else")
            finally:
                log("finally")
        return failure

    def overriding():
        for i in range(3):
            try:
                return i
            finally:
                if i < 2:
                    continue

    ways = ("return", "break", "continue", None, KeyError, OSError(2), TypeError, 3)
    log.attempt(overriding, *(functools.partial(run, x) for x in ways))
    try:
        run(KeyError)
    except ValueError as failure:
        return failure.__cause__, failure.__context__


@case
def exception_groups(log):
    for _ in range(2):
        try:
            raise ExceptionGroup("both", [KeyError(1), OSError(2)])
        except* KeyError as group:
            log(group.exceptions)
        except* OSError:
            if log:
                log("second")


@case
def assertions(log):
    def check(x):
        assert x, log("message")
        assert x > 1 and log(x)
        if x > 3:
            raise ValueError(f"{log(x)} is large") from None
        elif not x > 2:
            log("first")
            raise KeyError
        return x

    log.attempt(*(functools.partial(check, x) for x in range(5)))


@case
def loops_with_else(log):
    for n in range(4):
        for i in range(n):
            if i == 2:
                break
        else:
            log(n)
            if n == 1:
                continue
        while (n := n - 1) > 0:
            if n == 2:
                break
        else:
            if n == 0:
                break
        log("end")
    else:
        log("never")
    while True:
        return n, i


@case
def loops_over_what_changes(log):
    items, table, array = [1, 2, 3], {1: 1}, np.arange(4)
    for i, x in enumerate(items, start=1):
        if i < 4:
            items.append(x * 2)
    for x in reversed(items):
        items[0] = log(x)
    for i, x in enumerate(array):
        array[(i + 1) % 4] += x
    for table["k"], items[0] in zip("ab", "cd"):
        pass

    def grow():
        for key in table:
            table[key, 1] = 0

    def over(*makers):
        for x in makers[0](*makers[1:]):
            log(x)

    def heads():
        for x in sorted(zip(range(2), reversed(range(2)), strict=True), key=lambda x: x[1]):
            log(x)
        for x in itertools.product(range(2), "ab", repeat=1):
            log(x)
        for x in np.ndindex(2, 1):
            log(x)
        for x in enumerate(range(True, np.int8(3)), True):
            log(x)
        for x in zip(range(2), [1], strict=True):
            log(x)

    log.attempt(grow, heads, lambda: over(range, 1.5), lambda: over(int), lambda: [x for x in range(1, 2, 0)])
    log.attempt(lambda: [x for x in range(1.5)], lambda: [x for x in zip(1)], lambda: [x for x in reversed({1})])
    log.attempt(
        lambda: [x for x in np.array(1)], lambda: [x for x in zip()], lambda: [x for x in range(2**70, 2**70 + 2)]
    )
    return items, array


@case
def deletion(log):
    a, b, c = [0, 1, 2, 3], {"k": 1}, types.SimpleNamespace(x=1)
    del a[log(0)], a[::2], (b["k"], c.x)
    log((a, b, c))
    if a:
        del a
    return a


@case
def unpacking(log):
    def show(*args, **kwargs):
        return args, kwargs

    a, (b, *c), d = e = [1, "xyz", 2]
    a, d = d, a
    i, c[i] = 1, 5
    f = f[0] = [0]

    def unpack(x):
        p, q = x

    log.attempt(*(functools.partial(unpack, x) for x in (1, [1], "abc", np.eye(2), None)))
    log.attempt(lambda: show(**{"a": 1}, **{"a": 2}) and 0, lambda: [*1], lambda: {**1})
    return show(*c, log(1), *e, k=log(2), **{"function": 3, "self": 4}), [*c, *"ab"], {**{1: 2}, 3: 4}, {*c}, f


@case
def formatting(log):
    x, width = 3.14159, 8
    return f"{x!r:>{width}} {x:.{log(2)}f} {x=} {'a' if x else 'b'!s} {[y for y in 'ab']} {{}}", "%s %d" % ("a", 1)


@case
def order_of_evaluation(log):
    table = {}
    log(1) < log(2) < log(0) < log(5)
    log(1) < log(2) <= log(2) != log(3) in log([3]) is not log(None)
    table[log("key")] = table[log("other")] = log("value")
    table[log("key")] += log("more")
    log(log)(log(1) + log(2) * log(3))
    log([0, 1, 2])[log(0) : log(2) : log(1)]
    log(0) and log(1) or log("") or log(2) and log(3)
    log(1) if log(0) else log(2) if log(3) else log(4)
    return table


@case
def each_truth_is_taken_once(log):
    yes, no = Truth(log, True), Truth(log, False)
    if yes and no or not no and yes:
        log("if")
    while no or no:
        pass
    log((yes and no, no or yes, not yes, 1 if no or yes else 2, no < 1 < 2, yes < 1 < 2))
    if no < 1 < 2:
        log("never")
    log([1 for x in (yes, no) if x and yes])
    assert no or yes
    log.attempt(lambda: 1 if np.ones(2) else 2, lambda: np.ones(1) and 5)


@case
def augmented_assignment(log):
    a = b = [1]
    a += (2,)
    a += "x"
    a *= 2
    c = d = (1, [2])
    c += (3,)
    e = f = np.arange(3.0)
    e[1:] **= 2
    e @= np.eye(3)
    e //= 2
    g = h = {1}
    g |= {2}
    g ^= {1}
    n = 7
    n <<= 2
    n %= 5
    counts = collections.Counter("aab")
    counts["c"] += 1
    counts -= collections.Counter("a")

    def in_tuple():
        d[1] += [3]

    def cast():
        x = np.arange(2)
        x += 0.5

    def unbound():
        y += log(1)

    def mismatch():
        x = 1
        x += "a"

    log.attempt(in_tuple, cast, unbound, mismatch)
    return a is b, b, c, d, e is f, f, h, n, counts


class Left:
    def __init__(self, log):
        self.log = log

    def __add__(self, other):
        return self.log("add") and NotImplemented

    def __radd__(self, other):
        return "radd"

    def __iadd__(self, other):
        return self.log("iadd") and NotImplemented

    def __lt__(self, other):
        return self.log("lt") and NotImplemented

    def __eq__(self, other):
        return self.log("eq") and NotImplemented

    def __neg__(self):
        return "neg"

    def __index__(self):
        return 2

    def __pow__(self, other, modulus=None):
        return modulus

    __hash__ = __mul__ = None


class Right(Left):
    __array_ufunc__ = None

    def __radd__(self, other):
        return "right"

    def __gt__(self, other):
        return "gt"

    def __rmul__(self, other):
        return "rmul"

    def __rmod__(self, other):
        return "rmod"


class Plain:
    def __index__(self):
        return 2


class Items(list):
    pass


@case
def operator_protocols(log):
    left, right = Left(log), Right(log)

    def in_place(a, b):
        a += b
        return a

    log.attempt(
        *(lambda: left + right, lambda: right + left, lambda: left + left, lambda: 1 + left, lambda: [1] + left),
        *(lambda: left < right, lambda: left < left, lambda: 1 > left, lambda: left == right, lambda: left != left),
        *(lambda: -left, lambda: +left, lambda: [0] * left, lambda: [0] * right, lambda: left**2),
        *(lambda: Plain() * [0], lambda: np.ones(2) * right, lambda: ("%s" % right)[0], lambda: pow(left, 2, 3)),
        *(lambda: in_place(left, right), lambda: in_place([1], left), lambda: left - 1),
        *(lambda: Items([1]) + [2], lambda: 2 * Items([1]), lambda: in_place(Items(), "a"), lambda: Items() + 1),
        *(
            lambda: left in [left],
            lambda: 1 in left,
            lambda: np.float64(1) + right,
            lambda: Plain() == Plain(),
            lambda: Plain() != None,
            lambda: None == left,
        ),
    )


class Old:
    def __getitem__(self, i):
        return [1, 2, 3][i]


class Container:
    def __init__(self, log):
        vars(self)["log"] = log

    def __getitem__(self, key):
        return self.log(key)

    def __setitem__(self, key, value):
        self.log((key, value))

    def __delitem__(self, key):
        self.log(key)

    def __getattr__(self, name):
        return name

    def __setattr__(self, name, value):
        self.log((name, value))

    def __len__(self):
        return 0

    def __contains__(self, x):
        return [x]

    def __iter__(self):
        yield self.log(1)

    def __call__(self, *args):
        return args

    def __class_getitem__(cls, key):
        return key

    @property
    def failing(self):
        raise AttributeError


class Table(dict):
    def __missing__(self, key):
        return self.setdefault(key, 0)


@case
def container_protocols(log):
    x, table = Container(log), Table()
    x[1:2, ..., None] = x[*(1, 2)]
    x[1] += 1
    x.owner += "!"
    x.__class__ = 1
    del x[::2]
    table["a"] += 1
    log.attempt(lambda: table[[]], lambda: x.log.absent)
    return (
        not x,
        [*x],
        1 in x,
        1 not in x,
        x(1),
        x.failing,
        Container[1],
        [y for y in Old()],
        3 in Old(),
        table,
        list[int],
    )


@case
def reflection(log):
    a, b = 1, 2
    for c in range(2):
        if a and b:
            d = eval("a + b + c")
    return sorted(locals()), sorted(vars()), dir(), sys._getframe().f_code.co_name, "{a}".format(**locals())


@case
def reflection_in_a_comprehension(log):
    a = 1
    return [eval("x") for x in (a, 2)], [sorted(set(locals()) & {"x"}) for x in "a"]


@case
def a_warning_names_its_line(log):
    def warn():
        warnings.warn("inner", stacklevel=2)

    with warnings.catch_warnings(record=True, action="always") as found:
        warn()
        warnings.warn("outer")
    return [(x.filename, x.lineno) for x in found]


@case
def lambdas_on_one_line(log):
    fs = [lambda x: x + 1, lambda x: x + 1.0, lambda x: x + True, lambda x: lambda y: x - y, lambda x=lambda: 4: x()]
    gs = [lambda a, b: (a, b), lambda a, *b: (a, b), lambda a, **b: (a, b), lambda a, *, b=0: (a, b)]
    return fs[0](1), fs[1](1), fs[2](1), fs[3](1)(3), fs[4](), gs[0](1, 2), gs[1](1, 2), gs[2](1), gs[3](1)


@case
def imports_and_annotations(log):
    import os.path
    from math import pi as turn

    x: int
    y: list[log(1)] = 2
    holder = types.SimpleNamespace()
    holder.z: float = turn
    if y:
        x = os.path.basename("a/b")
    return x, y, holder


@case
def library_calls(log):
    heap, nested = [3, 1, 2], [[1], [2]]
    heapq.heapify(heap)
    heapq.heappush(heap, 0)
    other = copy.deepcopy(nested)
    other[0].append(nested[0] is copy.copy(nested)[0])
    log(list(map(lambda x, y: x * y, heap, filter(None, heap))))
    log(
        (
            max(heap, key=lambda x: -x),
            min(1, 1.0),
            sum([0.5, 1], 2),
            abs(-1),
            round(2.5),
            float("1"),
            isinstance(1, int),
        )
    )
    log.attempt(lambda: max([]), lambda: math.sqrt(-1), lambda: heap(), lambda: len(1), lambda: None.x, lambda: 1 / 0)
    return heap, other, functools.reduce(operator.mul, heap[1:]), np.array([[1, 2.5]]).T.dot([2]), np.r_[1:3, 0]


@case
def recursion(log):
    def depth(n):
        if n == 0:
            return 0
        return 1 + depth(n - 1)

    return depth(400)
