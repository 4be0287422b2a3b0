import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from oracles import assert_same, fetched
from safetensors.numpy import save_file

import jitgrad as jg
from jitgrad.compiled.function import Compiled

gpt2 = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2.py")))

WIDTH, HEADS, BLOCKS, WORDS = 12, 3, 2, 23
CONFIG = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": BLOCKS, "n_positions": 16, "vocab_size": WORDS}
CONFIG |= {"layer_norm_epsilon": 1e-3, "attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}
LAYERS = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "ln_2": (1,), "mlp.c_fc": (1, 4)}
LAYERS |= {"mlp.c_proj": (4, 1)}
TEXT = np.random.default_rng(0).integers(WORDS, size=(3, 8))


@pytest.fixture
def weights():
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (16, WIDTH), "ln_f.weight": WIDTH, "ln_f.bias": WIDTH}
    for block in range(BLOCKS):
        for name, widths in LAYERS.items():
            shapes[f"h.{block}.{name}.weight"] = [WIDTH * count for count in widths]
            shapes[f"h.{block}.{name}.bias"] = WIDTH * widths[-1]
    random = np.random.default_rng(1)
    return {key: random.normal(0, 0.5, shape).astype(np.float32) for key, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path, weights):
    """A random model, stored as Hugging Face stores distilgpt2."""
    mask = {"h.0.attn.bias": np.tri(16, dtype=np.float32)}
    save_file({f"transformer.{key}": x for key, x in (weights | mask).items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def torch_logits(weights, tokens):
    """GPT-2 from its definition, one head at a time."""
    torch = pytest.importorskip("torch")

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        return torch.layer_norm(x, [WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-3)

    length, size = tokens.shape[1], WIDTH // HEADS
    future = torch.full((length, length), -torch.inf).triu(1)
    x = weights["wte.weight"][torch.tensor(tokens)] + weights["wpe.weight"][:length]
    for block in (f"h.{index}" for index in range(BLOCKS)):
        parts = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).split(size, -1)
        heads = [(q @ k.mT / size**0.5 + future).softmax(-1) @ v for q, k, v in (parts[h::HEADS] for h in range(HEADS))]
        x = x + dense(f"{block}.attn.c_proj", torch.cat(heads, -1))
        hidden = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x = x + dense(f"{block}.mlp.c_proj", torch.nn.functional.gelu(hidden, approximate="tanh"))
    return norm("ln_f", x) @ weights["wte.weight"].T


def torch_gradients(logits, following, parameters):
    torch = pytest.importorskip("torch")
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(following).flatten()).backward()
    return {key: x.grad.numpy() for key, x in parameters.items()}


def logits_and_gradients(model, text, backend):
    def both(tokens, following):
        return model(tokens), jg.grad(gpt2.GPT2.loss)(model, tokens, following)

    return fetched(jg.jit(both, backend)(text[:, :-1], text[:, 1:]))


def test_logits_and_gradients_match_pytorch(torch, folder, weights, backend):
    parameters = {key: torch.tensor(x, requires_grad=True) for key, x in weights.items()}
    logits = torch_logits(parameters, TEXT[:, :-1])
    expected = logits.detach().numpy(), torch_gradients(logits, TEXT[:, 1:], parameters)
    assert_same(logits_and_gradients(gpt2.load_model(folder), TEXT, backend), expected, 1e-4)


def test_cached_generation_follows_the_whole_model_in_two_traces(folder, backend):
    model, text = gpt2.load_model(folder), [3, 1, 4]
    for _ in range(9):
        text.append(int(np.argmax(model(np.array([text]))[0, -1])))
    with mock.patch.object(Compiled, "_trace", autospec=True, side_effect=Compiled._trace) as trace:
        assert gpt2.generate(model, text[:3], 9, top_k=1, backend=backend) == text[3:]
    assert trace.call_count == 2


def test_the_command_fine_tunes_and_saves_a_model_that_loads(folder, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        pytest.skip("the example uses the interface from before tokenizers 1.0, as transformers does")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").write_text("w1 w2 w3 w4 " * 9)
    paths = ["--model", folder, "--text", folder / "text", "--save", folder / "tuned"]
    gpt2.main([*map(str, paths), "--prompt=w1 w2", "--tokens=5", "--steps=20", "--length=7", "--backend=numpy"])
    assert capsys.readouterr().out.splitlines()[-1].count("w") == 7
    text = np.array([[1, 2, 3, 4] * 2])
    before, after = (gpt2.load_model(name).loss(text[:, :-1], text[:, 1:]) for name in (folder, folder / "tuned"))
    assert after < before


def test_a_variant_that_the_example_lacks_is_refused(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"activation_function": "relu"}))
    with pytest.raises(ValueError, match="activation_function = 'relu'"):
        gpt2.load_model(folder)


@pytest.mark.skipif(not os.environ.get("JITGRAD_TEST_DOWNLOADS"), reason="set JITGRAD_TEST_DOWNLOADS=1 to fetch 350 MB")
def test_distilgpt2_matches_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    # PyTorch's own float32 gradients are off by up to 1e-3 on these weights.
    peer = transformers.GPT2LMHeadModel.from_pretrained(name).double().eval()
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(gpt2.fetch(name, "tokenizer.json")))
    sentence = "The gradient of a sum is the sum of the gradients, so a tied weight hears from both of its uses."
    text = np.array([tokenizer.encode(sentence).ids])
    logits = peer(torch.tensor(text[:, :-1])).logits
    expected = torch_gradients(logits, text[:, 1:], dict(peer.transformer.named_parameters()))
    found_logits, found = logits_and_gradients(gpt2.load_model(name), text, "cpu")
    np.testing.assert_allclose(found_logits, logits.detach().numpy(), atol=1e-3)
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert np.abs(found[key] - gradient).max() < 1e-3 * np.abs(gradient).max(), key
