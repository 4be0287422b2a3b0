"""Kernels compile and assemble with no GPU."""

import functools
import re

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.backends import numpy as reference
from jitgrad.backends.cuda import TUNING, source, tuning
from jitgrad.backends.cuda.dispatch import plan
from jitgrad.backends.cuda.launch import Launch
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.build import parameter
from jitgrad.graph.elementwise import REDUCTIONS
from jitgrad.graph.node import Failure, Graph, Node
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.lower import lower
from jitgrad.lower.program import Check, Jump, Matmul

pytest.importorskip("numba_cuda")
from jitgrad.backends.cuda.native import compiler

AMPERE, HOPPER = (8, 0), (9, 0)
FLOAT, INTEGER, BOOL = map(np.dtype, ("float32", "int32", "bool"))


def kernels_of(program, cluster=1):
    """The kernels of ours that the backend would launch."""
    check = source.fixed_launch("check", *[0] * 6)
    planner = Planner(program, lambda buffer: source.Place(0, 0), 0, cluster, check)
    for instruction in program.instructions:
        if isinstance(instruction, Check):
            planner.check(check, instruction)
        elif not isinstance(instruction, Jump):
            plan(instruction, planner)
    return list(dict.fromkeys(task.work.kernel for task in planner.take()[1:] if isinstance(task.work, Launch)))


@pytest.fixture
def program_of(monkeypatch):
    """Lowers a compiled function as for a GPU, and runs nothing."""
    monkeypatch.setattr(reference, "TUNING", TUNING)
    monkeypatch.setattr(reference, "Executable", reference.interface.Executable)
    return lambda function, *shapes, dtype=FLOAT: jg.jit(function, "numpy").program(
        *(np.empty(x, dtype) for x in shapes)
    )


def assert_sound(kernel, single_precision=True, capability=HOPPER):
    """It assembles, and keeps its arrays in registers."""
    text = compiler.ptx(kernel, capability)
    cubin, report = compiler.assemble(text, capability)
    assert cubin.startswith(b"\x7fELF")
    assert not (single_precision and ".f64" in text)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}


def example(op):
    """A node that applies the primitive, and its arguments."""
    integral = op in ("quotient", "invert", "gcd") or op.startswith("bitwise")
    dtype = build.INDEX if op == "threefry" else INTEGER if integral else FLOAT
    x, y = (Node("argument", (), (3, 3), dtype) for _ in range(2))
    index, flag = Node("argument", (), (3, 3), build.INDEX), Node("argument", (), (), BOOL)
    state = parameter(x)
    doubled = build.elementwise("add", state, state)
    like, twice = build.outputs_like([x]), Body([state], [doubled])
    window = range(2), range(1, 3)
    z = build.elementwise("complex", x, y) if dtype == FLOAT else None
    if op in ("real", "imag", "conjugate"):
        node = build.elementwise(op, z)
    elif PRIMITIVES[op].elementwise and op not in ("where", "copy", "complex"):
        node = build.elementwise(op, *[x, y, x][: 1 + sum(f"{{{i}}}" in PRIMITIVES[op].expression for i in (1, 2))])
    elif op in REDUCTIONS:
        node = build.reduce(op, x, (1,))
    elif PRIMITIVES[op].marker:
        node = build.marker(op, x)
    else:
        node = {
            "where": lambda: build.elementwise("where", flag, x, y),
            "complex": lambda: z,
            "interleave": lambda: build.apply("interleave", z),
            "deinterleave": lambda: build.apply("deinterleave", build.slice_of(x, window)),
            "copy": lambda: build.cast(x, INTEGER),
            "constant": lambda: build.constant(2, FLOAT),
            "iota": lambda: build.iota(3),
            "broadcast": lambda: build.broadcast(x, (2, 3, 3)),
            "reshape": lambda: build.reshape(x, (9,)),
            "transpose": lambda: build.transpose(x, (1, 0)),
            "slice": lambda: build.slice_of(x, window),
            "slide": lambda: build.slide(x, 1, 2, 2),
            "place": lambda: build.place(x, build.slice_of(y, window), window, add=True),
            "concatenate": lambda: build.concatenate([x, y], 1),
            "gather": lambda: build.gather(x, index, 0),
            "put": lambda: build.put(x, index, y, 0),
            "scatter": lambda: build.scatter(x, index, y, 0),
            "barrier": lambda: build.marker("barrier", x, token=0),
            "bundle": lambda: build.bundle([x], y),
            "item": lambda: build.items(build.bundle([x], y))[0],
            "scan": lambda: Body([state], [doubled, doubled]).scanned([x], 1, 0, 4, reverse=False),
            "while": lambda: build.apply(
                "while", x, outputs=like, test=Body([state], [build.constant(0, BOOL)]), body=twice
            ),
            "cond": lambda: build.apply("cond", flag, x, outputs=like, if_true=twice, if_false=Body([state], [state])),
            "matmul": lambda: build.matmul(x, y),
            "check": lambda: build.check(flag, build.constant(1, build.INDEX), Failure(IndexError, "{}", None)),
        }[op]()
    return node, [x, y, index, flag]


