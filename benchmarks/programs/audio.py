"""Training steps of a 1-D network on a second of audio at 16 kHz, at batch 16: a filter bank, then dilated blocks."""

from functools import partial

from benchmarks.programs._training import batches, in_jitgrad, in_torch

TOLERANCE = 2e-3
BATCH, SAMPLES, WIDTHS, DILATIONS, CLASSES = 16, 16_000, (64, 128, 256), (1, 3), 35


def inputs():
    return batches((BATCH, 1, SAMPLES), CLASSES, BATCH)


def network(nn, concatenate):
    def unit(before, after, size, **options):
        return nn.Conv1d(before, after, size, **options), nn.BatchNorm1d(after), nn.ReLU(inplace=True)

    class Block(nn.Module):
        def __init__(self, width, dilation):
            super().__init__()
            dilated = unit(width, width, 3, padding=dilation, dilation=dilation)
            self.layers = nn.Sequential(*dilated, nn.Conv1d(width, width, 1))

        def forward(self, x):
            return x + self.layers(x)

    layers = [*unit(1, WIDTHS[0], 80, stride=4, padding=38)]
    for before, after in zip((WIDTHS[0], *WIDTHS), WIDTHS):
        layers += [nn.MaxPool1d(4), *unit(before, after, 7, padding=3), *(Block(after, n) for n in DILATIONS)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], CLASSES))


jitgrad, torch = partial(in_jitgrad, network), partial(in_torch, network)
torch_compiled = partial(torch, compiled=True)
