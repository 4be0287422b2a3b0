"""A model in several safetensors files, with a JSON index that says which has each tensor, as Hugging Face saves it."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from jitgrad.errors import CheckpointError, error
from jitgrad.saving import format


def is_index(path: Path) -> bool:
    """A safetensors file of any name starts with the length of its header, whose upper half is zero."""
    if path.suffix.lower() != ".json":
        return False
    with path.open("rb") as stream:
        return stream.read(8)[4:] != bytes(4)


def _index(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The file of each tensor, and the notes that are text."""
    try:
        index = json.loads(path.read_bytes())
    except ValueError as failure:
        raise error(CheckpointError, f"{path} is damaged, or is not JSON ({failure})") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(x, str) for x in files.values()):
        raise error(CheckpointError, f'{path} is not an index of safetensors files: it needs a "weight_map" of names')
    for file in map(Path, files.values()):
        if file.anchor or ".." in file.parts:
            raise error(CheckpointError, f"{path} names the shard {str(file)!r}, which is outside its folder")
    notes = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    return files, {name: x for name, x in notes.items() if isinstance(x, str)}


def read(path: Path, wanted: Container[Any] = ()) -> format.Tensors:
    """The tensors that an index lists."""
    files, notes = _index(path)
    shards: dict[str, Any] = dict.fromkeys(files.values())
    if missing := [file for file in shards if not (path.parent / file).exists()]:
        raise error(CheckpointError, f"{path} lists shards that are not beside it: {', '.join(missing)}")
    shards = {file: format.read(path.parent / file, wanted) for file in shards}
    for name, file in files.items():
        if not isinstance(shards[file], dict) or name not in shards[file]:
            raise error(CheckpointError, f"{path} lists tensor {name!r} in {file}, which does not have it")
    return format.foreign({name: shards[file][name] for name, file in files.items()}, notes, wanted)