@functools.cache
def assembles(kernel):
    return compiler.assemble(compiler.ptx(kernel, HOPPER), HOPPER)[0].startswith(b"\x7fELF")


IN_MEMORY = {"argument", "variable", "captured", "data", "number", "parameter"}
ON_THE_HOST = {"adjoint"}  # the host keeps its stacks, which a scenario tests
OF_LOWERING = {"empty", "join", "inside", "masked_load", "zip"}


@pytest.mark.parametrize(
    "op", sorted({name for name, x in PRIMITIVES.items() if not x.routine} - IN_MEMORY - OF_LOWERING - ON_THE_HOST)
)
def test_every_primitive_has_a_lowering(op):
    node, arguments = example(op)
    assert node.op == op
    results = build.items(node) if node.primitive.several else [node]
    graph = Graph(arguments, [], {}, [node]) if op == "check" else Graph(arguments, results, {}, [])
    kernels = kernels_of(lower(graph, TUNING))
    assert kernels
    assert all(map(assembles, kernels))


def cross_entropy_and_gradient(logits, labels):
    return jg.value_and_grad(nn.cross_entropy)(logits, labels.astype(np.int64))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: np.tanh(x) * np.exp(y) / np.sqrt(x + 0.1), [(5, 7), (7,)]),
        (lambda x: np.log(x.T + 1), [(3000, 700)]),
        (nn.softmax, [(4, 10)]),
        (nn.softmax, [(4096, 1000)]),
        (nn.softmax, [(64, 100_000)]),
        (nn.batch_norm, [(64, 256)]),
        (lambda x: x.sum(0), [(100_000, 40)]),
        (cross_entropy_and_gradient, [(64, 10), (64,)]),
        (jg.grad(lambda x, i: (x[i.astype(np.int32)] ** 2).sum()), [(50, 8), (9,)]),
    ],
    ids=["map", "transposed", "short-rows", "rows", "long-rows", "columns", "split-columns", "cross-entropy", "index"],
)
def test_each_kind_of_float32_kernel_is_sound(program_of, function, shapes):
    for kernel in kernels_of(program_of(function, *shapes)):
        assert_sound(kernel)


def test_a_reduction_and_a_product_are_sound_on_an_older_gpu(program_of):
    for kernel in kernels_of(program_of(lambda a, b: nn.softmax(a @ b), (64, 784), (784, 256))):
        assert_sound(kernel, capability=AMPERE)


def test_dropout_is_one_sound_kernel_after_its_key(program_of):
    *_, kernel = (x for x in kernels_of(program_of(lambda x: nn.dropout(np.tanh(x)), (600, 500))) if "tanh" in x.source)
    assert "threefry" in kernel.source
    assert_sound(kernel)


