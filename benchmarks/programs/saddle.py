"""GradBench's saddle: a descent over two values, whose cost is the result of an ascent over two more.

The outer gradient is taken in forward mode, through the loop that takes the inner one in reverse mode.
"""

import numpy as np

from benchmarks.programs._peers import jax_with_whole_loops

TOLERANCE = 1e-6
SMALL = 1e-5  # the first rate, and the gradient or the move at which a descent ends


def inputs():
    return [(np.array([1.0, 1.0]),)]


def payoff(p, q):
    return (p[0] ** 2 + p[1] ** 2) - (q[0] ** 2 + q[1] ** 2)


def saddle(argmin, forward, reverse, start):
    def reply(p, mode):
        return argmin(lambda q: -payoff(p, q), mode, start)

    best = argmin(lambda p: payoff(p, reply(p, reverse)), forward, start)
    return best, reply(best, forward)


def descent(xp, while_loop, cond):
    """The rate doubles after ten good steps, and halves after a bad one."""

    def argmin(cost, mode, x):
        gradient = mode(cost)

        def goes_on(state):
            _, _, slope, rate, streak = state
            length = xp.sqrt(xp.sum(slope * slope))
            return (length > SMALL) & ((streak == 10) | (rate * length > SMALL))

        def attempt(x, value, slope, rate, streak):
            moved = x - rate * slope
            lower = cost(moved)
            return cond(
                lower < value,
                lambda: (moved, lower, gradient(moved), rate, streak + 1),
                lambda: (x, value, slope, rate / 2, 0 * streak),
            )

        def step(state):
            return cond(state[4] == 10, lambda: (*state[:3], 2 * state[3], 0 * state[4]), lambda: attempt(*state))

        return while_loop(goes_on, step, (x, cost(x), gradient(x), xp.float64(SMALL), xp.int64(0)))[0]

    return argmin


def compiled(argmin):
    import jitgrad as jg

    return jg.jit(lambda start: saddle(argmin, lambda f: jg.jacobian(f, mode="forward"), jg.grad, start))


def jitgrad():
    import jitgrad as jg

    return compiled(descent(np, jg.while_loop, jg.cond))


def jax():
    jax = jax_with_whole_loops()
    argmin = descent(jax.numpy, jax.lax.while_loop, jax.lax.cond)
    solve = jax.jit(lambda start: saddle(argmin, jax.jacfwd, jax.grad, start))
    return lambda start: tuple(map(np.asarray, solve(start)))
