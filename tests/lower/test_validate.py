"""The validator finds each kind of fault that is planted in a graph, or in a pass."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import lower
from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.node import Graph, Node, new_node
from jitgrad.graph.sizes import Span
from jitgrad.lower import validate

FLOAT = np.dtype(np.float64)
X, ROW, STRAY = (Node("argument", (), shape, FLOAT) for shape in [(3, 4), (4,), (3, 4)])
STATE = build.parameter(X)


def numbered_too_late():
    x = build.elementwise("negative", X)
    y = build.elementwise("negative", x)
    object.__setattr__(x, "number", y.number + 1)
    return y


def scan(body, *inputs):
    return build.items(body.scanned(inputs, 1, len(inputs) - 1, 2, False))[0]


FAULTS = [
    (lambda: Node("exp", (X,), (4, 3), FLOAT), "should be float64"),
    (lambda: Node("less", (X, X), X.shape, FLOAT), "should be bool"),
    (lambda: Node("add", (X, ROW), X.shape, FLOAT), "broadcasts an input"),
    (lambda: build.elementwise("add", build.cast(X, build.INDEX), X), "mixes dtypes"),
    (lambda: build.elementwise("where", X, X, X), "condition"),
    (numbered_too_late, "numbered before"),
    (lambda: build.slice_of(X, [Span(0, 3), Span(2, 3)]), "window out of range"),
    (lambda: build.slice_of(X, [Span(1, 3, -1), Span(0, 4)]), "window out of range"),
    (lambda: build.place(X, X, [Span(0, 2), Span(0, 4)]), "does not fit its window"),
    (lambda: build.reshape(X, (5, 2)), "refused by its own rules"),
    (lambda: build.broadcast(X, (3, 8)), "refused by its own rules|reaches outside|another shape"),
    (lambda: build.slide(X, 1, 3, 3), "reaches outside"),
    (lambda: build.gather(X, X, 0), "index that does not fit"),
    (lambda: build.matmul(X, X), "sides that do not fit"),
    (lambda: build.elementwise("exp", STRAY), "not an argument"),
    (lambda: build.elementwise("exp", build.routine("sort", [X], [(X.shape, FLOAT)])), "wrong kind"),
    (lambda: scan(Body([STATE], [build.elementwise("add", STATE, X)]), X), "not closed"),
    (lambda: scan(Body([STATE], [STATE]), ROW), "inputs that do not fit"),
    (lambda: scan(Body([STATE, build.parameter(ROW)], [STATE]), X, X), "inputs that do not fit"),
    (lambda: scan(Body([STATE], [build.reshape(STATE, (12,))]), X), "outputs that do not fit"),
    (lambda: scan(Body([STATE], [Node("exp", (STATE,), (), FLOAT)]), X), "outputs that do not fit"),
    (lambda: scan(Body([STATE], [Node("add", (STATE, build.constant(1, FLOAT)), X.shape, FLOAT)]), X), "broadcasts"),
]


@pytest.mark.parametrize(("make", "message"), FAULTS)
def test_a_planted_fault_is_found(make, message):
    with pytest.raises(validate.InvalidGraph, match=message):
        validate.validate(Graph([X, ROW], [make()], {}, []))


def test_a_write_must_fit_its_variable():
    with pytest.raises(validate.InvalidGraph, match="does not fit its Variable"):
        validate.validate(Graph([X], [], {jg.Variable(np.zeros(3)): X}, []))


def transposing_by_mistake(graph):
    return graph.map(lambda x: new_node(x.op, x.inputs, x.shape[::-1], x.dtype, x.attributes, x.line))


@pytest.mark.parametrize(
    ("name", "broken", "message"),
    [
        ("simplify", lambda graph: graph, "after simplify: <stop_gradient .* should be gone"),
        ("expand", lambda graph, tuning: graph, "after expand: <concatenate .* should be gone"),
        ("arrange", transposing_by_mistake, "after arrange: .* should be float64"),
    ],
)
def test_a_faulty_pass_is_named(monkeypatch, name, broken, message):
    monkeypatch.setattr(lower, name, broken)
    with pytest.raises(validate.InvalidGraph, match=message):
        jg.jit(lambda x: np.exp(np.concatenate([x, jg.stop_gradient(x)])), backend="numpy").program(np.ones((3, 4)))


def test_nothing_is_checked_unless_it_is_switched_on(monkeypatch):
    monkeypatch.setattr(validate, "enabled", False)
    monkeypatch.setattr(validate, "validate", None)
    assert jg.jit(np.negative, backend="numpy")(1.0) == -1
