"""Recovers the three rates of Robertson's chemical reactions, which span nine powers of ten, from noisy measurements.

The model is plain SciPy code. The system is stiff, so it asks `solve_ivp` for an implicit method, and the Jacobian that
`least_squares` needs comes from the same call.
"""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import jitgrad as jg

TRUE_RATES = np.array([0.04, 3e7, 1e4])
TIMES = np.geomspace(1e-4, 1e3, 30)


def reactions(t, y, k1, k2, k3):
    a, b, c = y
    return [k3 * b * c - k1 * a, k1 * a - k2 * b**2 - k3 * b * c, k2 * b**2]


def concentrations(rates):
    return solve_ivp(reactions, (0, TIMES[-1]), [1, 0, 0], "LSODA", TIMES, args=rates, rtol=1e-6, atol=1e-13).y


def residuals(log_rates, measured):
    return np.log(concentrations(np.exp(log_rates)) / measured).ravel()


def main():
    measured = concentrations(TRUE_RATES) * np.random.default_rng(0).lognormal(0, 0.02, (3, len(TIMES)))
    guess = np.log([0.1, 1e7, 1e3])
    result = least_squares(jg.jit(residuals), guess, jg.jit(jg.jacobian(residuals)), args=(measured,))
    rates = np.exp(result.x)
    print(f"rates {rates}, truly {TRUE_RATES}, after {result.njev} Jacobians")
    return rates


if __name__ == "__main__":
    main()
