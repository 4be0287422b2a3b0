"""Phase retrieval: the value and gradient of the misfit of a 256 x 256 diffraction pattern, in float64."""

import numpy as np

TOLERANCE = 1e-9
SIDE = 256


def inputs():
    random = np.random.default_rng(0)
    amplitude, truth = random.random((SIDE, SIDE)), random.normal(size=(SIDE, SIDE))
    measured = np.abs(np.fft.fft2(amplitude * np.exp(1j * truth), norm="ortho"))
    return [(random.normal(size=(SIDE, SIDE)), amplitude, measured) for _ in range(4)]


def misfit(xp, phase, amplitude, measured):
    pattern = xp.abs(xp.fft.fft2(amplitude * xp.exp(1j * phase), norm="ortho"))
    return xp.sum((pattern - measured) ** 2)


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.value_and_grad(lambda *arrays: misfit(np, *arrays)))


def jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled = jax.jit(jax.value_and_grad(lambda *arrays: misfit(jax.numpy, *arrays)))
    return lambda *arrays: tuple(map(np.asarray, compiled(*arrays)))


def torch():
    import torch

    def call(*arrays):
        phase, *others = map(torch.from_numpy, arrays)
        loss = misfit(torch, phase.requires_grad_(), *others)
        return loss.detach().numpy(), torch.autograd.grad(loss, phase)[0].numpy()

    return call
