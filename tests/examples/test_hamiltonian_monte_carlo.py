import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "hamiltonian_monte_carlo.py"


def test_the_posterior_covers_the_true_weights():
    example = runpy.run_path(str(EXAMPLE))
    chain = example["main"](points=500, draws=600)
    assert (abs(chain.mean(0) - example["TRUE_WEIGHTS"]) < 3 * chain.std(0)).all()
    assert ((chain.std(0) > 0.08) & (chain.std(0) < 0.3)).all()
