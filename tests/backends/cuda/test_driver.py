"""The layer over the GPU, with mocks in place of the hardware."""

import ctypes
import types

import numpy as np
import pytest
from isolation import simulated

import jitgrad as jg


@pytest.mark.parametrize(
    ("version", "capability", "cause"),
    [(12_080, (9, 0), "is for CUDA 12.8"), (13_000, (7, 0), r"V100 \(sm_70\) is too old"), (13_000, None, "busy")],
)
def test_an_unusable_driver_or_card_is_named(monkeypatch, version, capability, cause):
    pytest.importorskip("cuda.core")
    from jitgrad.backends.cuda import device, driver

    def card():
        if capability is None:
            raise OSError("the device is busy")
        return types.SimpleNamespace(name="V100", arch="{}{}".format(*capability), compute_capability=capability)

    calls = types.SimpleNamespace(cuInit=lambda flags: (0,), cuDriverGetVersion=lambda: (0, version))
    monkeypatch.setattr(driver, "driver", calls)
    monkeypatch.setattr(driver, "core", types.SimpleNamespace(Device=card))
    with pytest.raises(jg.BackendError, match=cause):
        device.Device()


def copy_late():
    """Each copy happens as late as CUDA allows."""
    from jitgrad.backends.cuda import device

    gpu, pending = device.shared(), []

    def synchronize():
        while pending:
            ctypes.memmove(*pending.pop(0))

    gpu.driver.copy, gpu.driver.synchronize = lambda *copy: pending.append(copy), synchronize
    for length in (3, 3000):
        memories, sent, received = [gpu.zeros(8 * length) for _ in range(200)], np.empty(length), np.empty(length)
        for i, memory in enumerate(memories):
            sent[...] = i
            gpu.upload(memory.address, sent)
        for i, memory in enumerate(memories):
            gpu.download(received, memory.address)
            assert (received == i).all()


def test_host_memory_is_free_after_an_upload():
    simulated(copy_late)


def flags(capsule):
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return (ctypes.c_uint64 * 4).from_address(address)[3]


def export():
    from jitgrad.backends.cuda import device

    def to_dlpack(array, **options):
        """The simulator's memory is the host's."""
        memory = (ctypes.c_double * array.size).from_address(array.address)
        memory.owner = array
        return np.frombuffer(memory).__dlpack__(**options)

    device.shared().driver.to_dlpack = to_dlpack
    result, total = jg.jit(lambda x: (2 * x, x.sum()), "cuda")(np.arange(3.0))
    assert np.from_dlpack(total, device="cpu") == 3
    for options in ({"device": "cpu"}, {"device": "cpu", "copy": True}, {"copy": True}):
        copy = np.from_dlpack(result, **options)
        assert copy.tolist() == [0, 2, 4] and copy.ctypes.data != result.address
    assert np.from_dlpack(result, copy=False).ctypes.data == result.address
    ways = [{}, {"dl_device": (2, 0)}, {"copy": True}, {"dl_device": (1, 0)}]
    assert [flags(result.__dlpack__(max_version=(1, 0), **options)) for options in ways] == [0, 0, 2, 2]
    assert "dltensor" in repr(result.__dlpack__(copy=True))
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError):
            result.__dlpack__(**options)


def test_dlpack_copies_when_asked():
    simulated(export)
