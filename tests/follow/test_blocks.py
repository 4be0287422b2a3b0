"""A tape's block is followed, though it is no function."""

import contextlib
import runpy
import sys
import traceback
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitgrad as jg

X = np.array([1.0, 2.0, 3.0])


def filled(x):
    y = np.zeros(3)
    for i in range(3):
        y[i] = x[i] ** 2
    return y.sum()


def test_the_block_and_what_it_calls_may_fill_plain_arrays():
    steps = 0
    for scale in (1.0, 2.0):
        with jg.GradientTape() as tape:
            x = tape.watch(X)
            inline = np.zeros(2)
            inline[1] = x[0] * scale
            y = filled(x) + sum(inline[i] * scale for i in range(2))
            steps += 1
        assert_allclose(tape.gradient(y, x), 2 * X + [scale**2, 0, 0])
        assert_allclose(inline, [0, scale])
    assert steps == 2


def test_nested_tapes_are_followed():
    with jg.GradientTape() as outer:
        x = outer.watch(X)
        with jg.GradientTape() as inner:
            z = inner.watch(x)
            y = filled(z * z)
        total = inner.gradient(y, z).sum()
    assert_allclose(outer.gradient(total, x), 12 * X**2)


def test_a_block_at_the_top_of_a_script_sets_its_globals(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np, jitgrad as jg\n"
        "with jg.GradientTape() as tape:\n"
        "    x = tape.watch(np.ones(2))\n"
        "    y = np.zeros(2)\n"
        "    y[0] = 3 * x[1]\n"
        "    total = y.sum()\n"
        "gradient = tape.gradient(total, x)\n"
    )
    assert_allclose(runpy.run_path(str(script))["gradient"], [0, 3])


def test_an_exception_keeps_its_line_and_the_variables_that_were_set():
    with pytest.raises(KeyError) as caught, jg.GradientTape():
        reached = True
        {}["absent"]
    assert reached
    assert caught.value.__context__ is None
    assert traceback.extract_tb(caught.tb)[-1].line == '{}["absent"]'
    assert not any("jitgrad/follow" in x.filename for x in traceback.extract_tb(caught.tb))


def test_a_block_that_depends_on_its_frame_runs_as_it_is():
    log = []

    @contextlib.contextmanager
    def logged():
        yield
        log.append("left")

    def doubled():
        return 2 * x

    def early():
        with jg.GradientTape():
            return 1

    with jg.GradientTape() as tape:
        x = tape.watch(X)
        y = doubled().sum()
    assert_allclose(tape.gradient(y, x), 2)
    with jg.GradientTape(), logged():
        log.append("inside")
    assert (log, early()) == (["inside", "left"], 1)


def test_a_debugger_sees_the_lines_in_and_after_the_block():
    lines = []

    def tracer(frame, event, argument):
        if frame.f_code.co_filename == __file__:
            lines.append(frame.f_lineno - run.__code__.co_firstlineno)
            return tracer

    def run():
        with jg.GradientTape():
            a = 1
            b = a + 1
        return b

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        result, after = run(), sys.gettrace()
    finally:
        sys.settrace(earlier)
    assert (result, after) == (2, tracer)
    assert {2, 3, 4} <= set(lines)


def test_a_value_from_a_long_loop_has_its_whole_gradient_when_compiled():
    def sensitivity(x):
        with jg.GradientTape() as tape:
            x, states = tape.watch(x), []
            for _ in range(200):
                x = np.sin(x) * 1.01
                states.append(x)
            loss = x.sum()
        return tape.gradient(loss, states[190])

    assert_allclose(jg.jit(sensitivity, "numpy")(X), sensitivity(X))
    assert sensitivity(X).min() > 0.5


def test_the_values_of_earlier_steps_are_freed():
    references = []
    for _ in range(5):
        with jg.GradientTape() as tape:
            y = 2 * tape.watch(X)
        references.append(weakref.ref(y))
    assert sum(reference() is not None for reference in references) <= 2
