"""The columns of the tables, and for each library a module for each kind of workload that it takes part in.

A module has builders `(workload, device) -> call`. Only the process that times a framework imports its modules.

In a `_steps` module, `call(x, y)` trains on one batch and returns the loss before the update, as anything that `float`
accepts, and `place(array, device)` puts a batch where the call expects it before the clock starts. A `_networks`
module holds the forward passes that its `_steps` module trains.

In a `_derivatives` module, `call(*inputs)` takes NumPy arrays and returns them, in nested tuples or lists. In an
`_arguments` module, `call(x)` takes an array or a nest, and returns its gradient as NumPy arrays in the same nest.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    package: str
    builder: str = "build"
    devices: tuple[str, ...] = ("cpu", "cuda")

    def module(self, kind: str) -> str:
        return f"{__name__}.{self.package}_{kind}"

    @property
    def function(self) -> str:
        """Its name in a module of `programs`, such as `torch` or `torch_compiled`."""
        return self.package + self.builder.removeprefix("build")

    @property
    def is_peer(self) -> bool:
        return self.package not in ("jitgrad", "numpy")


FRAMEWORKS = {
    "jitgrad": Framework("jitgrad"),
    "jitgrad-numpy": Framework("jitgrad", "build_reference", ("cpu",)),
    "jitgrad-grad": Framework("jitgrad", "build_eager", ("cpu",)),
    "jitgrad-tape": Framework("jitgrad", "build_taped", ("cpu",)),
    "numpy": Framework("numpy", devices=("cpu",)),
    "autograd": Framework("autograd", devices=("cpu",)),
    "torch": Framework("torch"),
    "torch-compile": Framework("torch", "build_compiled"),
    "torch-graph": Framework("torch", "build_captured", ("cuda",)),
    "jax": Framework("jax"),
    "casadi": Framework("casadi", devices=("cpu",)),
    "drjit": Framework("drjit", devices=("cpu",)),
    "pytensor": Framework("pytensor", devices=("cpu",)),
}
