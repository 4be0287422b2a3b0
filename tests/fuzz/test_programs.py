"""A seeded sample of the random programs. `python -m fuzz`, from tests/, runs any range of them."""

import sys

import numpy as np
import pytest
from fuzz.judge import tuned, verdict
from fuzz.nesting import ALONE, EAGER_ALONE, random_script
from fuzz.scripts import execute
from fuzz.search import assert_right, report, tuning_of
from fuzz.tally import FEWEST_JUDGED
from isolation import isolated

from jitgrad.graph.primitive import PRIMITIVES

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="the reference needs a wider long double")


@pytest.mark.parametrize("first", range(0, 500, FEWEST_JUDGED))
@pytest.mark.slow
def test_eager_code_and_lowering_keep_the_meaning_of_random_programs(first):
    assert_right(range(first, first + FEWEST_JUDGED), "numpy")


@pytest.mark.parametrize("first", range(1001, 1025, 4))
def test_random_programs_run_right(backend, first):
    assert_right(range(first, first + 4), backend)


@pytest.mark.parametrize(("seed", "step"), list(enumerate(ALONE + EAGER_ALONE)))
def test_each_step_at_a_large_threshold_runs_right(seed, step):
    eager = step in EAGER_ALONE or seed % 2 == 1
    script = random_script(seed, eager, step)
    with tuned("numpy", "eager" if eager else "cpu"):
        assert verdict(script, "numpy") in ("tight", "rounded"), script.function()


def test_a_seed_always_gives_one_program():
    assert random_script(7).source("cpu", "cpu") == isolated(print_script, 7, PYTHONHASHSEED=1) + "\n"


def print_script(seed):
    print(random_script(seed).source("cpu", "cpu"))


def wrong_transposes(monkeypatch):
    monkeypatch.setattr(sys.modules["jitgrad.lower.arrange"], "_inverse", lambda order: order)


def inexact_tanh(monkeypatch):
    def tanh(x):
        return np.tanh(x) * (1 + 100 * np.finfo(x.dtype).eps)

    monkeypatch.setattr(PRIMITIVES["tanh"], "evaluate", tanh)


@pytest.mark.parametrize("spoil", [wrong_transposes, inexact_tanh])
@pytest.mark.slow
def test_a_planted_fault_is_found_and_shown_as_a_short_script(monkeypatch, spoil):
    spoil(monkeypatch)
    seeds = (x for x in range(500) if tuning_of(x, "numpy") != "eager" and len(random_script(x).lines) < 30)
    seed = next(x for x in seeds if "def main" in report(x, "numpy", tries=0))
    script = report(seed, "numpy", tries=40)
    monkeypatch.undo()
    assert not report(seed, "numpy"), "it fails without the planted fault too"
    body = script[script.index("def main") : script.index("ready =")]
    assert body.count("\n") < 20, script
    execute(script, {})
