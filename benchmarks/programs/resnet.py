"""Training steps of ResNet-18 on 32 x 32 images, at batch 32."""

from functools import partial

from benchmarks.programs._training import batches, in_jitgrad, in_torch

TOLERANCE = 2e-3
BATCH, SIDE, WIDTHS, CLASSES = 32, 32, (64, 128, 256, 512), 10


def inputs():
    return batches((BATCH, 3, SIDE, SIDE), CLASSES, BATCH)


def network(nn, concatenate):
    def normalised(before, after, size, stride):
        return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            stride, self.relu = after // before, nn.ReLU(inplace=True)
            self.first, self.second = normalised(before, after, 3, stride), normalised(after, after, 3, 1)
            self.shortcut = normalised(before, after, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            return self.relu(self.second(self.relu(self.first(x))) + self.shortcut(x))

    stem = normalised(3, WIDTHS[0], 3, 1), nn.ReLU(inplace=True)
    blocks = [Block(n, after) for before, after in zip((WIDTHS[0], *WIDTHS), WIDTHS) for n in (before, after)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], CLASSES))


jitgrad, torch = partial(in_jitgrad, network), partial(in_torch, network)
torch_compiled = partial(torch, compiled=True)
