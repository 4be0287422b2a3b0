"""Training steps of a classifier whose layers both libraries spell alike, by SGD with momentum.

`network(nn, concatenate)` builds the model from either library's own.
"""

import numpy as np

RATE, MOMENTUM = 1e-3, 0.9


def batches(shape, classes, labels):
    random = np.random.default_rng(0)
    return [(random.standard_normal(shape, np.float32), random.integers(0, classes, labels)) for _ in range(3)]


def _weights(model):
    """The norms keep their scales, which are the same in both libraries, and all biases start at zero."""
    random, found = np.random.default_rng(1), {}
    for name, x in sorted(model.state_dict().items()):
        if len(shape := tuple(x.shape)) > 1:
            found[name] = random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        elif name.endswith("bias"):
            found[name] = np.zeros(shape, np.float32)
    return found


def minimizer(network):
    from jitgrad import nn, optim

    model = network(nn, np.concatenate)
    model.load_state_dict(_weights(model), strict=False)
    return optim.SGD(lr=RATE, momentum=MOMENTUM).minimize(lambda x, y: nn.cross_entropy(model(x), y, axis=1))


def in_jitgrad(network):
    step = minimizer(network)
    return lambda *batch: (step(*batch),)


def in_torch(network, compiled=False):
    import torch

    model = network(torch.nn, torch.cat)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in _weights(model).items()}, strict=False)
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM, fused=True)
    forward = torch.compile(model) if compiled else model

    def step(x, labels):
        x = torch.from_numpy(x)
        optimizer.zero_grad()
        scores = forward(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x)
        loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return (loss.detach().numpy(),)

    return step
