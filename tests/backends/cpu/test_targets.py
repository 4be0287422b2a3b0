import itertools
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from backends.numerics import FLOATS, ULPS, assert_accurate
from isolation import isolated
from llvmlite import ir

import jitgrad as jg
from jitgrad import nn
from jitgrad.backends.cpu import blocks, source, target, tuning
from jitgrad.backends.cpu.form import form_of
from jitgrad.backends.cpu.native import compiler, intrinsics
from jitgrad.backends.native import vector
from jitgrad.lower.program import Fused

NARROWER = [("haswell", "avx2", 32), ("x86-64", "sse2", 16)]


def narrowed(cpu, needs):
    """The environment of a process that compiles for an older processor."""
    if not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"this processor has no {needs}")
    return {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}


KERNELS = {
    "map": lambda x, i: x * x[::-1, ::-1] + x[0],
    "bytes": lambda x, i: np.where(i > 0, x[:, 0], 0),
    "transpose": lambda x, i: x.T + 1,
    "transposed result": lambda x, i: x.T * x[::-1].T,
    "alternate": lambda x, i: x[:, ::2] + x[:, (len(x) - 1) % 2 :: 2],
    "alternate result": jg.grad(lambda x, i: (x[:, ::2] ** 2).sum()),
    "row totals": lambda x, i: x.sum(1) + i,
    "windows": lambda x, i: x[: len(x) // 2 * 2].reshape(-1, 2, len(x)).max(1),
    "rows": lambda x, i: x - x.max(1, keepdims=True),
    "columns": lambda x, i: x - x.sum(0),
    "gather": lambda x, i: x[i] + x[:, 0][i, None],
    "packs": lambda x, i: (y := x.reshape(-1)[x.size % 3 :].reshape(-1, 3)) * y[0] + y[:, 2:],
    "thirds": lambda x, i: (y := x.reshape(-1)[x.size % 3 :].reshape(-1, 3)) - y.max(1, keepdims=True),
    "scatter in turn": jg.grad(lambda x, i: (x[-1][i] * x[0]).sum()),
    "scatter": jg.grad(lambda x, i: (x[i] * x).sum()),
}


def exercise(vector_bytes):
    assert target.current().vector_bytes == vector_bytes
    for name, dtype in itertools.product(ULPS, FLOATS):
        assert_accurate("cpu", name, dtype)


@pytest.mark.parametrize(("cpu", "needs", "vector_bytes"), NARROWER)
@pytest.mark.slow
def test_elementary_functions_are_accurate_on_a_narrower_target(cpu, needs, vector_bytes):
    isolated(exercise, vector_bytes, **narrowed(cpu, needs))


def sort_everything():
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(2, length)).astype(np.float32) for length in (3, 17, 700)]
    found = jg.jit(lambda arrays: [(np.sort(x), np.argsort(x)) for x in arrays])(arrays)
    for x, (values, order) in zip(arrays, found):
        np.testing.assert_array_equal(values, np.sort(x))
        np.testing.assert_array_equal(order, np.argsort(x, stable=True))


@pytest.mark.parametrize(("cpu", "needs", "vector_bytes"), NARROWER)
def test_sorts_are_right_on_a_narrower_target(cpu, needs, vector_bytes):
    isolated(sort_everything, **narrowed(cpu, needs))


def test_whole_strips_of_a_row_block_fit_the_scratch_memory():
    for columns in range(2, 300, 7):
        a, b = np.empty((9000, 1100), np.float32), np.empty((1100, columns), np.float32)
        (matmul,) = jg.jit(np.matmul, backend="numpy").program(a, b).instructions
        plan = tuning.blocking(matmul, target.current())
        rows = tuning.ceiling(plan.row_block, blocks.STRIP_ROWS) * blocks.STRIP_ROWS
        assert rows * plan.column_block * a.itemsize <= blocks.C_BYTES


