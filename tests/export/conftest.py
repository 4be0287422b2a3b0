import functools

import pytest


@pytest.fixture
def export(tmp_path):
    from exported import Exported

    return functools.partial(Exported, tmp_path / "model.onnx")
