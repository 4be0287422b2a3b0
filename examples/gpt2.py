"""GPT-2, imported from `transformers`: generate text, and fine-tune on a text file.

pip install torch "transformers>=5.27"
python examples/gpt2.py --prompt "Once upon a time"
python examples/gpt2.py --text plays.txt --steps 100 --save tuned
python examples/gpt2.py --model tuned --prompt "ROMEO:"
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import jitgrad as jg
from jitgrad import nn, optim


def load_model(name):
    """The model and its configuration, from a name on Hugging Face or a folder."""
    original = AutoModelForCausalLM.from_pretrained(name)
    return jg.from_torch(original, np.zeros((1, 2), int)), original.config


def loss(model, tokens, following):
    return nn.cross_entropy(model(tokens, use_cache=False).logits, following)


def generate(model, prompt, count, temperature=0.8, top_k=40, backend="cpu"):
    """The `count` tokens that follow the list `prompt`. A `top_k` of one always takes the likeliest."""

    def next_token(tokens, cache):
        output = model(tokens, cache=cache)
        logits = output.logits[0, -1] / temperature
        best = nn.topk(logits, min(top_k, len(logits)))
        return best.indices[jg.random.categorical(best.values)].reshape(1, 1), output.cache

    next_token, tokens, cache, text = jg.jit(next_token, backend), np.array([prompt]), None, []
    for _ in range(count):
        tokens, cache = next_token(tokens, cache)
        text.append(np.asarray(tokens).item())
    return text


def fine_tune(model, text, steps, batch_size, length, lr=1e-4, backend="cpu"):
    """Trains on random windows of the token array `text`, and returns each step's loss."""
    length = min(length, len(text) - 1)
    if length < 1:
        raise ValueError("the text needs at least two tokens")
    windows = np.lib.stride_tricks.sliding_window_view(text, length + 1)
    optimizer = optim.AdamW(model, lr, schedule=optim.WarmupCosineLR(steps // 10, steps), clip_norm=1.0)
    step, losses = optimizer.minimize(partial(loss, model), backend=backend), []
    model.train()
    for number in range(1, steps + 1):
        batch = windows[jg.random.integers(len(windows), size=batch_size)]
        losses.append(float(step(batch[:, :-1], batch[:, 1:])))
        print(f"step {number}/{steps}: loss {losses[-1]:.3f}", flush=True)
    model.eval()
    return losses


def main(arguments=None):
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

    tokenizer, (model, config) = AutoTokenizer.from_pretrained(options.model), load_model(options.model)
    prompt, longest = tokenizer.encode(options.prompt), config.max_position_embeddings
    if not prompt or len(prompt) + options.tokens > longest:
        parser.error(f"give a prompt, and at most {longest} tokens in all, not {len(prompt)} + {options.tokens}")
    jg.random.seed(options.seed)
    if options.text:
        text = np.array(tokenizer.encode(options.text.read_text(encoding="utf-8"), verbose=False))
        fine_tune(model, text, options.steps, options.batch, min(options.length, longest), backend=options.backend)
    if options.save:
        config.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
        jg.save(options.save / "model.safetensors", model)
    tokens = generate(model, prompt, options.tokens, backend=options.backend)
    print(options.prompt + tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
