"""A nest of values as a safetensors file.

Each array is a tensor, named by its keys with dots between them, so other libraries see an ordinary flat file. The
metadata holds the rest: a version, the nest as JSON with a checksum in place of each array, and a checksum of that.
"""

import errno
import json
import re
import zlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jitgrad import system
from jitgrad.errors import CheckpointError, error
from jitgrad.saving.state import Place, spelled
from jitgrad.trace.inputs import host_array, is_array

VERSION = 1

_DTYPES = {f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64)} | {"BOOL", "BF16", "F16", "F32", "F64", "C64"}

Tensors = dict[str, np.ndarray]


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).data, zlib.crc32(f"{array.dtype.str}{array.shape}".encode()))


def _stored(value: Any, place: Place) -> np.ndarray:
    """The array as the file holds it, copied only if it is laid out otherwise."""
    try:
        half = type(value) in (np.ndarray, np.float16) and value.dtype.str[1:] == "f2"
        array = np.asarray(value) if half else host_array(value)
    except TypeError as failure:
        raise TypeError(f"cannot save {spelled(place)}: {failure}") from None
    return array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)


def _encoded(value: Any, place: Place, tensors: Tensors) -> Any:
    """The value as JSON. Its arrays are added to `tensors`."""
    if value is None or isinstance(value, str) or (isinstance(value, int | float) and not is_array(value)):
        return value
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if isinstance(value, dict):
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        return {"dict": [[_encoded(x, (*place, key), tensors) for x in (key, value[key])] for key in keys]}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_encoded(x, (*place, i), tensors) for i, x in enumerate(value)]}
    if not is_array(value):
        advice = "use arrays, numbers, strings, None, or an object with state_dict()"
        raise error(TypeError, f"cannot save {spelled(place)}, of type {type(value).__name__}: {advice}")
    name = ".".join(map(str, place)).encode(errors="backslashreplace").decode()
    while name in tensors or name == "__metadata__":
        name += "_"
    array = _stored(value, place)
    in_pairs = array.dtype.str == "<c16"  # which safetensors has no type for
    tensors[name] = array[..., None].view("<f8") if in_pairs else array
    content = [name, _checksum(tensors[name]), *["pairs"] * in_pairs]
    return {"scalar" if isinstance(value, np.generic) else "array": content}


def writer(values: Any) -> Callable[[Path], None]:
    """Checks and encodes a snapshot, and returns the function that writes it to a path."""
    import safetensors.numpy

    tensors: Tensors = {}
    nest = json.dumps(_encoded(values, (), tensors), separators=(",", ":"))
    # Hugging Face's loaders want "format" to name the framework whose layouts the tensors have.
    metadata = {"format": "pt", "jitgrad.version": str(VERSION), "jitgrad.nest": nest}
    metadata["jitgrad.checksum"] = str(zlib.crc32(nest.encode()))

    def write(path: Path) -> None:
        try:
            safetensors.numpy.save_file(tensors, path, metadata)
            with safetensors.safe_open(path, "np"):  # the library can write a header that is too long for it to read
                pass
        except safetensors.SafetensorError as failure:
            if number := re.search(r"(?:os error|code:) (\d+)", str(failure)):
                raise system.error_numbered(int(number[1])) from None
            raise OSError(errno.EINVAL, str(failure)) from None

    return write


def _decoded(node: Any, tensors: Tensors) -> Any:
    """The value that `_encoded` was given. Its arrays are taken out of `tensors`."""
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "dict":
        return {_decoded(key, tensors): _decoded(value, tensors) for key, value in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_decoded(x, tensors) for x in content)
    if kind == "complex":
        return complex(*content)
    name, checksum, *in_pairs = content
    if name not in tensors:
        raise CheckpointError(f"is damaged: tensor {name!r} is missing")
    array = tensors.pop(name)
    if _checksum(array) != checksum:
        raise CheckpointError(f"is damaged: tensor {name!r} does not match its checksum")
    array = array.view("<c16")[..., 0] if in_pairs else array
    return array[()] if kind == "scalar" else array


