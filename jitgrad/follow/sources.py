"""Finds the source of a function, and makes sure that it is still the source of the code that runs."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from types import CodeType
from typing import NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUTURE = __future__.annotations.compiler_flag
_ENCLOSING = "<enclosing>"


class Source(NamedTuple):
    """A function's definition, and what the compiler has to know of its surroundings."""

    definition: Definition
    around: tuple[ast.AST, ...]  # the functions and classes that it is in, outermost first
    imported: tuple[str, ...]  # the module's names for imports, whose attributes are called by other instructions

    @property
    def class_name(self) -> str:
        """That of the class that private names are mangled for."""
        return next((x.name for x in reversed(self.around) if isinstance(x, ast.ClassDef)), "")

    def compiled(self, original: CodeType, body: ast.expr | list[ast.stmt] | None = None) -> CodeType:
        """Its code, with another body if one is given. Nothing is run."""
        definition = copy.copy(self.definition)
        definition.body = definition.body if body is None else body
        statements: list[ast.stmt] = [ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition]
        free = [name for name in original.co_freevars if name != "__class__" or not self.class_name]
        around = [(x.name, isinstance(x, ast.ClassDef)) for x in self.around if hasattr(x, "name")]
        if free and all(is_class for _, is_class in around):
            around.insert(0, (_ENCLOSING, False))
        for name, is_class in reversed(around):
            template = ast.parse("class _: ..." if is_class else "def _(): ...").body[0]
            assert isinstance(template, ast.ClassDef | ast.FunctionDef)
            template.name, template.body = name, list(statements)
            if isinstance(template, ast.FunctionDef):
                template.args.args, free = list(map(ast.arg, free)), []
            statements = [template]
        imports = [ast.Import([ast.alias(name) for name in self.imported])] if self.imported else []
        module = ast.fix_missing_locations(ast.Module([*imports, *statements], []))
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # the import has given them
            code = compile(module, original.co_filename, "exec", original.co_flags & _FUTURE, dont_inherit=True)
        depth = len(around) + 1
        while depth:  # its own code comes after that of any lambda among its defaults
            code = [x for x in code.co_consts if isinstance(x, CodeType)][-1]
            depth -= not code.co_name.startswith("<generic parameters")
        return code.replace(co_qualname=original.co_qualname)


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[int, list[Source]]:
    """The functions in a file, by the line at which their code starts."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(ast.parse(text), ())]
    except (SyntaxError, ValueError):
        return {}
    found, imported = [], []
    for node, around in pending:
        if isinstance(node, ast.alias) and not around and node.name != "*":
            imported.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, Definition):
            found.append((node, around))
        inside = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and set(map(id, node.body))
        pending += [(x, (*around, node) if inside and id(x) in inside else around) for x in ast.iter_child_nodes(node)]
    definitions: dict[int, list[Source]] = {}
    for node, around in found:
        first = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
        definitions.setdefault(first, []).append(Source(node, around, tuple(imported)))
    return definitions


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [
        _essence(x) if isinstance(x, CodeType) else x if type(x) is frozenset else repr(x) for x in code.co_consts
    ]
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars


def source_of(code: CodeType, module: dict[str, object]) -> Source | None:
    """None if there is no source, or if the file has been edited since the function was defined."""
    for _ in range(2):
        for source in _definitions("".join(linecache.getlines(code.co_filename, module))).get(code.co_firstlineno, ()):
            if getattr(source.definition, "name", "<lambda>") == code.co_name:
                # A notebook compiles each statement of a cell by itself.
                for each in (source, source._replace(imported=())):
                    try:
                        if _essence(each.compiled(code)) == _essence(code):
                            return each
                    except SyntaxError:  # as for `nonlocal` of a variable that the running code does not have
                        break
        linecache.checkcache(code.co_filename)
    return None
