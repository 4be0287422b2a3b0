"""The squared error of a predator-prey model at 50 times, and its gradient for the four rates and the first state.

Both sides take adaptive Dormand-Prince steps, to a relative tolerance of 1e-6.
"""

import numpy as np

from benchmarks.programs._peers import jax_with_whole_loops

TOLERANCE = 1e-3
TIMES, RTOL, ATOL = np.linspace(0, 15, 50), 1e-6, 1e-8


def inputs():
    rng = np.random.default_rng(0)
    counts = rng.uniform(1, 10, (2, len(TIMES)))
    return [(np.array([1.1, 0.4, 0.1, 0.4, 10, 5]) * rng.lognormal(0, 0.05, 6), counts) for _ in range(4)]


def predation(t, y, birth, hunting, growth, death):
    prey, predators = y
    return [birth * prey - hunting * prey * predators, growth * prey * predators - death * predators]


def jitgrad():
    from scipy.integrate import solve_ivp

    import jitgrad as jg

    def loss(p, counts):
        solution = solve_ivp(predation, (0, 15), p[4:], t_eval=TIMES, args=tuple(p[:4]), rtol=RTOL, atol=ATOL)
        return np.sum((solution.y - counts) ** 2)

    return jg.jit(jg.value_and_grad(loss))


def jax():
    """Forward mode is diffrax's quickest way to six derivatives."""
    jax = jax_with_whole_loops()
    import diffrax
    import jax.numpy as jnp

    term = diffrax.ODETerm(lambda t, y, rates: jnp.stack(predation(t, y, *rates)))
    options = {"stepsize_controller": diffrax.PIDController(RTOL, ATOL), "saveat": diffrax.SaveAt(ts=TIMES)}

    def loss(p, counts):
        solution = diffrax.diffeqsolve(
            term, diffrax.Dopri5(), 0, 15, None, p[4:], p[:4], adjoint=diffrax.ForwardMode(), throw=False, **options
        )
        return (jnp.sum((solution.ys.T - counts) ** 2),) * 2

    both = jax.jit(jax.jacfwd(loss, has_aux=True))
    return lambda p, counts: tuple(map(np.asarray, both(p, counts)[::-1]))