def _our_nest(metadata: dict[str, str]) -> str | None:
    """The checked JSON of a file of ours, or None for another library's."""
    if not any(key.startswith("jitgrad.") for key in metadata):
        return None
    version, nest = metadata.get("jitgrad.version", ""), metadata.get("jitgrad.nest", "")
    if version.isdecimal() and int(version) > VERSION:
        raise CheckpointError(f"has format version {version}, but this jitgrad reads up to {VERSION}: upgrade jitgrad")
    if version != str(VERSION) or metadata.get("jitgrad.checksum") != str(zlib.crc32(nest.encode())):
        raise CheckpointError("is damaged: its metadata does not match its checksum")
    return nest


def _widened(stream: BinaryIO, names: list[str]) -> Tensors:
    """Tensors of bfloat16, the upper half of a float32. NumPy has no such type, so the library does not read them."""
    stream.seek(0)
    header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
    origin, tensors = stream.tell(), {}
    for name in names:
        halves = np.empty(header[name]["shape"], "<u2")
        stream.seek(origin + header[name]["data_offsets"][0])
        if stream.readinto(halves.reshape(-1).data) != halves.nbytes:  # type: ignore[attr-defined]
            raise CheckpointError(f"is damaged: tensor {name!r} is cut short")
        tensors[name] = np.left_shift(halves, 16, out=np.empty(halves.shape, np.uint32), dtype=np.uint32).view("f4")
    return tensors


def _tensors(file: Any, stream: BinaryIO) -> Tensors:
    dtypes = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    for name, dtype in dtypes.items():
        if dtype not in _DTYPES:
            raise CheckpointError(f"has tensor {name!r} of type {dtype}, which jitgrad cannot read")
    halved = [name for name, dtype in dtypes.items() if dtype == "BF16"]
    widened = _widened(stream, halved) if halved else {}
    return {name: widened[name] if name in widened else file.get_tensor(name) for name in dtypes}


def foreign(tensors: Tensors, metadata: dict[str, str], wanted: Container[Any]) -> Tensors:
    """Another library's tensors, with float16 widened, and with the tied names that it left out."""
    for name, array in tensors.items():
        if array.dtype == np.float16:
            tensors[name] = array.astype(np.float32)
    # `safetensors.torch.save_model` keeps one name of a tied tensor, and lists the others in the metadata. Any
    # other note can look the same, so only a name that the caller wants counts.
    dropped = {name: tensors[kept] for name, kept in metadata.items() if kept in tensors and name in wanted}
    return dropped | tensors if dropped else tensors


def read(path: Path, wanted: Container[Any] = ()) -> Any:
    """The nest in a file of ours, or the dict of arrays in any other safetensors file."""
    import safetensors

    # The library's errors for a folder or a forbidden file mislead.
    stream = system.patiently(lambda: path.open("rb"), seconds=0.5)
    try:
        start = stream.read(9)
        if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")) and not start.endswith(b"{"):
            raise CheckpointError("is a pickle or an archive: write it with safetensors.torch.save_file or jg.save")
        # A mapped file doubles the resident memory, and crashes the process if another program cuts it.
        with safetensors.safe_open(path, "np", backend="pread") as file:
            metadata = file.metadata() or {}
            nest, tensors = _our_nest(metadata), _tensors(file, stream)
        if nest is None:
            return foreign(tensors, metadata, wanted)
        values = _decoded(json.loads(nest), tensors)
        if tensors:
            raise CheckpointError(f"is damaged: tensor {min(tensors)!r} is not in its metadata")
        return values
    except safetensors.SafetensorError as failure:
        raise error(CheckpointError, f"{path} is damaged, or is not a safetensors file ({failure})") from None
    except CheckpointError as failure:
        raise error(CheckpointError, f"{path} {failure}") from None
    finally:
        stream.close()
