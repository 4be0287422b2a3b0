"""The energy of a transverse-field Ising chain after a variational quantum circuit, and its gradient for the angles.

The state vector has an axis for each of 12 qubits. Each of 4 layers turns every qubit about X and then about Z, and
entangles neighbours with CNOT gates. Every framework runs the same source.
"""

import numpy as np

QUBITS, LAYERS = 12, 4
TOLERANCE = 1e-10

CNOT = np.eye(4, dtype=complex)[[0, 1, 3, 2]].reshape(2, 2, 2, 2)
PAULI_X, PAULI_Z = np.array([[0, 1], [1, 0]], complex), np.array([[1, 0], [0, -1]], complex)


def energy(angles, xp=np):
    qubits = angles.shape[1]

    def apply(gate, state, *wires):
        count = len(wires)
        state = xp.tensordot(gate, state, (tuple(range(count, 2 * count)), wires))
        return xp.moveaxis(state, tuple(range(count)), wires)

    def about_x(angle):
        c, s = xp.cos(angle / 2), xp.sin(angle / 2)
        return xp.array([[c, -1j * s], [-1j * s, c]])

    def about_z(angle):
        return xp.array([[xp.exp(-0.5j * angle), 0], [0, xp.exp(0.5j * angle)]])

    state = np.zeros(2**qubits, complex)
    state[0] = 1
    state = state.reshape((2,) * qubits)
    for layer in angles:
        for wire in range(qubits):
            state = apply(about_x(layer[wire, 0]), state, wire)
            state = apply(about_z(layer[wire, 1]), state, wire)
        for wire in range(qubits - 1):
            state = apply(CNOT, state, wire, wire + 1)
    total = 0.0
    for wire in range(qubits):
        total -= xp.vdot(state, apply(PAULI_X, state, wire)).real
    for wire in range(qubits - 1):
        total -= xp.vdot(state, apply(PAULI_Z, apply(PAULI_Z, state, wire), wire + 1)).real
    return total


def inputs():
    random = np.random.default_rng(0)
    return [(random.uniform(-np.pi, np.pi, (LAYERS, QUBITS, 2)),) for _ in range(4)]


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.value_and_grad(energy))


def jax():
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    step = jax.jit(jax.value_and_grad(lambda angles: energy(angles, jnp)))
    return lambda angles: tuple(map(np.asarray, step(angles)))
