"""Training steps of an encoder the size of MiniLM, at batch 8, with another length from 9 to 48 at each step."""

from functools import partial

import numpy as np

TOLERANCE = 2e-3
VOCABULARY, POSITIONS, WIDTH, HEADS, HIDDEN, LAYERS, CLASSES, BATCH = 30522, 512, 384, 12, 1536, 6, 2, 8
RATE = 2e-5


def inputs():
    random, batches = np.random.default_rng(0), []
    for length in random.permutation(np.arange(9, 49)):
        lengths = np.append(random.integers(length // 2, length, BATCH - 1), length)
        tokens, labels = random.integers(0, VOCABULARY, (BATCH, length)), random.integers(0, CLASSES, BATCH)
        batches.append((tokens, np.arange(length) >= lengths[:, None], labels))
    return batches


def _model(nn):
    """Both libraries spell these layers alike."""
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, dropout=0.0, activation="gelu", batch_first=True)

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
            self.norm, self.layers = nn.LayerNorm(WIDTH), nn.TransformerEncoder(layer, LAYERS)
            self.head = nn.Linear(WIDTH, CLASSES)

        def forward(self, tokens, padding):
            x = self.norm(self.words(tokens) + self.places.weight[: tokens.shape[1]])
            return self.head(self.layers(x, src_key_padding_mask=padding)[:, 0])

    return Encoder()


def start_weights(model):
    random, state = np.random.default_rng(1), sorted(model.state_dict().items())
    return {
        name: random.standard_normal(tuple(x.shape), np.float32) * 0.02 + ("norm" in name and "weight" in name)
        for name, x in state
    }


def jitgrad():
    from jitgrad import nn, optim

    model = _model(nn)
    model.load_state_dict(start_weights(model))
    step = optim.AdamW(lr=RATE).minimize(lambda x, padding, y: nn.cross_entropy(model(x, padding), y))
    return lambda *batch: (step(*batch),)


def torch(compiled=False):
    import torch

    model = _model(torch.nn)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in start_weights(model).items()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    forward = torch.compile(model, dynamic=True) if compiled else model

    def step(*batch):
        tokens, padding, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(tokens, padding), labels)
        loss.backward()
        optimizer.step()
        return (loss.detach().numpy(),)

    return step


torch_compiled = partial(torch, compiled=True)
