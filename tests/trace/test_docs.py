import runpy
from pathlib import Path

import numpy as np
import pytest

GENERATOR = Path(__file__).parents[2] / "docs" / "list_functions.py"


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="the page lists functions that this NumPy lacks")
def test_the_page_of_supported_functions_is_up_to_date():
    generator = runpy.run_path(str(GENERATOR))
    assert generator["PAGE"].read_text() == generator["page"](), "run `python docs/list_functions.py`"
