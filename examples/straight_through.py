"""A straight-through estimator (Bengio et al., 2013) trains a classifier whose weights are all -1 or +1.

The true gradient of `sign` is zero, so nothing would learn. The override passes the gradient through as if `sign`
were the identity, for weights that have not saturated.
"""

import numpy as np

import jitgrad as jg
from jitgrad import nn, optim


def straight_through(dy, y, x):
    return (np.where(abs(x) <= 1, dy, 0),)


def main(features=32, steps=200, backend="cpu"):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, features))
    labels = np.sign(x @ rng.choice([-1.0, 1.0], features))
    latent = jg.Variable(rng.normal(0, 0.1, features))

    def loss(x, labels):
        return -nn.log_sigmoid(labels * (x @ np.sign(latent))).mean()

    def accuracy():
        return np.mean(np.sign(x @ np.sign(latent.numpy())) == labels)

    step = optim.SGD([latent], lr=0.1).minimize(loss, backend=backend)
    before = accuracy()
    with jg.gradient_override_map({"sign": straight_through}):
        for _ in range(steps):
            step(x, labels)

    print(f"Accuracy: {before:.1%} before training, {accuracy():.1%} after")
    return before, accuracy()


if __name__ == "__main__":
    main()
