import numpy as np
import pytest
from oracles import raises_here

import jitgrad as jg

LENGTH = 1 << 20


def test_a_large_array_is_read_only_until_its_gradient_is_done():
    base = np.ones(LENGTH + 1)
    data = base[1:]

    def overwriting(x):
        y = (x * data).sum()
        base[7] = 5
        return y

    with pytest.raises(ValueError, match="read-only"):
        jg.grad(overwriting)(1.0)
    data[0] = 2
    assert jg.grad(lambda x: (x * data).sum())(1.0) == LENGTH + 1


def test_a_write_through_an_earlier_view_is_noticed():
    data = np.ones(LENGTH)
    view = data[:]

    def overwriting(x):
        y = (x * data).sum()
        view[:] = 5
        return y

    with raises_here(jg.TraceError, "changed between its use and its gradient"):
        jg.grad(overwriting)(1.0)


@pytest.mark.parametrize("ending", ["gradient", "deletion", "persistent"])
def test_a_tape_gives_a_large_array_back_and_keeps_its_values(ending):
    data = np.ones(LENGTH)
    with jg.GradientTape(ending == "persistent") as tape:
        x = tape.watch(data)
        y = (x * x).sum()
    if ending == "gradient":
        tape.gradient(y, x)
    elif ending == "deletion":
        del tape
    data[:] = 5
    assert x[0] == 1
    assert ending != "persistent" or tape.gradient(y, x)[0] == 2
