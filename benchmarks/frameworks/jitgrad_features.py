"""jitgrad: NumPy's own functions where it has them, under `jit`."""

from functools import cache, partial

import numpy as np

import jitgrad as jg
from benchmarks.expressions import Feature
from benchmarks.frameworks import numpy_features
from jitgrad import nn, optim


@cache
def classifier(features: int):
    weight = jg.Variable(np.zeros((features, 10), np.float32))
    return [weight], lambda x, y: nn.cross_entropy(x @ weight, y), optim.SGD([weight], lr=0.1)


def fit(x, y, batch: int):
    model, loss, optimizer = classifier(x.shape[1])
    jg.fit(model, loss, optimizer, (x, y), epochs=1, batch_size=batch, shuffle=False)
    return model[0].numpy()


NAMES = numpy_features.NAMES | {
    "softmax": nn.softmax,
    "conv2d": lambda x, w, stride, padding, groups: nn.conv2d(x, w, None, stride, padding, groups=groups),
    "attention": lambda q, k, v, causal: nn.attention(q, k, v, causal=causal),
    "grad": jg.grad,
    "vmap": jg.vmap,
    "fit": fit,
    "stored": partial(numpy_features.through_file, jg.save, jg.load),
}


def build(feature: Feature, backend: str):
    function = feature.function(NAMES)
    return jg.jit(lambda *inputs: tuple(function(*inputs)), backend=backend) if feature.compiled else function


def build_reference(feature: Feature, device: str):
    return build(feature, "numpy")
