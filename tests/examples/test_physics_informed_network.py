import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "physics_informed_network.py"


def test_the_network_finds_the_solution():
    assert runpy.run_path(str(EXAMPLE))["main"](steps=2000, points=32) < 0.01
