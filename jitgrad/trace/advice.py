"""The errors for what a graph cannot express, each with the way to write it instead."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error, frame_package, in_library

_UNFOLLOWED = "this code is not followed, as it has no source or a library calls it: call it yourself, from a file"
PLAIN_TARGET = f"a plain NumPy array cannot take a traced value here: {_UNFOLLOWED}"

_CALL_BACK = (
    "call it on plain arrays with jg.callback(function, like, *args), and give that a gradient with jg.custom_gradient"
)
_NO_MEMORY = "a traced array has no memory of its own, so do this before the call or after it"
# Functions whose result has a shape that depends on the values.
DATA_DEPENDENT = dict.fromkeys(("intersect1d", "setdiff1d", "setxor1d"), "select from np.unique(x) with np.isin")
REWRITES = {
    "piecewise": "its functions have to work element by element: write np.select(conditions, values)",
}
_BY_METHOD = {
    "accumulate": "write the recurrence as a loop",
    "reduceat": "that of np.add, np.maximum and np.minimum is",
    "at": "that of np.add, np.subtract, np.maximum and np.minimum is; for distinct indices write x[i] = f(x[i], v)",
}
_BY_KEYWORD = {
    "out": "assign the result, as in y[...] = f(x)",
    "where": "choose the values first, with np.where",
    "dim": "write axis=",
    "keepdim": "write keepdims=",
}
# The attributes that traced arrays lack, and that NumPy's, PyTorch's or JAX's have.
ABSENT = {
    **dict.fromkeys(("base", "byteswap", "ctypes", "flags", "strides", "tobytes", "tofile"), _NO_MEMORY),
    "flat": "write x.ravel()",
    "resize": "write x = x.reshape(shape), or np.pad",
    **dict.fromkeys(("backward", "grad"), "get gradients from jg.grad(f), or train with optimizer.minimize(loss)"),
    **dict.fromkeys(("to", "cpu", "cuda"), 'choose a device with backend="cuda" when compiling, a dtype with .astype'),
    **dict.fromkeys(("float", "double", "long"), "write x.astype(np.float32), or another dtype"),
    **dict.fromkeys(("view", "contiguous"), "write x.reshape(shape), which takes any layout, or x.astype(dtype)"),
    **dict.fromkeys(("copy_", "zero_", "fill_", "add_", "sub_", "mul_"), "change a Variable with .assign(x), += or -="),
    **{name: f"write np.{name}(x)" for name in ("exp", "log", "sqrt", "abs", "tanh", "square")},
    **{name: f"write nn.{name}(x)" for name in ("relu", "sigmoid", "softmax", "log_softmax")},
    "topk": "write nn.topk(x, k)",
    "detach": "write jg.stop_gradient(x)",
    "data": "read a Variable with .numpy() and change it with .assign(x); cut a gradient with jg.stop_gradient(x)",
    "clone": "write x.copy()",
    "permute": "write x.transpose(axes)",
    "t": "write x.T",
    "unsqueeze": "write np.expand_dims(x, axis), or x[:, None]",
    "expand": "write np.broadcast_to(x, shape)",
    "dim": "write x.ndim",
    "numel": "write x.size",
    "chunk": "write np.split(x, count, axis)",
    **dict.fromkeys(("assign_add", "assign_sub"), "change a Variable with += or -="),
    "pow": "write x ** y",
    "clamp": "write x.clip(low, high)",
    "norm": "write np.linalg.norm(x)",
    "gather": "write np.take_along_axis(x, index, axis)",
    "masked_fill": "write np.where(mask, value, x)",
    "at": "write y = x.copy(), and then y[i] = value, or np.add.at(y, i, value)",
}


def name_of(function: Callable[..., Any]) -> str:
    """The name under `np.`, such as "sum", "linalg.norm" or "add.at"."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{owner.__name__}.{function.__name__}"
    module = getattr(function, "__module__", None) or ""
    return f"{module[len('numpy.') :]}.{function.__name__}" if module.startswith("numpy.") else function.__name__


def conversion(use: str) -> tuple[str, str]:
    """What is turning a traced array into a plain value, and what to write instead."""
    frame: FrameType | None = sys._getframe(1)
    name, is_followed = None, False
    while frame and (in_library(frame) or frame_package(frame) in sys.stdlib_module_names):  # out to the user's call
        module = frame.f_globals["__name__"]
        is_followed = module.startswith("jitgrad")
        if not module.startswith("jitgrad"):
            name = f"{module.partition('._')[0]}.{frame.f_code.co_qualname}"
        elif module == "jitgrad.follow.calls" and callable(function := frame.f_locals.get("function")):
            name = _full_name(function)
        frame = frame.f_back
    if name is None:
        return use, _UNFOLLOWED
    if name.startswith("pandas"):
        return name, "convert the table first with .to_numpy()"
    if not is_followed:
        return name, f"{_UNFOLLOWED}; or {_CALL_BACK}"
    return name, f"it is not supported on traced arrays, so {_CALL_BACK}"


def _full_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    source = function if owner is None or isinstance(owner, ModuleType) else type(owner)
    module = str(getattr(source, "__module__", None) or type(source).__module__).partition("._")[0].lstrip("_")
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
    return name if module == "builtins" else f"{module}.{name}"


def is_explained(function: Callable[..., Any]) -> bool:
    """Whether it is known not to work on traced arrays."""
    return name_of(function) in DATA_DEPENDENT or name_of(function) in REWRITES


def unsupported(function: Callable[..., Any]) -> TraceError:
    name = name_of(function)
    if name in DATA_DEPENDENT:
        return error(TraceError, f"{name} has a shape that depends on data: {DATA_DEPENDENT[name]}")
    rewrite = REWRITES.get(name) or _BY_METHOD.get(function.__name__)
    advice = f"{rewrite}; or {_CALL_BACK}" if rewrite else _CALL_BACK
    return error(TraceError, f"{name} is not supported on traced arrays: {advice}")


def mismatched(
    original: Callable[..., Any], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> TraceError | None:
    """The error for arguments that the traced form of a function does not take, if there are any."""
    for x in args:
        if not hasattr(x, "__array__") and (hasattr(x, "__array_priority__") or hasattr(x, "__array_ufunc__")):
            return error(TraceError, f"a {type(x).__name__} cannot meet a traced array: make it a NumPy array first")
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as mismatch:
        keyword = next((name for name in kwargs if name not in signature.parameters), "")
        advice = _BY_KEYWORD.get(keyword, f"it takes {', '.join(signature.parameters)}")
        return error(TraceError, f"{name_of(original)} on a traced array: {mismatch}: {advice}")
    return None
