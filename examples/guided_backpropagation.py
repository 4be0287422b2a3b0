"""Guided backpropagation (Springenberg et al., 2015): which pixels speak for the class that a network chose?

The network learns to tell which row of a noisy image holds a bar. It is trained and compiled as usual. One override
then makes each `relu` pass back positive gradients only, and the saliency map marks the bar.
"""

import numpy as np

import jitgrad as jg
from jitgrad import nn, optim

SIDE = 8


@jg.register_gradient("guided")
def guided(dy, y, x):
    return (np.where((x > 0) & (dy > 0), dy, 0),)


def barred_images(rng, count):
    rows = rng.integers(SIDE, size=count)
    images = rng.normal(0, 0.3, (count, SIDE, SIDE))
    images[np.arange(count), rows] += 1
    return images.reshape(count, -1), rows


def main(steps=500, backend="cpu"):
    rng = np.random.default_rng(0)
    hidden = jg.Variable(rng.normal(0, 0.05, (SIDE * SIDE, 32)))
    output = jg.Variable(rng.normal(0, 0.05, (32, SIDE)))

    def logits(images):
        return nn.relu(images @ hidden) @ output

    step = optim.Adam(lr=0.01).minimize(lambda images, rows: nn.cross_entropy(logits(images), rows), backend=backend)
    for _ in range(steps):
        step(*barred_images(rng, 64))

    saliency = jg.jit(jg.grad(lambda image: logits(image).max()), backend)
    (image,), (row,) = barred_images(rng, 1)
    plain = np.asarray(saliency(image)).reshape(SIDE, SIDE)
    with jg.gradient_override_map({"relu": "guided"}):
        guided_map = np.asarray(saliency(image)).reshape(SIDE, SIDE)

    print(f"The bar is in row {row}. Mean saliency by row:")
    print("plain ", plain.mean(1).round(2))
    print("guided", guided_map.mean(1).round(2))
    return row, plain, guided_map


if __name__ == "__main__":
    main()
