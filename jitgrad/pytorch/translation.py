"""From the graph of `torch.export` to steps. An op that the table lacks goes through PyTorch's decomposition of it."""

import functools
import inspect
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from jitgrad.errors import TraceError, error
from jitgrad.pytorch.operators import RETURNING_SELF, TABLE
from jitgrad.pytorch.steps import Graph, Result, Step
from jitgrad.pytorch.tensors import HALVES, numpy_dtype, rounded, to_numpy

# Keywords that change no value. The dtype of each result is in the graph.
_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype", "out", "implicit"}
_CASTS = {"to", "_to_copy", "type_as", "copy"}


def _place(node: Node) -> str:
    """The innermost module that made a node, and the innermost line of the model's own code."""
    modules = list(node.meta.get("nn_module_stack", {}).values())[1:]  # the first is the wrapper of the export
    path, kind = modules[-1] if modules else ("", "")
    module = f"in {path.removeprefix('model.') if '.' in path else 'the model'} ({kind.rpartition('.')[2]})"
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n *(.*)', node.meta.get("stack_trace") or "")[1:]
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return module + ("\n  at {}:{}: {}".format(*own[-1]) if own else "")


def _result(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_result, value))
    if isinstance(value, torch.Tensor):
        return Result(numpy_dtype(value.dtype), tuple(n if type(n) is int else None for n in value.shape))
    return None


def _is_view(node: Node) -> bool:
    """Whether an op's result has the memory of its first argument, which for some ops depends on strides."""
    value, first = node.meta.get("val"), node.args[0] if node.args else None
    value = value[0] if isinstance(value, list | tuple) and value else value
    source = first.meta.get("val") if isinstance(first, Node) else None
    if not (isinstance(value, torch.Tensor) and isinstance(source, torch.Tensor)):
        return False
    return value.untyped_storage() is source.untyped_storage()


def _names(op: Any) -> tuple[str, str]:
    """The name of the op, as its form that writes to nothing has it, and that of its overload."""
    if not isinstance(op, torch._ops.OpOverload):
        return f"python.{op.__name__}", ""
    name, overload = op.__name__.split(".")
    name = re.sub(r"^__i(and|or|xor|lshift|rshift)__$", r"__\1__", name)
    name = name if name.endswith("__") else name.removesuffix("_")
    return name if op.namespace == "aten" else f"{op.namespace}.{name}", overload


@functools.cache
def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function)