NEON = "aarch64-unknown-linux-gnu", "neoverse-n1", ""
AVX2 = "x86_64-unknown-linux-gnu", "haswell", ""
AVX512 = "x86_64-unknown-linux-gnu", "skylake-avx512", ""
VECTOR_FMA = {NEON: r"fmla\s+v\d+\.4s", AVX2: r"vfmadd\d+ps\s.*%ymm", AVX512: r"vfmadd\d+ps\s.*%zmm"}


def assembly(processor, *recipe):
    """Numba compiles for the host, so its module is moved to the other processor, with that one's own pause."""
    text, machine = str(compiler.module(target.describe(*processor), "kernel", *recipe)), target.machine(*processor)
    text = text.replace("declare void @llvm.x86.sse2.pause()", "declare void @llvm.aarch64.hint(i32)")
    module = llvm.parse_assembly(text.replace("@llvm.x86.sse2.pause()", "@llvm.aarch64.hint(i32 1)"))
    module.triple, module.data_layout = processor[0], str(machine.target_data)
    return machine.emit_assembly(module)


def kernel_sources(processor, function):
    program = jg.jit(function, backend="numpy").program(np.ones((40, 40), np.float32), np.ones(40, np.uint8))
    kernels = [x for x in program.instructions if isinstance(x, Fused)]
    return {source.source_of(form_of(kernel, target.describe(*processor))) for kernel in kernels}


@pytest.mark.parametrize(("processor", "shape"), [(NEON, (16, 32)), (AVX2, (32, 16)), (AVX512, (64, 32))])
def test_a_target_is_described_by_its_vector_registers(processor, shape):
    assert target.describe(*processor)[3:] == shape


@pytest.mark.parametrize("processor", VECTOR_FMA, ids=lambda processor: processor[1])
def test_the_matmul_and_softmax_are_vectorised(processor):
    (softmax,) = kernel_sources(processor, lambda x, i: nn.softmax(x))
    assert re.search(VECTOR_FMA[processor], assembly(processor, "fused", softmax))
    tile = 6 * target.describe(*processor).tile_vectors
    assert len(re.findall(VECTOR_FMA[processor], assembly(processor, "matmul", "float32 strided"))) >= tile


def test_every_kind_of_kernel_compiles_for_arm():
    functions = [*KERNELS.values(), lambda x, i: np.sin(np.log(x)) ** np.tanh(x), lambda x, i: x.argmax(0) // i]
    for text in set().union(*(kernel_sources(NEON, function) for function in functions)):
        assert "kernel:" in assembly(NEON, "fused", text)
    assert re.search(r"smin\s+v\d+\.4s", assembly(NEON, "routine", "sort float32"))
    assert re.search(r"fmla\s+v\d+\.2d", assembly(NEON, "matmul", "float64 strided"))


@pytest.mark.parametrize("kind", ["entry", "run_rows", "worker"])
def test_the_entry_and_the_runner_compile_for_arm(kind):
    assert re.search(r"\bret\b" if kind == "entry" else r"\byield\b", assembly(NEON, kind))  # the entry never spins


def test_kernels_for_windows_reach_constants_and_functions_at_any_distance():
    def has_near_addresses(processor, *recipe):
        return bool(re.search(r"\(%rip\)|call\w*\s+[^*\s]", assembly(processor, *recipe)))

    (softmax,) = kernel_sources(AVX2, lambda x, i: nn.softmax(x))
    for recipe in ("fused", softmax), ("direct",):
        assert has_near_addresses(AVX2, *recipe)
        assert not has_near_addresses(("x86_64-pc-windows-msvc", *AVX2[1:]), *recipe)


def test_the_pause_on_arm_is_its_yield():
    module = ir.Module()
    module.triple = NEON[0]
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "spin").append_basic_block())
    with vector.emitting(builder):
        intrinsics._pause()
    builder.ret_void()
    assert "yield" in target.machine(*NEON).emit_assembly(llvm.parse_assembly(str(module)))
