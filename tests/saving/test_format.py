import json
import pickle
import re
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from oracles import normal, raises_here

import jitgrad as jg
from jitgrad import nn, system

GRID = normal(4, 6)
ARRAYS = {
    "strided": GRID[::2, ::-3],
    "fortran": np.asfortranarray(GRID),
    "transposed": GRID.T,
    "broadcast": np.broadcast_to(GRID[0], (3, 6)),
    "swapped": GRID.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), offset=1),
    "0-d": np.array(3),
    "empty": np.zeros((0, 3), np.float32),
    "special": np.array([np.nan, -np.inf, -0.0, 5e-324]),
    **{code: (GRID > 0).astype(code) for code in "?bBhHiIlLqefd"},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture
def torch(torch):
    pytest.importorskip("safetensors.torch")
    return torch


def test_arrays_of_any_layout_come_back_the_same_here_and_in_the_library(path):
    jg.save(path, ARRAYS)
    assert list(jg.load(path)) == list(ARRAYS)
    for found in jg.load(path), safetensors.numpy.load_file(path):
        for name, array in ARRAYS.items():
            expected = array.astype(array.dtype.newbyteorder("="))
            assert (found[name].shape, found[name].dtype) == (expected.shape, expected.dtype), name
            assert found[name].tobytes() == expected.tobytes(), name
            assert found[name].flags.writeable


@pytest.mark.parametrize(
    "state",
    [
        {"epoch": 3, "huge": 10**30, "rate": 0.1, "worst": float("inf"), "name": 'é"\n', "none": None, "done": True},
        {"b": [1, (2.0, [])], "a": {}, "t": (), "scalars": [np.float32(0.1), np.float64(0.1), np.bool_(True)]},
        {"a.b": np.array(1), "a": {"b": np.array(2)}, "a.b_": np.array(3), 0: np.array(4), "0": np.array(5)},
        {key: np.arange(i) for i, key in enumerate(["", "__metadata__", '\0/\\"', "名", "\udc80", (1, "x"), None])},
        {"dict": [["array", 1]], "format": np.ones(1), "jitgrad.version": "7"},
        np.arange(3),
        {},
        float("nan"),
    ],
)
def test_a_nest_keeps_its_types_keys_and_order(path, state):
    jg.save(path, state)
    assert repr(jg.load(path)) == repr(state)


@pytest.mark.parametrize("value", [object(), b"x", {1}, np.array(["a"]), np.array([None]), np.ma.ones(2)])
def test_a_value_that_cannot_be_saved_is_named_and_nothing_is_written(path, value):
    with raises_here(TypeError, re.escape("cannot save state['a'][0]")):
        jg.save(path, {"a": [value]})
    assert not any(path.parent.iterdir())


def test_a_large_array_is_not_copied(path):
    array = np.ones(1 << 21)
    tracemalloc.start()
    try:
        jg.save(path, {"x": array})
        saving = tracemalloc.get_traced_memory()[1]
        jg.load(path)
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.2 * array.nbytes
    assert loading < 1.2 * array.nbytes


def test_no_cut_or_flipped_bit_gives_other_values(path):
    state = {"weight": normal(2, 2, dtype=np.float32), "count": np.int32(5), "epoch": 12}
    jg.save(path, state)
    whole = path.read_bytes()
    cut = [whole[:i] for i in range(0, len(whole), 7)]
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << bit]) + whole[i + 1 :] for i in range(len(whole)) for bit in (0, 4)]
    unnoticed = 0
    for content in [*cut, *flipped, whole + b"\0"]:
        path.write_bytes(content)
        try:
            assert repr(jg.load(path)) == repr(state)
            unnoticed += 1
        except jg.CheckpointError as failure:
            assert str(path) in str(failure)
    assert unnoticed <= 2 * len("format" + "pt")  # this entry is for other libraries


def test_a_damaged_tensor_is_named(path):
    jg.save(path, {"model": {"weight": np.ones(3)}})
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with raises_here(jg.CheckpointError, r"damaged: tensor 'model\.weight'"):
        jg.load(path)


def test_a_newer_format_is_refused(path):
    safetensors.numpy.save_file({"x": np.ones(1)}, path, {"jitgrad.version": "2"})
    with raises_here(jg.CheckpointError, "format version 2.*upgrade"):
        jg.load(path)


def test_pickles_missing_files_and_folders_are_refused(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        jg.load(path)
    with pytest.raises(PermissionError if system.WINDOWS else IsADirectoryError):
        jg.load(path.parent)
    path.write_bytes(pickle.dumps({"x": 1}))
    with raises_here(jg.CheckpointError, "not a safetensors file"):
        jg.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "")
    with raises_here(jg.CheckpointError, "pickle or an archive"):
        jg.load(path)


def test_a_tensor_of_an_unknown_type_is_named(path):
    header = json.dumps({"w": {"dtype": "F8_E5M2", "shape": [1], "data_offsets": [0, 1]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with raises_here(jg.CheckpointError, "'w' of type F8_E5M2"):
        jg.load(path)


def tied(library):
    model = library.Sequential(library.Linear(3, 3), library.BatchNorm1d(3), library.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def test_a_module_loads_in_pytorch(path, torch):
    ours, theirs, x = tied(nn), tied(torch.nn), normal(5, 3, dtype=np.float32)
    ours(x)
    jg.save(path, ours)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    np.testing.assert_allclose(ours.eval()(x), theirs.eval()(torch.from_numpy(x)).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_pytorch_model_with_tied_weights_loads_exactly(path, torch, dtype):
    ours, theirs = tied(nn), tied(torch.nn).to(getattr(torch, dtype))
    safetensors.torch.save_model(theirs, str(path))
    state = jg.load(path, into=ours)
    assert state.keys() == theirs.state_dict().keys()
    assert state["0.weight"].dtype == np.float32
    for name, value in ours.state_dict().items():
        np.testing.assert_array_equal(value, theirs.state_dict()[name].float())


def test_bfloat16_of_any_shape_is_widened(path, torch):
    tensors = {"0-d": torch.tensor(-1.5), "empty": torch.ones(0, 2), "special": torch.tensor([torch.inf, 1e-39])}
    tensors = {name: x.bfloat16() for name, x in tensors.items()}
    safetensors.torch.save_file(tensors, path)
    for name, array in jg.load(path).items():
        np.testing.assert_array_equal(array, tensors[name].float().numpy(), strict=True)
