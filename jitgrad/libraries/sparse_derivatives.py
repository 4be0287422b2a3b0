"""`sparse_jacobian` and `sparse_hessian`. SciPy is imported when one is first traced."""

import functools
from collections.abc import Callable
from typing import Any

from jitgrad.autodiff.transforms import loss_and_aux, source_gradients, with_sources
from jitgrad.autodiff.wrapping import require_function, transform
from jitgrad.compiled import jit
from jitgrad.errors import error
from jitgrad.follow import followed
from jitgrad.graph import build
from jitgrad.graph.node import describe
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import scoped
from jitgrad.trace.inputs import is_array

Function = Callable[..., Any]


@transform
def _derivative(function: Function, is_second: bool) -> Function:
    @scoped
    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        from jitgrad.libraries.sparse.compression import jacobian

        arguments = with_sources(args, (0,))[0]
        if not isinstance(arguments[0], Array):
            raise error(TypeError, "a sparse derivative is taken for one array: join the parameters with jg.ravel")
        x = arguments[0].node
        output = followed(function)(*arguments, **kwargs)
        if not (is_array(output) or isinstance(output, list | tuple | float)):
            raise error(TypeError, f"the function must return one array, not {type(output).__name__}")
        y = lift(loss_and_aux(output, has_aux=False)[0] if is_second else output)
        for node in x, y:
            if node.dtype.kind != "f":
                raise error(TypeError, f"a sparse derivative needs real floats, not {describe(node.shape, node.dtype)}")
        return jacobian(source_gradients(y, None, [x], {})[0] or build.zeros(x), x, y) if is_second else jacobian(y, x)

    return differentiated


def sparse_jacobian(function: Function, backend: str = "cpu") -> Function:
    """Returns a compiled function that gives the Jacobian of `function(x, *args)` by `x`, as a SciPy `csr_array`.

    Its shape is `(output.size, x.size)`. Its pattern is found from the graph, and holds for every `x`. This is the
    signature of `jac` in `scipy.optimize.least_squares` and `NonlinearConstraint`.
    """
    require_function(function, "sparse_jacobian")
    return jit(_derivative(function, is_second=False), backend)


def sparse_hessian(function: Function, backend: str = "cpu") -> Function:
    """As `sparse_jacobian`, for the Hessian of a scalar function. It serves as `hess` for `trust-constr`."""
    require_function(function, "sparse_hessian")
    return jit(_derivative(function, is_second=True), backend)