def test_a_cluster_keeps_a_long_row_in_registers(program_of):
    (kernel,) = kernels_of(program_of(nn.softmax, (64, 100_000)), tuning.LARGEST_CLUSTER)
    assert kernel.cluster > 1
    assert kernel.source.count("load_float32") == 1
    assert_sound(kernel)


@pytest.mark.parametrize("length", [10, 1000, 100_000])
def test_softmax_and_its_gradient_are_one_kernel_with_warp_reductions(program_of, length):
    for function in (lambda x, w: nn.softmax(x), jg.grad(lambda x, w: (nn.softmax(x) * w).sum())):
        (kernel,) = kernels_of(program_of(function, (8, length), (8, length)))
    assert "shfl.sync" in compiler.ptx(kernel, HOPPER)


@pytest.mark.parametrize(
    ("function", "shapes", "side", "dtype"),
    [
        (lambda a, b: nn.relu(a @ b), [(64, 784), (784, 256)], 16, "float32"),
        (lambda a, b: a.T @ b.T, [(64, 784), (256, 64)], 32, "float32"),
        (lambda a, b: a @ b.mT + 1, [(300, 64, 20), (300, 64, 20)], 64, "float32"),
        (lambda a, b: a.T @ b, [(300, 20), (300, 20)], 16, "float64"),
        (lambda a, b: a @ b, [(1024, 20), (20, 1024)], 64, "float64"),
    ],
)
def test_the_matmul_does_not_spill(program_of, function, shapes, side, dtype):
    program = program_of(function, *shapes, dtype=dtype)
    assert tuning.matmul_tile(program.instructions[0]).side == side
    (kernel,) = kernels_of(program)
    assert_sound(kernel, single_precision=dtype == "float32")


@pytest.mark.parametrize(
    ("shapes", "dtype", "sides"),
    [
        ([(64, 128, 28, 28), (128, 128, 3, 3)], "float32", {64}),
        ([(8, 24, 28, 28), (24, 24, 3, 3)], "float32", {16, 32}),
        ([(64, 64, 28, 28), (64, 64, 3, 3)], "float64", {64}),
    ],
)
@pytest.mark.slow
def test_a_convolution_and_its_gradients_gather_in_sound_tiles(program_of, shapes, dtype, sides):
    function = jg.grad(lambda x, w: np.tanh(nn.conv2d(x, w, None, padding=1)).sum(), (0, 1))
    program = program_of(function, *shapes, dtype=dtype)
    products = [x for x in program.instructions if isinstance(x, Matmul)]
    assert all(x.gathered for x in products)
    assert sides <= {tuning.matmul_tile(x).side for x in products}
    assert max(x.nbytes for x in program.buffers) < 2 * program.buffers[0].nbytes
    tiles = [kernel for kernel in kernels_of(program) if "tile_product" in kernel.source]
    assert len(tiles) == len(products)
    for kernel in tiles:
        assert_sound(kernel, dtype == "float32")


def test_a_weight_gradient_and_its_update_are_one_sound_kernel(program_of):
    weights = jg.Variable(np.zeros((784, 256), FLOAT))
    program = program_of(optim.Adam([weights]).minimize(lambda x: np.tanh(x @ weights).sum()), (64, 784))
    (update,) = (x for x in program.instructions if any(buffer.origin is weights for buffer in x.written))
    assert isinstance(update, Matmul)
    assert_sound(source.launch_of(update, lambda buffer: source.Place(0, 0), 8, 1).kernel)


def test_a_long_inner_axis_is_split_when_the_result_is_small(program_of):
    product, _ = program_of(lambda a, b: a.T @ b, (1 << 16, 20), (1 << 16, 30)).instructions
    assert product.epilogue.kept[0] * product.depth == 1 << 16
    assert product.epilogue.kept[0] >= 64


@pytest.mark.parametrize(("name", "words"), [("begin_call", 4), ("answer_call", 5)])
def test_the_mailbox_kernels_are_sound(name, words):
    assert_sound(source.fixed_launch(name, *[0] * words).kernel)
