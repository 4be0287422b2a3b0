import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "generate.py"))


@pytest.mark.parametrize("name", ["api.md", "numpy.md", "scipy.md"])
def test_a_generated_page_is_up_to_date(generator, name):
    if name == "numpy.md" and not hasattr(np, "matvec"):
        pytest.skip("the page lists functions that this NumPy lacks")
    assert (DOCS / name).read_text("utf-8") == generator["page"](name), "run `python docs/generate.py`"


def test_what_the_lists_leave_out_is_supported(generator):
    assert {x for x in vars(np).values() if isinstance(x, np.ufunc) and not generator["_has_form"](x)} == {np.isnat}
    distributions = {name for name, x in vars(stats).items() if isinstance(x, stats.rv_continuous | stats.rv_discrete)}
    assert distributions <= set(generator["_library_functions"]("scipy")["scipy.stats"])


def test_every_public_name_and_method_has_a_docstring(generator):
    entries = [entry for section in generator["sections"]().values() for entry in section]
    assert {"jit", "Module.state_dict", "Compiled.profile", "xavier_uniform_"} <= dict(entries).keys()
    assert [name for name, x in entries if not generator["docstring"](x)] == []
