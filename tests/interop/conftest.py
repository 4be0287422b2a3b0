import numpy as np
import pytest
from oracles import eagerly

from jitgrad.interop import like
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import scoped


def _eagerly(function):
    """Gives each array the stand-in that a differentiated argument gets."""

    def traced(x):
        return like(x, Array(lift(x), shared=True)) if np.ndim(x) else x

    return scoped(lambda *args: function(*map(traced, args)))


@pytest.fixture
def transform(transform):
    return _eagerly if transform is eagerly else transform
