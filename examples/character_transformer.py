"""Trains a small transformer to predict the next character of a text file, and then samples from it.

    python examples/character_transformer.py plays.txt --prompt "ROMEO:"

The last tenth of the text is held out. Losses are in nats a character.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import jitgrad as jg
from jitgrad import nn, optim


class CharacterTransformer(nn.Module):
    def __init__(self, characters, context, width, layers, heads):
        self.context = context
        self.embedding = nn.Embedding(characters, width)
        self.positions = nn.Parameter(jg.random.normal(size=(context, width), dtype=np.float32))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, characters)

    def forward(self, text):
        x = self.embedding(text) + self.positions
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(self.norm(x))

    def loss(self, text, following):
        return nn.cross_entropy(self(text), following)


def windows(text, context):
    """The text in rows of `context` characters, and the same rows one character later."""
    end = (len(text) - 1) // context * context
    return text[:end].reshape(-1, context), text[1 : end + 1].reshape(-1, context)


def sample(model, prompt, count, temperature=0.8, backend="cpu"):
    """The `count` character numbers that follow the list `prompt`."""
    draw = jg.jit(lambda window, last: jg.random.categorical(model(window[None])[0, last] / temperature), backend)
    text, window = list(prompt), np.zeros(model.context, np.int64)
    for _ in range(count):
        # The window keeps its shape, and a NumPy integer is a run-time value, so one trace serves every character.
        # Causal attention hides whatever lies after the last one.
        recent = text[-model.context :]
        window[: len(recent)] = recent
        text.append(int(draw(window, np.int64(len(recent) - 1))))
    return text[len(prompt) :]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--prompt", help="the start of the sample (default: the text's first character)")
    sizes = {"epochs": 4, "batch": 16, "context": 64, "width": 64, "layers": 3, "heads": 4, "characters": 500}
    for name, default in (sizes | {"lr": 5e-3, "temperature": 0.8, "seed": 0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"(default: {default})")
    parser.add_argument("--backend", choices=["cpu", "cuda", "numpy"], default="cpu")
    options = parser.parse_args(arguments)

    text = options.text.read_text(encoding="utf-8")
    alphabet, prompt, held_out = sorted(set(text)), options.prompt or text[:1], len(text) // 10
    if held_out <= options.context:
        parser.error(f"the text needs {10 * (options.context + 1)} characters for this context, and has {len(text)}")
    if unknown := set(prompt) - set(alphabet):
        parser.error(f"the prompt has {min(unknown)!r}, which the text lacks")
    numbers = {character: number for number, character in enumerate(alphabet)}
    encoded = np.array([numbers[character] for character in text])
    training, validation = (windows(part, options.context) for part in np.split(encoded, [-held_out]))

    jg.random.seed(options.seed)
    model = CharacterTransformer(len(alphabet), options.context, options.width, options.layers, options.heads)
    steps = options.epochs * math.ceil(len(training[0]) / options.batch)
    schedule = optim.WarmupCosineLR(warmup_steps=steps // 20, total_steps=steps)
    optimizer = optim.AdamW(model, options.lr, betas=(0.9, 0.99), schedule=schedule, clip_norm=1.0)

    def show(history):
        print(f"epoch {history.epochs}: loss {history['loss'][-1]:.3f}, validation {history['val_loss'][-1]:.3f}")

    settings = {"epochs": options.epochs, "batch_size": options.batch, "backend": options.backend}
    history = jg.fit(model, model.loss, optimizer, training, validation=validation, callback=show, **settings)
    drawn = sample(model.eval(), [numbers[c] for c in prompt], options.characters, options.temperature, options.backend)
    print("\n" + prompt + "".join(alphabet[number] for number in drawn))
    return history


if __name__ == "__main__":
    main()
