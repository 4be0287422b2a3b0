"""Finds the source of a function, and makes sure that it is still the source of the code that runs."""

import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import linecache
import re
import warnings
from collections.abc import Container, Iterator
from types import CodeType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUTURE = __future__.annotations.compiler_flag
_ENCLOSING = "<enclosing>"
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_HEADS = ("def ", "async def ", "class ", "@")
_IMPORT = re.compile(r"\n(?:from \S+ )?import( \([^)]*| [^\n#]*)")
_KIND = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_NAMING = {*dis.hasname, *dis.hasconst, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_CALCULATING = {"BINARY_OP", "LOAD_SMALL_INT", "CONTAINS_OP", "IS_OP", "UNARY_NEGATIVE", "UNARY_INVERT"}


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
            if name == _ENCLOSING and hasattr(statements[0], "name"):  # which keeps it out of qualified names
                template.body.insert(0, ast.Global([statements[0].name]))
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
        flags = code.co_flags | original.co_flags & inspect.CO_ITERABLE_COROUTINE  # which a decorator sets
        return code.replace(co_qualname=original.co_qualname, co_flags=flags)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _first_line(node: Any) -> int:
    return int(min(x.lineno for x in [node, *getattr(node, "decorator_list", ())]))


def _definitions(tree: ast.Module, line: int) -> Iterator[tuple[Definition, tuple[ast.AST, ...]]]:
    """The functions whose code starts at a line, each with the definitions that it is in."""
    pending: list[tuple[Any, tuple[ast.AST, ...]]] = [(tree, ())]
    for node, around in pending:
        if isinstance(node, Definition) and _first_line(node) == line:
            yield node, around
        body = set(map(id, node.body)) if isinstance(node, _NAMED) else ()
        for child in ast.iter_child_nodes(node):
            if not hasattr(child, "lineno") or _first_line(child) <= line <= getattr(child, "end_lineno", line):
                pending.append((child, (*around, node) if id(child) in body else around))


def _imported(tree: ast.Module) -> tuple[str, ...]:
    pending: list[ast.AST] = [tree]
    for node in pending:
        pending += [x for x in ast.iter_child_nodes(node) if not isinstance(x, (*_NAMED, ast.expr))]
    return tuple(x.asname or x.name.partition(".")[0] for x in pending if isinstance(x, ast.alias) and x.name != "*")


def _readings(lines: list[str], code: CodeType) -> Iterator[tuple[ast.Module, tuple[str, ...]]]:
    """Trees that may hold a function, each with the names that may have been imports when it was compiled.

    A long file takes long to parse, so the first is a guess from the text: the outermost definition around it.
    """
    last = max(line or 0 for *_, line in code.co_lines())
    heads = (i for i in reversed(range(min(code.co_firstlineno, len(lines)))) if lines[i].startswith(_HEADS))
    start, stop = next(heads, 0), next((i for i in range(last, len(lines)) if lines[i].startswith(_HEADS)), None)
    imports = "".join(_IMPORT.findall("".join(["\n", *lines])))
    yield _parsed("\n" * start + "".join(lines[start:stop])), tuple(set(re.findall(r"[^\W\d]\w*", imports)))
    tree = _parsed("".join(lines))
    yield tree, _imported(tree)
    yield tree, ()  # a notebook compiles each statement of a cell by itself


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [
        _essence(x) if isinstance(x, CodeType) else sorted(map(repr, x)) if type(x) is frozenset else repr(x)
        for x in code.co_consts
    ]
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _KIND
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_exceptiontable, constants, signature, names


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def spelling(code: CodeType, lines: Container[Any]) -> set[tuple[Any, ...]]:
    """The names, constants and operators that the code has on some lines, each with its place."""
    steps = (x for each in _codes(code) for x in dis.get_instructions(each) if x.positions and x.positions[0] in lines)
    spelled = (x for x in steps if x.opcode in _NAMING or x.opname in _CALCULATING)
    return {
        (x.positions, x.argval if type(x.argval) is frozenset else repr(x.argval))
        for x in spelled
        if not isinstance(x.argval, CodeType | None)
    }


def _agrees(source: Source, code: CodeType, expected: tuple[object, ...]) -> bool:
    """pytest compiles `assert` statements in its own way, so in its modules the other lines are compared."""
    fresh = source.compiled(code)
    if not any("@pytest_ar" in x.co_names for x in _codes(code)):
        return _essence(fresh) == expected
    asserts = (x for x in ast.walk(source.definition) if isinstance(x, ast.Assert))
    lines = {x or 0 for each in (*_codes(code), *_codes(fresh)) for *_, x in each.co_lines()} - {0, code.co_firstlineno}
    lines -= {line for x in asserts for line in range(x.lineno, (x.end_lineno or 0) + 1)}
    return fresh.co_freevars == code.co_freevars and spelling(fresh, lines) == spelling(code, lines)


def source_of(code: CodeType, module: dict[str, object]) -> Source | None:
    """None if there is no source, or if the file has been edited since the function was defined."""
    expected, lines = _essence(code), None
    for _ in range(2):  # the lines that Python has kept may be older than the code
        if lines is (lines := linecache.getlines(code.co_filename, module)):
            break
        for tree, imported in _readings(lines, code):
            for definition, around in _definitions(tree, code.co_firstlineno):
                source = Source(definition, around, imported)
                # `nonlocal` is an error for a variable that the running code does not have.
                with contextlib.suppress(SyntaxError):
                    is_named = getattr(definition, "name", "<lambda>") == code.co_name
                    if is_named and _agrees(source, code, expected):
                        return source
        linecache.checkcache(code.co_filename)
    return None
