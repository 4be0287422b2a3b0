"""Python's effects in the functions given to `jg.scan`, `jg.while_loop` and `jg.cond`."""

import types

import numpy as np
import pytest

import jitgrad as jg

CONSTRUCTS = {
    "scan": lambda body, x: jg.scan(lambda c, _: (body(c), None), x, length=3)[0],
    "while_loop": lambda body, x: jg.while_loop(lambda c: c < 8, body, x),
    "cond": lambda body, x: jg.cond(x < 0, body, lambda c: 8 * c, x),
}


@pytest.mark.parametrize("name", CONSTRUCTS)
@pytest.mark.parametrize("effect", ["append", "count", "store", "print"])
def test_an_effect_is_refused(name, effect):
    state = types.SimpleNamespace(log=[], count=0, flag=False)

    def body(c):
        if effect == "append":
            state.log.append(1)
        elif effect == "count":
            state.count += 1
        elif effect == "store":
            state.flag = True
        else:
            print("step")
        return 2 * c

    with pytest.raises(jg.TraceError, match=f"body of jg.{name} cannot"):
        jg.jit(lambda x: CONSTRUCTS[name](body, x), backend="numpy")(1.0)
    assert vars(state) == {"log": [], "count": 0, "flag": False}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_effects_around_a_body_and_changes_that_it_undoes_are_kept(name):
    state = types.SimpleNamespace(log=[], scale=1, last=None)

    def body(c):
        old, state.scale = state.scale, 2
        c = state.scale * c
        state.scale = old
        return c

    def function(x):
        state.last = x
        state.log.append(CONSTRUCTS[name](body, x))

    compiled = jg.jit(function, backend="numpy")
    compiled(np.float64(1)), compiled(np.float64(1.5))
    assert vars(state) == {"log": [8, 12], "scale": 1, "last": 1.5}
