"""The judge passes what is right by convention or by rounding, and nothing else. These scripts are written out."""

import numpy as np
import pytest
from fuzz import degenerate, judge, linalg, search
from fuzz.author import Author
from fuzz.scripts import Input
from fuzz.tally import FEWEST_JUDGED, PASSES
from oracles import assert_same, normal

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="the reference needs a wider long double")


def author(kind, dtype, *inputs):
    """One whose arguments `a90`, `a91` and so on have these seeds and shapes."""
    a = Author(0)
    a.kind, a.finite, a.largest = kind, True, 1 << 20
    for i, (seed, shape) in enumerate(inputs):
        a.script.inputs.append(x := Input(f"a9{i}", seed, shape, dtype, kind))
        a.bind(x.name, x.value())
    return a


def verdict(a, output, tuning="cpu"):
    a.script.outputs = [output]
    with judge.tuned("numpy", tuning):
        return judge.verdict(a.script, "numpy")


def gradient_on_zeros(text, dtype="float64"):
    """Of `text`, at a point where half of the elements are exactly zero."""
    a = author("real", dtype, (1, (32, 11)), (2, (32, 11)))
    x = a.view("np.where(a90 > 0, a90, 0)")
    with a.function(order=1) as close:
        f = close([x], a.let(f"({text.format(x=x)} * a91).sum()"))
    a.do(f"[d99] = jg.grad({f}, (0,))({x})", ["d99"], rounds=True)
    return a, "d99"


KINKS = [
    "np.minimum({x}, {x} * ({x} > 0))",  # the identity, whose slope the chain rule makes a half at zero
    "np.where({x} > 0, {x}, 0).min((1,), keepdims=True)",
    "(np.where({x} > 0, {x}, 0) + {x} @ a91[0][:, None])",
    "(abs({x}) + nn.relu({x}) + np.clip({x} - 1, -1, 2) + {x} % 3 + np.sign({x}) + np.sort({x}, 1))",
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("text", KINKS)
def test_the_conventions_at_kinks_need_no_widening(text, dtype):
    assert verdict(*gradient_on_zeros(text, dtype)) in ("tight", "rounded")


def test_the_slope_of_the_other_side_of_a_kink_is_wrong(monkeypatch):
    run, other = judge.run, gradient_on_zeros("np.where({x} >= 0, {x}, 0)")[0].script
    other.outputs = ["d99"]
    monkeypatch.setattr(judge, "run", lambda script, backend: run(other, backend))
    assert verdict(*gradient_on_zeros("np.where({x} > 0, {x}, 0)")).startswith("Value")


def test_a_tanh_that_rounds_to_one_equals_one():
    a = author("whole", "float32", (1, (24,)))
    assert verdict(a, a.view(f"abs({a.let('np.tanh(a90 * 5)')}) == 1")) == "widened"


def test_terms_that_round_to_one_cancel_exactly():
    a = author("whole", "float32", (1, (24,)))
    first, second = a.let("np.tanh(a90 * 5)"), a.let("np.tanh(a90 * 6)")
    assert verdict(a, a.view(f"np.logical_not({a.let(f'{first} - {second}')})")) == "widened"


def test_the_roundings_of_subtracting_one_mean_add_up_along_a_row():
    a = author("real", "float32", (58971, (12, 9000)))
    centred = a.let(f"a90 - {a.let('a90.mean((1,), keepdims=True)')}")
    assert verdict(a, a.let(f"np.cumsum({centred}, 1)")) == "rounded"


def test_the_variance_of_equal_values_may_be_the_square_of_a_rounding():
    a = author("real", "float32", (273128, ()))
    assert verdict(a, a.let(f"{a.view('np.broadcast_to(a90, [37])')}.var((0,))"), "split") == "rounded"


def test_too_many_weak_passes_are_a_failure(monkeypatch):
    monkeypatch.setattr(search, "report", lambda seed, backend, tally, tries: tally.update([PASSES[seed % 4]]))
    with pytest.raises(AssertionError, match="widened or skipped"):
        search.assert_right(range(FEWEST_JUDGED), "numpy")


@pytest.mark.parametrize("name", ["det", "inv", "cholesky", "eigvalsh"])
def test_the_reference_of_linear_algebra_agrees_with_lapack(name):
    x = normal(2, 5, 5) / 3 + 2 * np.eye(5)[:: -1 if name in ("det", "inv") else 1]
    assert_same(getattr(linalg, name)(x.astype(np.longdouble)).astype(float), getattr(np.linalg, name)(x))


@pytest.mark.parametrize(
    ("distance", "answer", "start"),
    [(0, "x * np.nan", "skipped"), (0, "x * 0", "Value"), (0, "-2 * v", "rounded"), (1e-9, "x * np.nan", "Value")],
)
def test_nan_passes_only_at_a_degenerate_point_and_a_wrong_number_never(monkeypatch, distance, answer, start):
    formula = degenerate.Formula("zero", "y = np.exp(-np.linalg.norm(x) ** 2)", (0, 0))
    arrays = {"x": np.full(3, float(distance)), "w": np.ones(()), "u": normal(3), "v": normal(3, seed=1)}
    monkeypatch.setitem(degenerate.DERIVATIVES, answer, 2)
    assert degenerate.verdict(degenerate.Case(formula, answer, distance, arrays), "eager").startswith(start)


@pytest.mark.parametrize("mode", ["eager", "plain"])
def test_an_eager_call_that_keeps_an_earlier_float_is_wrong(monkeypatch, mode):
    prepared = judge.prepared

    def stale(main, mode, backend):
        first = {}
        return lambda *xs, **numbers: prepared(main, mode, backend)(*xs, **first.setdefault("numbers", numbers))

    a = author("real", "float64", (1, (3,)))
    a.script.mode, a.script.calls = mode, 2
    output = a.let(f"a90 * {a.number()}")
    assert verdict(a, output) == "tight"
    monkeypatch.setattr(judge, "prepared", stale)
    assert verdict(a, output).startswith("Value")
