import re
from pathlib import Path

from distributed.jobs import launch

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"


def test_two_ranks_learn_the_spirals_and_one_reports():
    status, output = launch(2, "-c", f"import runpy; runpy.run_path({str(EXAMPLE)!r})['main'](None, 3, 'numpy')")
    assert status == 0, output
    (accuracy,) = re.findall(r"Ranks: 2. Held-out accuracy: (.*)%", output)
    assert float(accuracy) > 95
