"""GPT-2 with weights from Hugging Face: generate text, and fine-tune on a text file.

    pip install huggingface_hub "tokenizers<1"
    python examples/gpt2.py --prompt "Once upon a time"
    python examples/gpt2.py --text plays.txt --steps 100 --save tuned
    python examples/gpt2.py --model tuned --prompt "ROMEO:"

The attributes have the names that `transformers` gives them, so its checkpoints load here, and these load there.
"""

import argparse
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import jitgrad as jg
from jitgrad import nn, optim

# Settings that this model has no other value for.
FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Projection(nn.Module):
    """A linear layer whose weight is (inputs, outputs), as in GPT-2's checkpoints."""

    def __init__(self, inputs, outputs):
        self.weight = nn.Parameter(jg.random.normal(0, 0.02, (inputs, outputs), np.float32))
        self.bias = nn.Parameter(np.zeros(outputs, np.float32))

    def forward(self, x):
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, config):
        self.heads, self.dropout_p = config.n_head, config.attn_pdrop
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd)
        self.c_proj = Projection(config.n_embd, config.n_embd)

    def forward(self, x, positions, cache):
        parts = np.split(self.c_attn(x), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for part in parts)
        if cache is None:
            attended = nn.attention(q, k, v, causal=True, dropout_p=self.dropout_p if self.training else 0.0)
        else:
            keys, values = cache
            keys[:, :, positions], values[:, :, positions] = k, v
            attended = nn.attention(q, keys, values, mask=np.arange(keys.shape[2]) <= positions[:, None])
        return self.c_proj(attended.swapaxes(1, 2).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, config):
        hidden = getattr(config, "n_inner", None) or 4 * config.n_embd
        self.c_fc, self.c_proj = Projection(config.n_embd, hidden), Projection(hidden, config.n_embd)

    def forward(self, x):
        return self.c_proj(nn.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config):
        self.ln_1, self.attn = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon), Attention(config)
        self.ln_2, self.mlp = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon), FeedForward(config)
        self.drop = nn.Dropout(config.resid_pdrop)

    def forward(self, x, positions, cache):
        x = x + self.drop(self.attn(self.ln_1(x), positions, cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    """`config` has the attributes of a Hugging Face `config.json`. The head shares the token embedding's weight."""

    def __init__(self, config):
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, tokens, start=0, caches=None):
        """Logits for `tokens`, which follow the `start` tokens whose keys and values are in `caches`."""
        positions = start + np.arange(tokens.shape[1])
        x = self.drop(self.wte(tokens) + self.wpe(positions))
        for index, block in enumerate(self.h):
            x = block(x, positions, caches and caches[index])
        return nn.linear(self.ln_f(x), self.wte.weight)

    def loss(self, tokens, following):
        return nn.cross_entropy(self(tokens), following)


def fetch(name, file):
    """The path of one file of a model, which is a folder or a name on Hugging Face."""
    if Path(name).is_dir():
        return Path(name) / file
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))


def load_model(name):
    settings = json.loads(fetch(name, "config.json").read_text())
    for key, value in FIXED.items():
        if settings.get(key, value) != value:
            raise ValueError(f"{name} has {key} = {settings[key]!r}, but this GPT-2 needs {value!r}")
    model = GPT2(SimpleNamespace(**settings))
    # Some checkpoints also hold each block's causal mask, and the head's copy of the embedding.
    spare = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    state = jg.load(fetch(name, "model.safetensors"))
    model.load_state_dict({key.removeprefix("transformer."): x for key, x in state.items() if not key.endswith(spare)})
    return model.eval()


def save_model(model, name, folder):
    """Writes the weights, beside the settings and the tokenizer of the model `name`."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "tokenizer.json"):
        if (source := fetch(name, file)).resolve() != (folder / file).resolve():
            shutil.copyfile(source, folder / file)
    jg.save(folder / "model.safetensors", model)


def generate(model, prompt, count, temperature=0.8, top_k=40, backend="cpu"):
    """The `count` tokens that follow the list `prompt`. A `top_k` of one always takes the likeliest."""
    config, length = model.config, len(prompt) + count
    if not prompt or length > config.n_positions:
        raise ValueError(f"give a prompt, and at most {config.n_positions} tokens in all, not {len(prompt)} + {count}")
    empty = np.zeros((1, config.n_head, length, config.n_embd // config.n_head), np.float32)
    caches = [(nn.Buffer(empty), nn.Buffer(empty)) for _ in model.h]

    def next_token(tokens, start):
        logits = model(tokens, start, caches)[:, -1:] / temperature
        lowest = np.sort(logits)[..., -min(top_k, config.vocab_size), None]
        return jg.random.categorical(np.where(logits >= lowest, logits, -np.inf))

    # The caches have a fixed size, and a NumPy integer is a run-time value: one trace takes the prompt, one the rest.
    next_token, tokens, text = jg.jit(next_token, backend), np.array([prompt]), list(prompt)
    while len(text) < length:
        tokens = next_token(tokens, np.int64(len(text) - tokens.shape[1]))
        text.append(np.asarray(tokens).item())
    return text[len(prompt) :]


def fine_tune(model, text, steps, batch_size, length, lr=1e-4, backend="cpu"):
    """Trains on random windows of the token array `text`, and returns each step's loss."""
    length = min(length, model.config.n_positions, len(text) - 1)
    if length < 1:
        raise ValueError("the text needs at least two tokens")
    windows = np.lib.stride_tricks.sliding_window_view(text, length + 1)
    optimizer = optim.AdamW(model, lr, schedule=optim.WarmupCosineLR(steps // 10, steps), clip_norm=1.0)
    step, losses = optimizer.minimize(model.loss, backend=backend), []
    model.train()
    for number in range(1, steps + 1):
        batch = windows[jg.random.integers(len(windows), size=batch_size)]
        losses.append(float(step(batch[:, :-1], batch[:, 1:])))
        print(f"step {number}/{steps}: loss {losses[-1]:.3f}", flush=True)
    model.eval()
    return losses


def main(arguments=None):
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder (default: %(default)s)")
    add("--prompt", default="Once upon a time", help="the text to continue (default: %(default)s)")
    add("--tokens", type=int, default=60, help="how many to generate (default: %(default)s)")
    add("--text", type=Path, help="first fine-tune on this UTF-8 file")
    add("--steps", type=int, default=100, help="of fine-tuning (default: %(default)s)")
    add("--batch", type=int, default=4, help="windows of the text a step (default: %(default)s)")
    add("--length", type=int, default=128, help="tokens a window (default: %(default)s)")
    add("--save", type=Path, metavar="FOLDER", help="write the model here")
    add("--seed", type=int, default=0)
    add("--backend", choices=["cpu", "cuda", "numpy"], default="cpu")
    options = parser.parse_args(arguments)

    tokenizer = Tokenizer.from_file(str(fetch(options.model, "tokenizer.json")))
    model = load_model(options.model)
    jg.random.seed(options.seed)
    if options.text:
        text = np.array(tokenizer.encode(options.text.read_text(encoding="utf-8")).ids)
        fine_tune(model, text, options.steps, options.batch, options.length, backend=options.backend)
    if options.save:
        save_model(model, options.model, options.save)
    tokens = generate(model, tokenizer.encode(options.prompt).ids, options.tokens, backend=options.backend)
    print(options.prompt + tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
