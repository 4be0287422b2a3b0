"""Where the data lies on CUDA, under the simulator."""

import numpy as np
import pytest
from isolation import simulated

import jitgrad as jg
from jitgrad import optim

X = np.arange(70.0).reshape(7, 10)


def fitted(backend):
    weight = jg.Variable(np.ones(10))
    jg.random.seed(0)
    history = jg.fit(weight, lambda x: (x * weight).mean(), optim.SGD(), X, batch_size=4, backend=backend)
    return [*history["loss"], *weight.numpy()]


def simulate(room):
    from jitgrad.backends.cuda import device

    driver, asked = device.shared().driver, []
    allocate = driver.allocate

    def limited(nbytes):
        asked.append(nbytes)
        if nbytes == X.nbytes and not room:
            raise MemoryError
        return allocate(nbytes)

    driver.allocate = limited
    np.testing.assert_allclose(fitted("cuda"), fitted("numpy"))
    assert asked.count(X.nbytes) == 1


@pytest.mark.parametrize("room", [True, False])
def test_the_data_goes_to_the_gpu_once_or_else_batch_by_batch(room):
    simulated(simulate, room)