def _form(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The table's function for this call, if it has one that takes these arguments."""
    name, overload = _names(op)
    function = TABLE.get(f"{name}.{overload}") or TABLE.get(name)
    try:
        return function and _signature(function).bind_partial(*args, **kwargs) and function
    except TypeError:
        return None


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = torch._decomp.decomposition_table | torch.export.default_decompositions().materialize()
    return {op: table[op] for op in table if not {_names(op)[0], ".".join(_names(op))} & TABLE.keys()}


def _rounding(function: Any, half: torch.dtype, *args: Any, **options: Any) -> Any:
    return rounded(function(*args, **options), half)


def _arguments(node: Node, values: dict[Node, Any]) -> Any:
    return map_arg((node.args, node.kwargs), values.__getitem__)


def _decomposed(op: Any, node: Node) -> GraphModule | None:
    """The graph of one op in terms of others, as a function of the node's inputs."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = _arguments(node, dict(zip(inputs, values)))
        return op(*args, **kwargs)

    values = [x.meta["val"] for x in inputs]
    with node.graph.owning_module.meta["fake_mode"] as mode:
        parts = make_fx(call, _decompositions())(*values)
    parts.meta["fake_mode"] = mode
    return None if any(x.target is op for x in parts.graph.nodes) else parts


class _Translation:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: dict[Step, np.ndarray] = {}
        self.unsupported: dict[str, str] = {}  # the first place of each op

    def constant(self, tensor: torch.Tensor) -> Step:
        self.constants[step := Step("constant")] = to_numpy(tensor).copy()
        return step

    def inline(self, module: GraphModule, inputs: Sequence[Any], has_gradient: bool, place: str = "") -> Any:
        """Appends the steps of a graph, and returns what stands for its outputs."""
        found: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found[node] = value = operator.attrgetter(node.target)(module)
                if isinstance(value, GraphModule):
                    value.meta["fake_mode"] = module.meta["fake_mode"]
                else:
                    found[node] = self.constant(value)
            elif node.op == "call_function":
                found[node] = self._call(node, found, has_gradient, place or _place(node))
        return _arguments(module.graph.output_node(), found)[0][0]

    def _call(self, node: Node, found: dict[Node, Any], has_gradient: bool, place: str) -> Any:
        op: Any = node.target
        args, kwargs = _arguments(node, found)
        name, overload = _names(op)
        if op is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.inline(args[1], args[2:], args[0])
        if op is torch.ops.higher_order.wrap_with_autocast:
            return self.inline(args[4], args[5:], has_gradient)
        if op is operator.getitem and not isinstance(args[0], Step):
            return args[0][args[1]]
        is_writing = op.__name__.partition(".")[0] != name.rpartition(".")[2] and torch.Tag.inplace_view not in op.tags
        target = args[0] if is_writing else kwargs.get("out")
        base = args[0].base if op is operator.getitem else args[0] if not target and _is_view(node) else None
        if base and name in RETURNING_SELF:
            return base
        result, options = _result(node.meta.get("val")), {k: x for k, x in kwargs.items() if k not in _IGNORED}
        args = [numpy_dtype(x) if isinstance(x, torch.dtype) else x for x in args]
        if not (function := _form(op, args, options)):
            pure = getattr(getattr(torch.ops.aten, name, None), overload, None) if is_writing else op
            parts = _decomposed(pure, node) if isinstance(pure, torch._ops.OpOverload) else None
            earlier, self.unsupported = self.unsupported, {}
            value = parts and self.inline(parts, [found[x] for x in node.all_input_nodes], has_gradient, place)
            is_lacking, self.unsupported = parts is None or self.unsupported, earlier
            if is_lacking:
                self.unsupported.setdefault(str(op) if overload else op.__name__, place)
                return Step(name)
            if not is_writing:
                return value
            function, args, options = TABLE["clone"], [value], {}
        dtype = _signature(function).parameters.get("dtype")
        if dtype and dtype.kind is dtype.KEYWORD_ONLY:
            options["dtype"] = (result[0] if isinstance(result, list) else result).dtype
        if name in _CASTS and node.meta["val"].dtype in HALVES:
            function = functools.partial(_rounding, function, node.meta["val"].dtype)
        step = Step(name, function, args, options, result, place, has_gradient, base, target)
        if target and _root(target) in self.constants:
            self.unsupported.setdefault("a write to a tensor that is not a registered buffer", place)
        if not base:
            self.steps.append(step)
        return target or step


def _root(step: Step) -> Step:
    return _root(step.base) if step.base else step


def translate(program: torch.export.ExportedProgram, fake_mode: Any) -> Graph:
    """Raises if the graph has an op that cannot be written as array code."""
    translation, variables, arguments, inputs = _Translation(), {}, [], []
    for spec in program.graph_signature.input_specs:
        step, name = Step("input"), str(spec.target)
        if spec.kind is InputKind.USER_INPUT:
            arguments.append(step)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            variables[step] = name.removeprefix("model.")
        else:
            step = translation.constant(program.constants[name])
        inputs.append(step)
    program.graph_module.meta["fake_mode"] = fake_mode
    outputs = translation.inline(program.graph_module, inputs, has_gradient=True)
    if translation.unsupported:
        uses = "".join(f"\n{op}, {place}" for op, place in translation.unsupported.items())
        raise error(TraceError, f"from_torch does not support what this model uses:{uses}\nThe model was called")
    return Graph(variables, translation.constants, arguments, translation.steps, list(outputs))
