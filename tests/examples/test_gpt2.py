import os

import numpy as np
import pytest
from oracles import assert_same, fetched

import jitgrad as jg

pytestmark = pytest.mark.slow

WORDS = 23
TEXT = np.random.default_rng(0).integers(WORDS, size=(3, 8))


@pytest.fixture(autouse=True)
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def peer(transformers, tmp_path):
    """A small random model, which is also stored in the test's folder."""
    sizes = {"n_embd": 12, "n_head": 3, "n_layer": 2, "n_positions": 16, "vocab_size": WORDS}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=None, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path)
    return model.eval()


@pytest.fixture
def logits_and_gradients(torch, example):
    def compute(name, peer, text, backend):
        """Ours, and those of `transformers`."""
        model, _ = example.load_model(name)
        both = jg.jit(lambda x, y: (model(x).logits, jg.grad(example.loss)(model, x, y)), backend)
        logits = peer(torch.tensor(text[:, :-1])).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(text[:, 1:]).flatten()).backward()
        expected = logits.detach().numpy(), {key: x.grad.numpy() for key, x in peer.named_parameters()}
        return fetched(both(text[:, :-1], text[:, 1:])), expected

    return compute


def test_logits_and_gradients_match_transformers(logits_and_gradients, peer, tmp_path, backend):
    assert_same(*logits_and_gradients(tmp_path, peer, TEXT, backend), 1e-4)


def test_cached_generation_follows_the_whole_model(torch, example, peer, tmp_path, backend):
    text = [3, 1, 4]
    for _ in range(9):
        text.append(int(peer(torch.tensor([text])).logits[0, -1].argmax()))
    assert example.generate(example.load_model(tmp_path)[0], text[:3], 9, top_k=1, backend=backend) == text[3:]


def test_the_command_fine_tunes_and_saves_a_model_that_loads(torch, transformers, example, peer, tmp_path, capsys):
    vocabulary = {letter: i for i, letter in enumerate("abcdefghijklmnopqrstuv")}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("bcde" * 9)
    paths = ["--model", tmp_path, "--text", tmp_path / "text", "--save", tmp_path / "tuned"]
    example.main([*map(str, paths), "--prompt=bc", "--tokens=5", "--steps=20", "--length=7", "--backend=numpy"])
    assert len(capsys.readouterr().out.splitlines()[-1]) >= 7
    text, tuned = torch.tensor([[1, 2, 3, 4] * 2]), type(peer).from_pretrained(tmp_path / "tuned")
    assert tuned(text, labels=text).loss < peer(text, labels=text).loss


@pytest.mark.skipif(not os.environ.get("JITGRAD_TEST_DOWNLOADS"), reason="set JITGRAD_TEST_DOWNLOADS=1 to fetch 350 MB")
def test_distilgpt2_matches_transformers(transformers, logits_and_gradients):
    name = "distilbert/distilgpt2"
    # PyTorch's own float32 gradients are off by up to 1e-3 on these weights.
    peer = transformers.GPT2LMHeadModel.from_pretrained(name).double().eval()
    sentence = "The gradient of a sum is the sum of the gradients, so a tied weight hears from both of its uses."
    text = np.array([transformers.AutoTokenizer.from_pretrained(name).encode(sentence)])
    (found_logits, found), (logits, expected) = logits_and_gradients(name, peer, text, "cpu")
    np.testing.assert_allclose(found_logits, logits, atol=1e-3)
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert np.abs(found[key] - gradient).max() < 1e-3 * np.abs(gradient).max(), key
