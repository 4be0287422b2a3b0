"""Runs the body of a closure for SciPy: in NumPy at first, and natively once it has been called often."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jitgrad.graph.body import Body
from jitgrad.graph.evaluate import Runner, computed, needed
from jitgrad.trace.evaluation import Evaluation
from jitgrad.trace.history import key_of

_INTERPRETED_CALLS = 500
_MOST_KEPT = 256


class Evaluator:
    """`run` takes the values of the parameters, and returns new arrays: the results, and then one for each check."""

    def __init__(self, body: Body) -> None:
        self._body, self._calls = body, 0
        self.run: Runner = self._interpreted

    @np.errstate(all="ignore")
    def _interpreted(self, *values: Any) -> Any:
        body = self._body
        self._calls += 1
        if self._calls == _INTERPRETED_CALLS:
            self.run = Evaluation.compiler(body.parameters, [*map(computed, body.results), *body.checks]) or self.run
        return [np.array(y)[()] for y in body.evaluate(*values)]


_evaluators: dict[Hashable, Evaluator] = {}


def _key(body: Body) -> Hashable:
    """Eager code traces a function anew for each solve, so bodies that compute the same share an evaluator."""
    roots: Sequence[Any] = [*body.results, *body.checks]
    nodes = [*body.parameters, *needed(roots, set(body.parameters))[0]]
    places = {x: i for i, x in enumerate(nodes)}
    steps = [
        (x.op, x.shape, x.dtype, key_of(x.attributes, False), *(places[computed(y)] for y in x.inputs)) for x in nodes
    ]
    return len(body.results), *(places[computed(y)] for y in roots), *steps


def evaluator_of(body: Body) -> Evaluator:
    if len(_evaluators) > _MOST_KEPT:
        _evaluators.clear()
    return _evaluators.setdefault(_key(body), Evaluator(body))
