"""On plain values a twin gives the results, side effects and exceptions of its original."""

import runpy
import sys
import textwrap
import warnings

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.follow.twins import twin

with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # of a `continue` in a `finally`
    from follow.syntax_cases import CASES, Log

# The version that each needs, and its source.
NEWER = {
    "generics": (
        (3, 12),
        """
        class Stack[T](list[T]):
            def top[U](self, __default: U = None) -> T | U:
                kinds = [T, U] if self else [super().__len__()]
                return self[-1] if self else __default, kinds

        def case[V](log):
            type Alias[K] = dict[K, log(V)]
            def first[T: (int, str), *Ts, **P](x: T = log(1) or 2, f=lambda: 3) -> T:
                return x, T, f()
            class Local[T](Stack[T] if log else list):
                pass
            if log:
                log("before")
            return first(), Stack([1]).top(), Local().top(2), Alias.__value__, first.__type_params__
        """,
    ),
    "nested quotes": ((3, 12), """def case(log): return f"{"a" if log else f"{log(1):{"<"}3}"}" """),
    "type defaults": ((3, 13), "def case[T = int](log): return T.__default__ if not log else 0"),
    "templates": (
        (3, 14),
        """
        def case(log):
            x = [1]
            try:
                1 / 0
            except KeyError, ZeroDivisionError:
                text = t"{x[0] + 1!r:>{log(3)}} and {x and x}"
            def f(a: x[0] or later): pass
            return text.strings, text.interpolations, f.__annotations__
        """,
    ),
}


def outcome(function):
    log = Log()
    try:
        log(function(log))
    except Exception as failure:
        log(failure)
    return list(log)


def outside(function):
    return outcome(twin(function))


def _within(transform):
    def run(function):
        found = []

        def traced(x):
            found.append(outcome(function))
            return x

        transform(traced)(np.float64(1))
        return found[0]

    return run


WAYS = {"outside": outside, "eager": _within(jg.grad), "jit": _within(jg.jit(backend="numpy"))}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", CASES, ids=lambda x: x.__name__)
def test_a_twin_does_what_its_original_does(function, way):
    assert twin(function)
    assert WAYS[way](function) == outcome(function)


def defined(source, folder, name="case"):
    (folder / "module.py").write_text(textwrap.dedent(source))
    return runpy.run_path(str(folder / "module.py"))[name]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [name for name, (version, _) in NEWER.items() if sys.version_info >= version])
def test_newer_syntax_is_followed(name, way, tmp_path):
    function = defined(NEWER[name][1], tmp_path)
    assert twin(function)
    assert WAYS[way](function) == outcome(function)


LONG = {
    "returns": "".join(f"    if len(log) == {300 - i}:\n        return {i}\n" for i in range(301)),
    "elifs": "    if log:\n        pass\n" + "".join(f"    elif log({i}) == 99:\n        return\n" for i in range(200)),
    "terms": f"    return {' + '.join(f'log({i})' for i in range(900))}",
    "alternatives": f"    return {' or '.join(['log(0)'] * 400)}",
    "nested loops": "".join(f"{'    ' * i}for x{i} in [1]:\n" for i in range(1, 20)) + "    " * 20 + "return log(1)",
}


@pytest.mark.parametrize("name", LONG)
def test_long_generated_functions_are_followed(name, tmp_path):
    function = defined(f"def case(log):\n{LONG[name]}", tmp_path)
    assert outside(function) == outcome(function)
