"""The processor's peak: multiply-adds on registers alone, on every core at once."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import llvmlite.binding as llvm

from jitgrad.backends.cpu import loader, target

CHAINS = 12  # enough to hide the latency, and few enough for sixteen registers
TRIPS = 5_000_000


def _loop(lanes: int) -> str:
    vector, chains = f"<{lanes} x float>", range(CHAINS)
    multiply_add = f"{vector} @llvm.fmuladd.v{lanes}f32"
    lines = [f"declare {multiply_add}({vector}, {vector}, {vector})"]
    lines += [f"define void @{loader.SYMBOL}(ptr %p) {{", "start:"]
    lines += [f"%first{i} = load volatile {vector}, ptr %p, align 4" for i in range(CHAINS + 1)]
    lines += ["br label %loop", "loop:", "%trip = phi i64 [1, %start], [%next, %loop]"]
    lines += [f"%old{i} = phi {vector} [%first{i}, %start], [%new{i}, %loop]" for i in chains]
    factor = f"{vector} %first{CHAINS}"
    lines += [f"%new{i} = call {multiply_add}({factor}, {factor}, {vector} %old{i})" for i in chains]
    lines += [
        "%next = add i64 %trip, 1",
        f"%more = icmp slt i64 %trip, {TRIPS}",
        "br i1 %more, label %loop, label %end",
    ]
    lines += ["end:", *(f"store volatile {vector} %new{i}, ptr %p, align 4" for i in chains), "ret void", "}"]
    return "\n".join(lines)


def gigaflops(cores: int) -> int:
    """In float32, the best of several tries."""
    processor = target.current()
    lanes = processor.lanes(4)
    code = loader.Code(target.machine(*processor[:3]).emit_object(llvm.parse_assembly(_loop(lanes))), {})
    run, seconds = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address), []
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(40):
            start = perf_counter()
            list(threads.map(run, [(ctypes.c_float * lanes)(*[0.7] * lanes) for _ in range(cores)]))
            seconds.append(perf_counter() - start)
    return round(2 * lanes * CHAINS * TRIPS * cores / min(seconds) / 1e9)
