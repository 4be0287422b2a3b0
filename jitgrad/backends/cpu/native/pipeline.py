"""Takes a function of int64 arguments through Numba, only as far as LLVM's IR.

`njit` optimises each function three times and makes machine code of it, and does that again in each of its callers.
Here a kernel is optimised once, with all that it calls, by `compiler`. Numba's support for arrays, strings and
containers takes longer to load than most kernels to compile, so these contexts know only numbers, tuples and ranges.
"""

import functools
import importlib
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils, compiler, cpu, imputils, typed_passes, typing, untyped_passes
from numba.core.compiler_machinery import LoweringPass, PassManager, register_pass
from numba.core.funcdesc import PythonFunctionDescriptor
from numba.core.lowering import Lower
from numba.core.typing import mathdecl, npydecl, templates
from numba.cpython import builtins, mathimpl


class Lowered(NamedTuple):
    """A function that follows Numba's calling convention."""

    descriptor: Any
    signature: Any
    modules: dict[str, None]  # the text of its own, and of all that it calls


class _Library:
    """Takes the place of Numba's library of code, and only collects."""

    def __init__(self, codegen: Any) -> None:
        self.codegen, self.create_ir_module = codegen, codegen._create_empty_module
        self.modules: dict[str, None] = {}

    def add_ir_module(self, module: Any) -> None:
        self.modules[cgutils.normalize_ir_text(str(module))] = None

    def add_linking_library(self, library: Any) -> None:
        self.modules[str(library._get_module_for_linking())] = None


_declarations, _definitions = templates.Registry(), imputils.Registry("jitgrad")


def _is_overload(template: Any) -> bool:
    return hasattr(template, "_overload_func")


class _TypingContext(typing.Context):
    """It has no `@overload`s, since one alone would load all of Numba's own contexts, and `scipy.linalg` with them."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("builtins", "collections"):
            importlib.import_module(f"numba.core.typing.{name}")
        plain, builtin = templates.Registry(), templates.builtin_registry
        plain.functions = [x for x in builtin.functions if not _is_overload(x)]
        plain.attributes = [x for x in builtin.attributes if not _is_overload(x)]
        plain.globals = [x for x in builtin.globals if not any(map(_is_overload, getattr(x[1], "templates", ())))]
        plain.globals += [x for x in npydecl.registry.globals if isinstance(x[1], types.NumberClass)]
        self.install_registry(plain)
        self.install_registry(mathdecl.registry)

    def refresh(self) -> None:
        self.install_registry(_declarations)


@_definitions.lower(operator.contains, types.UniTuple(types.int64, 2), types.int64)
def _is_either(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.or_(*(builder.icmp_signed("==", x, args[1]) for x in cgutils.unpack_tuple(builder, args[0])))


class _TargetContext(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        for name in ("iterators", "numbers", "rangeobj", "tupleobj"):
            importlib.import_module(f"numba.cpython.{name}")
        self.install_registry(mathimpl.registry)
        self.install_registry(_definitions)

    def post_lowering(self, module: Any, library: Any) -> None:
        """No kernel needs Numba's runtime."""


@functools.cache
def _target_context() -> Any:
    return _TargetContext(_TypingContext())


def intrinsic(typed: Callable[..., Any], generate: Callable[..., Any]) -> Any:
    """A function for native code: `typed` gives its signature from the arguments' types, and `generate` emits a call.

    Numba's decorator of this name loads all of its own contexts.
    """

    def function(*args: Any) -> None:
        raise TypeError("only native code can call an intrinsic")

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, args: Any, keywords: Any) -> Any:
            return typed(*args)

    _declarations.register_global(function, types.Function(Template))
    _definitions.lower(function, types.VarArg(types.Any))(generate)
    return function


def _extreme(comparison: Callable[[Any, Any], Any]) -> Any:
    def typed(*args: Any) -> Any:
        common = _target_context().typing_context.unify_types(*map(types.unliteral, args))
        return common(*[common] * len(args))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builtins.do_minmax(context, builder, signature.args, args, comparison)

    return intrinsic(typed, generate)


_BUILTINS = {"min": _extreme(operator.lt), "max": _extreme(operator.gt), "int": np.int64}  # Numba's are overloads


@register_pass(mutates_CFG=False, analysis_only=True)
class _Lowering(LoweringPass):
    _name = "jitgrad_lowering"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        context, library = state.targetctx, _Library(state.targetctx.codegen())
        typed = state.func_ir, state.typemap, state.return_type, state.calltypes
        descriptor = PythonFunctionDescriptor.from_specialized_function(
            *typed, mangler=context.mangler, inline=False, noalias=False, abi_tags=[]
        )
        with context.push_code_library(library):
            Lower(context, library, descriptor, state.func_ir, metadata=state.metadata).lower()
        state.cr = Lowered(descriptor, state.return_type(*state.args), library.modules)
        return False


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("jitgrad")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            _Lowering,
        ):
            manager.add_pass(step)
        manager.finalize()
        return [manager]


def lowered(function: Any) -> Lowered:
    flags, context = compiler.Flags(), _target_context()
    flags.error_model, flags.nrt, flags.enable_ssa = "numpy", False, True
    copy = FunctionType(function.__code__, function.__globals__ | _BUILTINS, closure=function.__closure__)
    arguments = (types.int64,) * function.__code__.co_argcount
    return _Compiler(context.typing_context, context, None, arguments, None, flags, {}).compile_extra(copy)


def native(function: Callable[..., Any]) -> Any:
    """A function of int64 arguments, for native callers only. It is compiled when the first of them is."""
    callee = functools.cache(functools.partial(lowered, function))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        descriptor, _, modules = callee()
        context.active_code_library.modules |= modules
        return context.call_internal_no_propagate(builder, descriptor, signature, args)[1]

    return intrinsic(lambda *args: callee().signature, generate)
