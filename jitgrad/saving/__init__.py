"""Checkpoints: `state` reads and restores objects, and `format` maps their values to safetensors.

`shards` reads a model that another library has split over several files.
"""

import os
from typing import Any

from jitgrad import atomic
from jitgrad.atomic import expanded
from jitgrad.saving import format, shards
from jitgrad.saving.state import keys_of, restore, snapshot

__all__ = ["expanded", "load", "read", "restore", "save", "snapshot"]


def read(path: str | os.PathLike[str], into: Any = None) -> Any:
    """The values in a file, as they would be loaded into `into`, which does not change."""
    file = expanded(path)
    return (shards.read if shards.is_index(file) else format.read)(file, keys_of(into))


def save(path: str | os.PathLike[str], state: Any) -> None:
    """Writes `state` to a safetensors file. Whatever goes wrong, an earlier file at `path` stays whole.

    `state` is any nest of dicts, lists and tuples that holds arrays, Variables, numbers, strings, None, and objects
    with `state_dict()`: modules, optimizers and `jg.random`. A module or a flat state_dict loads in PyTorch as it is.
    """
    atomic.replace(expanded(path), format.writer(snapshot(state)))


def load(path: str | os.PathLike[str], into: Any = None) -> Any:
    """Reads a safetensors file, ours or another library's, and returns the nest that was saved.

    `into` is a module, or a nest like the saved one, from which any keys may be left out. Its Variables and its objects
    with `load_state_dict()` take their saved values: all of them, or after an error none. For a model in shards,
    `path` is their index, such as "model.safetensors.index.json".
    """
    values = read(path, into)
    if into is not None:
        restore(into, values, str(path))
    return values
