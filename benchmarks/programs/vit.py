"""A step of AdamW on a vision transformer: six blocks of width 192 over 4 x 4 patches of 32 x 32 images, batch 16."""

from functools import partial

import numpy as np

from benchmarks.programs.encoder import start_weights

TOLERANCE = 2e-3
SIDE, PATCH, WIDTH, HEADS, HIDDEN, LAYERS, CLASSES, BATCH, RATE = 32, 4, 192, 3, 768, 6, 10, 16, 3e-4


def inputs():
    random = np.random.default_rng(0)
    images = random.standard_normal((3, BATCH, 3, SIDE, SIDE), np.float32)
    return list(zip(images, random.integers(0, CLASSES, (3, BATCH))))


def _model(library, nn):
    """Both libraries spell these layers alike."""

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
            self.patches = nn.Conv2d(3, WIDTH, PATCH, stride=PATCH)
            self.token = nn.Parameter(library.zeros((1, 1, WIDTH), dtype=library.float32))
            self.places = nn.Parameter(library.zeros((1 + (SIDE // PATCH) ** 2, WIDTH), dtype=library.float32))
            self.blocks = nn.Sequential(
                *(nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, **options) for _ in range(LAYERS))
            )
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

        def forward(self, images):
            x = self.patches(images).reshape(len(images), WIDTH, -1).swapaxes(1, 2)
            x = library.concatenate([library.broadcast_to(self.token, (len(x), 1, WIDTH)), x], 1) + self.places
            return self.head(self.norm(self.blocks(x))[:, 0])

    return Transformer()


def jitgrad():
    from jitgrad import nn, optim

    model = _model(np, nn)
    model.load_state_dict(start_weights(model))
    step = optim.AdamW(lr=RATE).minimize(lambda x, y: nn.cross_entropy(model(x), y))
    return lambda *batch: (step(*batch),)


def torch(compiled=False):
    import torch

    model = _model(torch, torch.nn)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in start_weights(model).items()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    forward = torch.compile(model) if compiled else model

    def step(*batch):
        images, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        return (loss.detach().numpy(),)

    return step


torch_compiled = partial(torch, compiled=True)
