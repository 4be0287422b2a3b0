from unittest import mock

import pytest

from jitgrad.compiled.function import Compiled

# What follows a space or an "a" depends on the characters before it, so the model has to use its attention.
VERSE = "a café, a cat, a naïve yak\n"
SMALL = ["--context=8", "--width=32", "--layers=1", "--heads=2", "--batch=8", "--lr=0.02", "--temperature=0.1"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(VERSE * 120, encoding="utf-8")
    return str(tmp_path / "text")


def test_the_model_learns_a_verse_and_recites_it(example, text, backend, capsys):
    history = example.main([text, *SMALL, "--prompt=a caf", "--characters=22", f"--backend={backend}"])
    assert history["val_loss"][-1] < 0.3
    assert capsys.readouterr().out.endswith(f"\n{VERSE}\n")


def test_sampling_is_traced_once(example):
    with mock.patch.object(Compiled, "_trace", autospec=True, side_effect=Compiled._trace) as trace:
        assert len(example.sample(example.CharacterTransformer(5, 4, 8, 1, 2), [1], 9, backend="numpy")) == 9
    assert trace.call_count == 1


@pytest.mark.parametrize(("option", "message"), [("--prompt=z", "the prompt has 'z'"), ("--context=400", "needs 4010")])
def test_a_text_that_does_not_suit_the_options_is_refused(example, text, capsys, option, message):
    with pytest.raises(SystemExit):
        example.main([text, option])
    assert message in capsys.readouterr().err
