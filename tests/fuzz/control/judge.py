"""Runs a random function as plain Python and under jitgrad's transforms, and shrinks it if they differ."""

import collections
import contextlib
import itertools
import re
import runpy
import warnings
from unittest import mock

import numpy as np
from fuzz.control.programs import HEADER, function, is_tame, random_lines
from fuzz.scripts import Line
from fuzz.search import end_of

import jitgrad as jg
from jitgrad.compiled import recording
from jitgrad.follow import loops

POINTS = 4
_files = itertools.count()


class Fault(Exception):
    """Its message starts with its kind."""


def _outcome(f, *args):
    try:
        return f(*args)
    except Exception as failure:
        return failure


def _require_same(what, found, expected):
    if isinstance(found, Exception):
        words = [str(x).partition("\n")[0] for x in (found, expected)]
        is_worded_by_user = type(expected) in (ValueError, KeyError, AssertionError)
        if type(found) is not type(expected) or (is_worded_by_user and words[0] != words[1]):
            raise Fault(f"{what} raises {type(found).__name__}: {found}\nPython gives {expected!r}") from found
    elif isinstance(expected, Exception) or not np.allclose(found, expected, 1e-8, 1e-9, equal_nan=True):
        raise Fault(f"{what} is wrong: {found}\nPython gives {expected!r}")


def _require_gradient(what, f, point, found):
    """Along one direction. At a jump, the differences of the two sides disagree, and say nothing."""
    step, (x, p) = 1e-6, point
    direction = np.array([0.6, -0.9, 0.7, 1.1, 0.8])
    values = [_outcome(f, x + h * direction[:4], p + h * float(direction[4])) for h in (-step, 0, step)]
    if not any(isinstance(y, Exception) for y in values) and np.isclose(*np.diff(values) / step, 1e-3, 1e-4):
        slope, expected = np.append(*found) @ direction, (values[2] - values[0]) / 2 / step
        if not np.isclose(slope, expected, 1e-5, 1e-6 * (1 + abs(values[1]))):
            raise Fault(f"{what} has a wrong gradient: {slope}\nDifferences give {expected}")


def _try_points(what, f, transformed, points, expected):
    for point, wanted in zip(points, expected):
        found = _outcome(transformed, point[0].copy(), point[1])
        _require_same(what, found[0] if type(found) is tuple else found, wanted)
        if type(found) is tuple:
            _require_gradient(what, f, point, found[1])


def _try_batch(f, transform, points, expected, may_refuse):
    """Nothing under `vmap` can fall back, as it has no one value to go by."""
    points, expected = zip(*[(x, y) for x, y in zip(points, expected) if not isinstance(y, Exception)])
    x, p = map(np.array, zip(*points))

    def total(x, p):
        values = jg.vmap(lambda x, p: f(x, p) + 0 * p)(x, p)
        return values.sum(), values

    found = _outcome(transform(jg.value_and_grad(total, (0, 1), has_aux=True)), x, p)
    if may_refuse and isinstance(found, Exception):
        return
    _require_same("vmap", found if isinstance(found, Exception) else found[0][1], expected)
    for point, *gradient in zip(points, *found[1]):
        _require_gradient("vmap", f, point, gradient)


@contextlib.contextmanager
def _counting(counts):
    """Short loops roll, and `counts` tells what the traces did."""
    attempt = recording._Tracing._attempt

    def counted(tracing, scope, outside):
        counts["fell back"] |= bool(tracing._fallbacks.plain)
        run = attempt(tracing, scope, outside)
        counts["has control in its graph"] |= bool(scope.trace.rolled)
        return run

    thresholds = mock.patch.multiple(loops, FEWEST_STEPS=2, FEWEST_OPERATIONS=0)
    counting = mock.patch.object(recording._Tracing, "_attempt", counted)
    with thresholds, counting, warnings.catch_warnings(action="ignore"):
        yield


def judge(lines, seed, backend, folder):
    """Raises a Fault, or counts what the function has exercised."""
    path = folder / f"program{next(_files)}.py"
    path.write_text(HEADER + function(lines))
    f, generator = runpy.run_path(str(path))["f"], np.random.default_rng(seed)
    points = [(generator.uniform(-1, 1, 4), float(generator.uniform(-1, 1))) for _ in range(POINTS)]
    counts = collections.Counter()
    with _counting(counts):
        expected = [_outcome(f, x.copy(), p) for x, p in points]
        returns = not all(isinstance(x, Exception) for x in expected)
        both = jg.value_and_grad(lambda x, p: f(x, p) + 0 * p, (0, 1))
        _try_points("jit", f, jg.jit(f, backend=backend), points + points[:1], expected + expected[:1])
        found = counts.copy()
        if is_tame(seed) and returns and counts["fell back"]:
            raise Fault("jit falls back to plain Python")
        _try_points("jit of grad", f, jg.jit(both, backend=backend), points, expected)
        _try_points("eager grad", f, both, points[:1], expected)
        if returns and (is_tame(seed) or seed % 2):
            transform = jg.jit(backend=backend) if seed % 4 < 2 else lambda f: f
            _try_batch(f, transform, points, expected, may_refuse=not is_tame(seed))
    return found + collections.Counter(programs=1, returned=returns)


def _smaller(lines):
    yield [x for x in lines if not x.text.startswith("total = total")]
    for i, line in sorted(enumerate(lines), key=lambda x: (x[0] - end_of(lines, x[0]), -x[0])):
        before, inner, after = lines[:i], lines[i + 1 : end_of(lines, i)], lines[end_of(lines, i) :]
        if not line.pinned or line.text.startswith(("def", "while")):
            yield before + after
            yield [*before, Line(line.depth, "pass"), *after]
        if inner and not line.pinned:
            yield before + [x._replace(depth=x.depth - 1) for x in inner] + after


def _kind(fault):
    return str(fault).partition(":")[0]


def shrunk(lines, fault, seed, backend, folder, tries):
    """A shorter function with the same kind of fault, and that fault."""
    refused = set()
    while True:
        for candidate in _smaller(lines):
            removed = frozenset(map(id, lines)).difference(map(id, candidate)), len(candidate) - len(lines)
            if removed in refused or len(function(candidate)) >= len(function(lines)):
                continue
            if (tries := tries - 1) < 0:
                return lines, fault
            refused.add(removed)
            try:
                judge(candidate, seed, backend, folder)
            except SyntaxError:
                tries += 1
            except Fault as found:
                if _kind(found) == _kind(fault):
                    lines, fault = candidate, found
                    break
        else:
            return lines, fault


def _without_unused(lines):
    text = function([x for x in lines if not x.text.startswith("nonlocal")])
    return [x for x in lines if not (x.pinned and (name := re.match(r"(\w+) = ", x.text)) and _is_lone(name[1], text))]


def _is_lone(name, text):
    return len(re.findall(rf"\b{name}\b", text)) == 1 and "def h" not in text


def report(seed, backend, folder, counts, tries=150):
    """Nothing if the seed's function is right, or else its fault and a short function that shows it."""
    lines = random_lines(seed)
    try:
        counts.update(judge(lines, seed, backend, folder))
    except Fault as found:
        counts.update(programs=1, failed=1)
        lines, fault = shrunk(lines, found, seed, backend, folder, tries)
        comment = "".join(f"# {x}\n" for x in f"Seed {seed} on {backend}: {fault}".splitlines())
        return comment + function(_without_unused(lines))
    return ""
