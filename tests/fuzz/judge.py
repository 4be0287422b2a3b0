"""Runs a script, compiled or eagerly, and compares it with the reference."""

import contextlib
import importlib
import traceback
import warnings
from functools import partial
from unittest import mock

import numpy as np
from fuzz import interpreter, reference
from fuzz.scripts import HEADER, execute
from fuzz.tally import PLAIN
from oracles import eagerly

import jitgrad as jg
from jitgrad import backends
from jitgrad.backends.cpu import tuning
from jitgrad.backends.cuda import tuning as cuda_tuning

ROUNDINGS = 8  # that a result may be off by itself
SPREAD = 3  # times the furthest that a disturbed run strays
MOST_DISTURBED = 24

_REASSOCIATE = importlib.import_module("jitgrad.lower.reassociate")

TUNINGS = {
    "cpu": tuning.TUNING,
    "cuda": cuda_tuning.TUNING,
    # Every sum and product is split, however small.
    "split": tuning.TUNING._replace(
        reduction_parts=lambda results, length, along_rows: 2 + length % 3,
        matmul_parts=lambda batch, rows, columns, depth, transposed: 2 + depth % 3,
        held_back=0,
    ),
}
_LOWERED_LIMITS = {
    "lower.arrange": {"_WORTH_COPYING": 1},
    "lower.loops.updates": {"_SMALLEST_PLACED": 1, "SMALLEST": 1},
    "lower.stencils.frames": {"SMALLEST": 80, "_BORDER_SHARE": 3},
    "lower.stencils.inlining": {"SMALLEST": 80},
    "lower.loops.columns": {"_SHORTEST_COLUMN": 2},
    "lower.loops.rotation": {"SMALLEST": 80},
    "graph.buffers": {"SMALLEST": 1},
    "autodiff.loops.replay": {"SMALLEST": 1},
    "autodiff.loops.segments": {"_MOST_STEPS": 2},
    "backends.cpu.tasks": {"CYCLES_PER_THREAD": 0.01, "CYCLES_PER_MOVED_BYTE": 0},
    "backends.cpu.loops": {"CYCLES_PER_THREAD": 0.01, "_FEWEST_CYCLES": 1, "_FEWEST_ROWS": 1},
}


@contextlib.contextmanager
def tuned(backend, name):
    """With "split", small programs also get the threads and the rewrites that are meant for large ones."""
    if name == "eager":  # a script has too few calls to wait for its path to be recorded
        with mock.patch("jitgrad.trace.history.VISITS_A_FORK", 0):
            yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backends.load(backend), "TUNING", TUNINGS[name]))
        if backend == "numpy":
            stack.enter_context(mock.patch.object(backends.load(backend), "Executable", interpreter.Executable))
        if name == "split":
            for module, limits in _LOWERED_LIMITS.items():
                stack.enter_context(mock.patch.multiple(f"jitgrad.{module}", **limits))
        yield


def prepared(main, mode, backend):
    if mode == "eager":  # its keywords stay Python's floats
        return lambda *arrays, **numbers: eagerly(partial(main, **numbers))(*arrays)
    return jg.jit(main, backend) if mode == "compiled" else main


def run(script, backend):
    """The outputs and then the Variables, after each call."""
    names = {x.name: x.value() for x in script.named("c")} | {x.name: jg.Variable(x.value()) for x in script.named("s")}
    main, values = prepared(execute(HEADER + script.function(), names)["main"], script.mode, backend), []
    for call in range(script.calls):
        given = {x: x.value(call) for x in script.named("a")}
        values += main(np.zeros(1), *given.values(), **script.numbers(call))
        values += [names[x.name].numpy() for x in script.named("s")]
        for x, now in [*given.items(), *((x, names[x.name]) for x in script.named("c"))]:
            assert now.tobytes() == x.value(call * (x in given)).tobytes(), f"the input {x.name} changed"
    return list(map(np.asarray, values))


class _Comparison:
    """One result, and the error that it is allowed so far."""

    def __init__(self, name, found, expected):
        self.name, self.allowed, self.scale = name, 0.0, 1
        eps = np.finfo(found.dtype).eps if found.dtype.kind == "f" else 0
        if isinstance(expected, reference.Slope):
            terms = found * reference.direction(found.shape).astype(reference.WIDE)
            found, self.scale = terms.sum(), np.sqrt(np.nansum(terms**2) + found.size)
            self.allowed = ROUNDINGS * eps * self.scale
        self.found, self.expected = self._plain(found), self._plain(expected)
        self.allowed += ROUNDINGS * eps * np.where(np.isfinite(self.expected), abs(self.expected), 0)
        self.error = self._distance(self.found)

    @staticmethod
    def _plain(x):
        return np.asarray(x.value if isinstance(x, reference.Slope) else x, reference.WIDE)

    def _distance(self, x):
        same = (x == self.expected) | (np.isnan(x) & np.isnan(self.expected))
        return np.where(same, 0, np.nan_to_num(abs(x - self.expected), nan=np.inf, posinf=np.inf))

    def widen(self, disturbed):
        self.allowed = np.maximum(self.allowed, SPREAD * self._distance(self._plain(disturbed)))

    @property
    def wrong(self):
        return self.error > self.allowed

    @property
    def relative_error(self):
        """The largest, as a share of the largest element."""
        largest = np.max(abs(self.expected), initial=self.scale, where=np.isfinite(self.expected))
        return np.max(self.error, initial=0) / largest

    def __str__(self):
        at = tuple(map(int, np.argwhere(self.wrong)[0]))
        values = f"{self.found[at]:.9g} for {self.expected[at]:.9g} +- {self.allowed[at]:.2g}"
        return f"{self.name} is wrong in {self.wrong.sum()} of {self.wrong.size} places, such as {at}: {values}"


def verdict(script, backend):
    """A kind of pass that `Tally` counts, or else what is wrong. An exception means that the script itself is."""
    with warnings.catch_warnings(action="ignore"):
        expected = reference.run(script)
        try:
            with mock.patch.object(_REASSOCIATE, "_Rewriter", wraps=_REASSOCIATE._Rewriter) as reassociating:
                found = run(script, backend)
        except Exception as failure:
            return f"{type(failure).__name__}: {str(failure)[:2000]}\n{traceback.format_exc(-4)[:2000]}"
        names = [*script.outputs, *(x.name for x in script.named("s"))] * script.calls
        for name, x in zip(names, found, strict=True):
            if (x.shape, x.dtype) != script.types[name]:
                return f"Type: {name} is {x.shape, x.dtype}, and in NumPy {script.types[name]}"
        comparisons = list(map(_Comparison, names, found, expected))
        # `inf * (b + c)` has a value where `inf * b + inf * c` has none.
        for x in comparisons if reassociating.called else ():
            x.error = np.where(np.isinf(x.found) & np.isnan(x.expected), 0, x.error)
        for seed in range(1, MOST_DISTURBED + 2):
            wrong = [i for i, x in enumerate(comparisons) if x.wrong.any()]
            if not wrong:
                break
            if seed > MOST_DISTURBED:
                return f"Value: {comparisons[wrong[0]]}"
            disturbed = reference.run(script, seed)
            for i in wrong:
                comparisons[i].widen(disturbed[i])
    if not script.computes:
        return "skipped"
    if max(x.relative_error for x in comparisons) > PLAIN[script.coarsest]:
        return "widened"
    return "tight" if seed == 1 else "rounded"
