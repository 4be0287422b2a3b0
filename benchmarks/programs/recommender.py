"""A step of plain SGD on a recommender: a 1,000,000 x 32 embedding under a small network, at a batch of 256."""

import numpy as np

ROWS, WIDTH, HIDDEN, BATCH, RATE = 1_000_000, 32, 64, 256, 0.01
TOLERANCE = 1e-3


def inputs():
    rng = np.random.default_rng(0)
    return [(*rng.integers(0, ROWS, (2, BATCH)), rng.normal(size=BATCH).astype(np.float32)) for _ in range(64)]


def _weights():
    rng = np.random.default_rng(1)
    shapes = (ROWS, WIDTH), (WIDTH, HIDDEN), (HIDDEN,)
    return [rng.standard_normal(shape, np.float32) * scale for shape, scale in zip(shapes, (1, 0.2, 0.1))]


def jitgrad():
    import jitgrad as jg
    from jitgrad import nn, optim

    table, *others = _weights()
    table, (hidden, out) = nn.Embedding.from_pretrained(table, freeze=False), map(jg.Variable, others)

    def loss(users, items, ratings):
        return np.mean((nn.relu((table(users) * table(items)) @ hidden) @ out - ratings) ** 2)

    step = optim.SGD([table, hidden, out], RATE).minimize(loss)
    return lambda *batch: (step(*batch),)


def torch():
    import torch

    table, *others = map(torch.from_numpy, _weights())
    table = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
    hidden, out = map(torch.nn.Parameter, others)
    optimizer = torch.optim.SGD([table.weight, hidden, out], RATE)

    def step(*batch):
        users, items, ratings = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(torch.relu((table(users) * table(items)) @ hidden) @ out, ratings)
        loss.backward()
        optimizer.step()
        return (loss.detach().numpy(),)

    return step
