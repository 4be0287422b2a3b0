import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg


def _outputs(result):
    return list(result) if isinstance(result, tuple | list) else [result]


@pytest.fixture
def assert_alike(torch):
    """Checks that an import gives its original's outputs, gradients and new state, for one call."""

    def check(imported, original, *arrays, transform=lambda function: function, tolerance=1e-10):
        tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        outputs = _outputs(original(*tensors))
        seeds = [normal(*y.shape, dtype=y.detach().numpy().dtype, seed=1) * y.is_floating_point() for y in outputs]
        total = sum((y * torch.tensor(seed)).sum() for y, seed in zip(outputs, seeds))
        parameters = {name: x for name, x in original.named_parameters() if x.requires_grad}
        original.zero_grad()
        if total.requires_grad:
            total.backward()

        def gradient(x):
            return (torch.zeros_like(x) if x.grad is None else x.grad).numpy()

        def loss(sources, *arrays):
            found = _outputs(imported(*(sources[1].get(i, x) for i, x in enumerate(arrays))))
            unused = sum(0 * np.sum(x) for x in [*sources[1].values(), *imported.parameters()])
            return sum(np.sum(y * seed) for y, seed in zip(found, seeds) if y.dtype.kind == "f") + unused, found

        def both(*arrays):
            floats = {i: x for i, x in enumerate(arrays) if x.dtype.kind == "f"}
            return jg.grad(loss, has_aux=True)((imported, floats), *arrays)

        expected = {k: gradient(x) for k, x in parameters.items()}
        expected = expected, {i: gradient(x) for i, x in enumerate(tensors) if x.requires_grad}
        assert_same(transform(both)(*arrays), (expected, [y.detach().numpy() for y in outputs]), tolerance)
        assert_same(imported.state_dict(), {k: x.numpy() for k, x in original.state_dict().items()}, tolerance)

    return check


@pytest.fixture
def as_module(torch):
    """Makes a PyTorch module of a function, which gets the module first if that has parts."""

    class Model(torch.nn.Module):
        def __init__(self, function, **parts):
            super().__init__()
            self.function, self.has_parts = function, bool(parts)
            for name, part in parts.items():
                setattr(self, name, part)

        def forward(self, *args, **kwargs):
            return self.function(self, *args, **kwargs) if self.has_parts else self.function(*args, **kwargs)

    return Model
