"""Training steps of a U-Net with group norms that labels each pixel of 64 x 64 images, at batch 8."""

from functools import partial

from benchmarks.programs._training import batches, in_jitgrad, in_torch

TOLERANCE = 2e-3
BATCH, SIDE, WIDTHS, CLASSES = 8, 64, (32, 64, 128, 256), 4


def inputs():
    return batches((BATCH, 3, SIDE, SIDE), CLASSES, (BATCH, SIDE, SIDE))


def network(nn, concatenate):
    def twice(before, after):
        units = [(nn.Conv2d(n, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()) for n in (before, after)]
        return nn.Sequential(*units[0], *units[1])

    class Level(nn.Module):
        def __init__(self, before, width, *deeper):
            super().__init__()
            inner = Level(width, *deeper) if len(deeper) > 1 else twice(width, *deeper)
            self.down, self.up = twice(before, width), twice(2 * width, width)
            self.coarse = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(deeper[0], width, 2, 2))

        def forward(self, x):
            skip = self.down(x)
            return self.up(concatenate([skip, self.coarse(skip)], 1))

    return nn.Sequential(Level(3, *WIDTHS), nn.Conv2d(WIDTHS[0], CLASSES, 1))


jitgrad, torch = partial(in_jitgrad, network), partial(in_torch, network)
torch_compiled = partial(torch, compiled=True)
