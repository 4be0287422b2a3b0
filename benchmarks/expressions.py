"""Single features, each one expression that every library evaluates.

In an expression `xp` is the library's NumPy-like module. The other functions are those of `NAMES` in the library's
`_features` module.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from benchmarks.derivatives import Derivative

COMPILERS = ("jitgrad", "jitgrad-numpy", "torch", "jax")
WHOLE_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Draw:
    """A random array: normal, whole numbers `below` a bound, or `definite` matrices."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    below: int = 0
    definite: bool = False

    def array(self, random: np.random.Generator) -> np.ndarray:
        if self.below:
            return random.integers(self.below, size=self.shape).astype(self.dtype)
        x = random.standard_normal(self.shape, self.dtype)
        return x @ x.mT / self.shape[-1] + np.eye(self.shape[-1], dtype=self.dtype) if self.definite else x


@dataclass(frozen=True)
class Feature:
    expression: str
    inputs: dict[str, Draw]
    frameworks: tuple[str, ...] = (*COMPILERS, "numpy")
    compiled: bool = True

    kind: ClassVar = "features"
    read: ClassVar = tuple
    checked_calls: ClassVar = 1
    fewest_timed_calls: ClassVar = 3
    tolerance: ClassVar = 1e-3
    settling_seconds: ClassVar = 0.0
    difference: ClassVar = Derivative.difference

    def function(self, names: dict, finish: Callable = lambda result: result) -> Callable:
        """A function of the inputs that returns a list of results."""
        source = f"lambda {', '.join(self.inputs)}: [finish(result) for result in [{self.expression}]]"
        return eval(source, names | {"finish": finish})

    def batches(self) -> list[list[np.ndarray]]:
        random = np.random.default_rng(0)
        return [[draw.array(random) for draw in self.inputs.values()]]

    def results(self, outputs: list) -> list[np.ndarray]:
        """Of a large result, elements at an odd spacing."""
        arrays = [np.asarray(result).ravel() for result in outputs[0]]
        return [array[:: array.size // WHOLE_SAMPLE | 1].astype(np.float64) for array in arrays]


def plain(expression: str, **inputs: Draw | tuple[int, ...]) -> Feature:
    """A shape stands for a float32 array."""
    return Feature(expression, {name: x if isinstance(x, Draw) else Draw(x) for name, x in inputs.items()})


def beyond_numpy(expression: str, **inputs: Draw | tuple[int, ...]) -> Feature:
    return replace(plain(expression, **inputs), frameworks=COMPILERS)


def eager(expression: str, others: str, **inputs: Draw | tuple[int, ...]) -> Feature:
    return replace(plain(expression, **inputs), frameworks=("jitgrad", *others.split()), compiled=False)


def doubles(*shape: int, definite: bool = False) -> Draw:
    return Draw(shape, "float64", definite=definite)


def integers(below: int, *shape: int, dtype: str = "int64") -> Draw:
    return Draw(shape, dtype, below)


def products(rows: int, depth: int, columns: int, *batch: int, dtype: str = "float32") -> Feature:
    """A matmul and its two gradients."""
    shapes = {"a": (rows, depth), "b": (depth, columns), "g": (rows, columns)}
    return plain("a @ b, g @ b.mT, a.mT @ g", **{name: Draw((*batch, *x), dtype) for name, x in shapes.items()})


def convolution(x: tuple[int, ...], w: tuple[int, ...], stride: int = 1, groups: int = 1) -> Feature:
    loss = f"lambda x, w: (conv2d(x, w, {stride}, {w[-1] // 2}, {groups}) ** 2).sum()"
    return beyond_numpy(f"*grad({loss}, (0, 1))(x, w)", x=x, w=w)


CHAIN, ARITHMETIC = "xp.tanh(x) * xp.exp(-y * y) + x / (1 + abs(y))", "x * y + 2 * x - y"
SOFTMAX_GRADIENT = "*grad(lambda x: (softmax(x) * g).sum(), (0,))(x)"
ATTENTION_GRADIENT = "*grad(lambda q, k, v: (attention(q, k, v, True) ** 2).sum(), (0, 1, 2))(q, k, v)"
NETWORK = "xp.tanh(xp.tanh(x @ a) @ b) @ c"
SMALL, LARGE, TALL, LONG = (32, 100), (2000, 1000), (300_000, 6), (1_000_000,)

FEATURES = {
    "chain_small": plain(CHAIN, x=SMALL, y=SMALL),
    "chain_large": plain(CHAIN, x=LARGE, y=LARGE),
    "chain_float64": plain(CHAIN, x=doubles(*LONG), y=doubles(*LONG)),
    "chain_narrow": plain("xp.tanh(x * w + b)", x=TALL, w=(6,), b=(6,)),
    "chain_huge": plain(ARITHMETIC, x=(10_000_000,), y=(10_000_000,)),
    "chain_int32": plain("x * y + x // 7 - y % 5", **dict.fromkeys("xy", integers(999, *LONG, dtype="int32"))),
    "sum_small": plain("x.sum(0), x.sum(1), x.sum()", x=SMALL),
    "sum_all": plain("x.sum()", x=LARGE),
    "sum_rows": plain("x.sum(1)", x=LARGE),
    "sum_columns": plain("x.sum(0)", x=LARGE),
    "sum_middle": plain("x.sum(1)", x=doubles(100, 300, 37)),
    "sum_narrow_rows": plain("x.sum(1)", x=TALL),
    "sum_narrow_columns": plain("x.sum(0)", x=TALL),
    "sum_int64": plain("x.sum(1)", x=integers(999, 1000, 1000)),
    "max_rows": plain("xp.amax(x, axis=1)", x=LARGE),
    "max_columns": plain("xp.amax(x, axis=0)", x=LARGE),
    "argmax_small": plain("x.argmax(1)", x=SMALL),
    "argmax_all": plain("x.argmax()", x=LARGE),
    "argmax_rows": plain("x.argmax(1)", x=LARGE),
    "argmax_columns": plain("x.argmax(0)", x=LARGE),
    "softmax_small": plain("softmax(x)", x=SMALL),
    "softmax_large": plain("softmax(x)", x=LARGE),
    "softmax_long_rows": plain("softmax(x)", x=(32, 50_257)),
    "softmax_gradient_small": beyond_numpy(SOFTMAX_GRADIENT, x=SMALL, g=SMALL),
    "softmax_gradient_large": beyond_numpy(SOFTMAX_GRADIENT, x=LARGE, g=LARGE),
    "matmul_small": products(32, 64, 48),
    "matmul_square": products(700, 700, 700),
    "matmul_float64": products(500, 500, 500, dtype="float64"),
    "matmul_thin": products(4, 1500, 1500),
    "matmul_tall": products(50_000, 30, 20),
    "matmul_batched": products(64, 64, 64, 48),
    "matmul_batched_tiny": products(3, 3, 3, 20_000),
    "matmul_vector": plain("a @ x, x @ a", a=(1500, 1500), x=(1500,)),
    "transpose_small": plain("x.T", x=SMALL),
    "transpose_large": plain("x.T", x=LARGE),
    "transpose_channels": plain("xp.moveaxis(x, -1, 1)", x=(16, 200, 200, 3)),
    "gather_small": plain("x[i]", x=SMALL, i=integers(32, 50)),
    "gather_elements": plain("x[i]", x=(100_000,), i=integers(100_000, *LONG)),
    "gather_rows": plain("x[i]", x=(20_000, 128), i=integers(20_000, 8192)),
    "scatter_small": plain("add_at(x, i, v)", x=(100,), i=integers(100, 1000), v=(1000,)),
    "scatter_elements": plain("add_at(x, i, v)", x=(10_000,), i=integers(10_000, *LONG), v=LONG),
    "scatter_rows": plain("add_at(x, i, v)", x=(5000, 128), i=integers(5000, 8192), v=(8192, 128)),
    "cumsum_small": plain("x.cumsum(1)", x=SMALL),
    "cumsum_long": plain("x.cumsum(0)", x=doubles(*LONG)),
    "cumsum_rows": plain("x.cumsum(1)", x=LARGE),
    "cumsum_columns": plain("x.cumsum(0)", x=LARGE),
    "sort_small": plain("sort(x)", x=SMALL),
    "sort_long": plain("sort(x)", x=(200_000,)),
    "sort_rows": plain("sort(x)", x=doubles(200, 1000)),
    "argsort_small": plain("xp.argsort(x, stable=True)", x=SMALL),
    "argsort_long": plain("xp.argsort(x, stable=True)", x=(200_000,)),
    "argsort_int64": plain("xp.argsort(x, stable=True)", x=integers(1000, 200_000)),
    "einsum_bilinear": plain("einsum('bi,ijk,bj->bk', x, w, y)", x=(256, 40), w=(40, 50, 30), y=(256, 50)),
    "einsum_heads": plain("einsum('bqhd,bkhd->bhqk', q, k)", q=(8, 100, 6, 32), k=(8, 100, 6, 32)),
    "linalg_solve_small": plain("xp.linalg.solve(a, b)", a=doubles(20, 20, definite=True), b=doubles(20)),
    "linalg_solve_large": plain("xp.linalg.solve(a, b)", a=doubles(600, 600, definite=True), b=doubles(600, 10)),
    "linalg_cholesky": plain("xp.linalg.cholesky(a)", a=doubles(600, 600, definite=True)),
    "linalg_inv_batched": plain("xp.linalg.inv(a)", a=doubles(5000, 4, 4, definite=True)),
    "linalg_eigvalsh": plain("xp.linalg.eigvalsh(a)", a=doubles(200, 200, definite=True)),
    "convolve_short": plain("convolve(x, w)", x=doubles(200_000), w=doubles(5)),
    "convolve_long": plain("convolve(x, w)", x=doubles(50_000), w=doubles(301)),
    "conv_depthwise": convolution((16, 64, 28, 28), (64, 1, 3, 3), groups=64),
    "conv_strided": convolution((16, 32, 28, 28), (64, 32, 3, 3), stride=2),
    "attention_long": beyond_numpy("attention(q, k, v, True)", **dict.fromkeys("qkv", (1, 4, 2048, 64))),
    "attention_gradient": beyond_numpy(ATTENTION_GRADIENT, **dict.fromkeys("qkv", (1, 4, 1024, 64))),
    "attention_one_query": beyond_numpy(
        "attention(q, k, v, False)", q=(1, 12, 1, 64), **dict.fromkeys("kv", (1, 12, 1000, 64))
    ),
    "vmap_gradients": beyond_numpy(
        "*vmap(lambda x: grad(lambda w: xp.tanh(x @ w).sum(), (0,))(w))(x)", x=(256, 50), w=(50, 40)
    ),
    "inference_batch_1": plain(NETWORK, x=(1, 784), a=(784, 256), b=(256, 128), c=(128, 10)),
    "fit_epoch": eager("fit(x, y, 100)", "torch", x=(60_000, 100), y=integers(10, 60_000)),
    "tape_network": eager(
        f"*grad(lambda a, b, c: ({NETWORK}).sum(), (0, 1, 2))(a, b, c)",
        "torch autograd",
        **{"x": (32, 16), "a": (16, 64), "b": (64, 64), "c": (64, 1)},
    ),
    "tape_shapes": eager(
        "*grad(lambda x: xp.amax(xp.concatenate([x[1:], x.T.reshape(-1, 100)]).cumsum(1), axis=0).sum(), (0,))(x)",
        "torch autograd",
        x=SMALL,
    ),
    "save_and_load": eager("*stored(a, b)", "torch numpy", a=LARGE, b=LONG),
}
