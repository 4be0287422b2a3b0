import runpy
from types import SimpleNamespace

import pytest


@pytest.fixture
def example(request):
    """The names in the script that the test file is named after: examples/x.py for test_x.py."""
    path = request.config.rootpath / "examples" / request.path.name.removeprefix("test_")
    return SimpleNamespace(**runpy.run_path(str(path)))
