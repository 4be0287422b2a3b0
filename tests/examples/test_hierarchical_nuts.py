from importlib.util import find_spec

import pytest


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("nutpie"), reason="it needs nutpie")
@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
def test_the_samples_have_the_means_of_the_exact_posterior(example):
    assert example.main() == pytest.approx(example.exact_means(), abs=0.25)
