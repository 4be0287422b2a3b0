"""Writes a model. Whatever goes wrong, an earlier one at its path stays whole.

A file of ONNX's holds at most 2 GB, so a larger model's weights go in a second file. That is named after its contents
and written first, which leaves the model's own file to switch from the old weights to the new in one step.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from jitgrad import atomic
from jitgrad.export.block import digest, type_of

MOST_BYTES = 2**31 - 2**24  # of a model in one file, less room for the names of its arrays
_SMALL = 1024  # bytes of an array that stays in the model, where shapes can be inferred from it
_ALIGNMENT = 1 << 16  # at which every system can map a part of a file


def checked(path: str | os.PathLike[str]) -> Path:
    """The path to write to. A bad one is refused before any work is done."""
    atomic.require_writable(target := atomic.expanded(path))
    return target


def _add_outside(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray], data: Path) -> None:
    offsets, end = {}, 0
    for name, x in arrays.items():
        offsets[name] = end = end + -end % (_ALIGNMENT if x.nbytes >= _ALIGNMENT else 64)
        end += x.nbytes
        tensor = model.graph.initializer.add(name=name, dims=x.shape, data_type=type_of(x.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": data.name, "offset": offsets[name], "length": x.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            for name, x in arrays.items():
                file.seek(offsets[name])
                file.write(np.ascontiguousarray(x).data)

    atomic.replace(data, write)


def write(path: Path, model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
    """The arrays become the model's initializers."""
    is_large = model.ByteSize() + sum(x.nbytes for x in arrays.values()) > MOST_BYTES
    outside = {name: x for name, x in arrays.items() if is_large and x.nbytes > _SMALL}
    for name, x in arrays.items():
        if name not in outside:
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    real = Path(os.path.realpath(path))
    data = real.with_name(
        f"{real.name}.{hashlib.sha256(b''.join(map(digest, outside.values()))).hexdigest()[:16]}.data"
    )
    earlier = [x for x in real.parent.iterdir() if re.fullmatch(re.escape(real.name) + r"\.[0-9a-f]{16}\.data", x.name)]
    if outside:
        _add_outside(model, outside, data)

    def write_model(draft: Path) -> None:
        draft.write_bytes(model.SerializeToString())

    try:
        atomic.replace(path, write_model)
    except OSError:
        if data not in earlier:
            data.unlink(missing_ok=True)
        raise
    for other in set(earlier) - {data}:
        other.unlink(missing_ok=True)
