"""Training steps of MobileNetV2 on 96 x 96 images, at batch 16."""

from functools import partial

from benchmarks.programs._training import batches, in_jitgrad, in_torch

TOLERANCE = 1e-2  # by the third step, PyTorch differs from its own float64 by 2e-3
BATCH, SIDE, CLASSES = 16, 96, 10
# The expansion, the width, the number of blocks and the first block's stride.
STAGES = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)


def inputs():
    return batches((BATCH, 3, SIDE, SIDE), CLASSES, BATCH)


def network(nn, concatenate):
    def unit(before, after, size=1, stride=1, groups=1):
        convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        return convolution, nn.BatchNorm2d(after), nn.ReLU6(inplace=True)

    class Block(nn.Module):
        def __init__(self, before, after, expansion, stride):
            super().__init__()
            wide, self.adds = before * expansion, stride == 1 and before == after
            widening = unit(before, wide) if expansion > 1 else ()
            self.layers = nn.Sequential(*widening, *unit(wide, wide, 3, stride, wide), *unit(wide, after)[:2])

        def forward(self, x):
            return x + self.layers(x) if self.adds else self.layers(x)

    blocks, before = [], 32
    for expansion, after, count, stride in STAGES:
        for i in range(count):
            blocks.append(Block(before, after, expansion, 1 if i else stride))
            before = after
    head = *unit(before, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, CLASSES)
    return nn.Sequential(*unit(3, 32, 3, 2), *blocks, *head)


jitgrad, torch = partial(in_jitgrad, network), partial(in_torch, network)
torch_compiled = partial(torch, compiled=True)
