"""Rewrites a function's calls, operators, reads and writes as calls of hooks.

Everything stays in the function's own frame and at its own line, so `super()`, tracebacks and debuggers work as before.
A function or class that is defined inside is left as it is, and gets its own twin if it is called.
"""

import ast
import copy
from collections.abc import Iterator
from types import CodeType
from typing import Any, TypeVar

from jitgrad.follow.sources import Source

Syntax = TypeVar("Syntax", bound=ast.AST)
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

HOOKS = "<jitgrad's hooks>"  # a constant that the module of hooks replaces

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
# The hook of each operator.
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not_"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Is: "is_", ast.IsNot: "is_not", ast.In: "is_in", ast.NotIn: "is_not_in"},
}


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run in the same frame as the roots, or in that of a comprehension."""
    pending = list(roots)
    for node in pending:
        yield node
        body = getattr(node, "body", None) if isinstance(node, _SCOPES) else None
        inner = set(map(id, body)) if isinstance(body, list) else {id(body)}
        pending += [x for x in ast.iter_child_nodes(node) if id(x) not in inner]


def stored_names(*roots: ast.AST) -> set[str]:
    return {x.id for x in own_nodes(*roots) if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}


def bound_names(*roots: ast.AST) -> set[str]:
    """The names that statements bind."""
    nodes, names = list(own_nodes(*roots)), set()
    targets = {id(y) for x in nodes if isinstance(x, ast.comprehension) for y in ast.walk(x.target)}
    for x in nodes:
        if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load) and id(x) not in targets:
            names.add(x.id)
        elif isinstance(x, ast.alias):
            names.add(x.asname or x.name.partition(".")[0])
        elif isinstance(name := getattr(x, "name", None) or getattr(x, "rest", None), str):
            names.add(name)
    return names


def at(place: ast.AST, node: Syntax) -> Syntax:
    """Gives a new node, and the new ones in it, the position of another."""
    if not hasattr(node, "lineno"):
        ast.copy_location(node, place)
        if isinstance(node, ast.Attribute) and node.end_lineno != node.lineno:  # or it would be read at the last line
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
        for child in ast.iter_child_nodes(node):
            at(place, child)
    return node


def method(place: Any, owner: ast.expr, name: str, *args: Any) -> ast.Call:
    """`owner.name(*args)`. An argument that is no node is a constant."""
    function = ast.Attribute(owner, name, ast.Load())
    function.lineno = function.end_lineno = place.lineno  # or the call would be at the last line of `place`
    function.col_offset = function.end_col_offset = place.col_offset
    call = ast.Call(function, [x if isinstance(x, ast.AST) else ast.Constant(x) for x in args], [])  # type: ignore[misc]
    for x in (owner, *call.args):
        at(function, x)
    return ast.copy_location(call, place)


def hook(place: ast.AST, name: str, *args: Any) -> ast.Call:
    return method(place, ast.Constant(HOOKS), name, *args)


def deferred(value: ast.expr) -> ast.Lambda:
    """`lambda: value`, whose closure also gives the cells of the variables in it."""
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def mentions(*roots: ast.AST) -> ast.Lambda:
    """A closure, never to be called, that names the variables and attributes which some code with no hooks reads."""
    nodes = list(own_nodes(*roots))
    names = sorted({x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)})
    attributes = {name for x in nodes for name in getattr(x, "kwd_attrs", [x.attr] if hasattr(x, "attr") else [])}
    parts: list[ast.expr] = [ast.Attribute(ast.Constant(None), name, ast.Load()) for name in sorted(attributes)]
    return deferred(ast.Tuple([*(ast.Name(x, ast.Load()) for x in names), *parts], ast.Load()))


def _is_literal(node: ast.AST) -> bool:
    return all(
        isinstance(x, ast.Constant | ast.UnaryOp | ast.BinOp | ast.operator | ast.unaryop) for x in ast.walk(node)
    )


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _made(node: ast.expr) -> ast.expr:
    return hook(node, "keyed" if isinstance(node, ast.Set | ast.Dict | ast.SetComp | ast.DictComp) else "made", node)


class Rewriter(ast.NodeTransformer):
    """Rewrites one function's body."""

    def __init__(self, source: Source, code: CodeType) -> None:
        self.original = copy.deepcopy(source.definition.body)
        roots = self.original if isinstance(self.original, list) else [self.original]
        self.nodes = list(own_nodes(*roots))
        self.class_name, self.free = source.class_name.lstrip("_"), set(code.co_freevars)
        self.declared = {name for x in self.nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names}
        self.assigned = bound_names(*roots) - self.declared
        parameters = {x.arg for x in ast.iter_child_nodes(source.definition.args) if isinstance(x, ast.arg)}
        self.locals = self.assigned | parameters

    def body(self) -> Any:
        return self.block(self.original) if isinstance(self.original, list) else self.visit(self.original)

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        results = map(self.visit, statements)
        return [x for result in results for x in (result if isinstance(result, list) else [result])]

    def mangled(self, name: str) -> str:
        is_private = self.class_name and name.startswith("__") and not name.endswith("__")
        return f"_{self.class_name}{name}" if is_private else name

    def visit_FunctionDef(self, node: Any) -> ast.AST:
        if not isinstance(node, ast.Lambda):
            node.decorator_list = [hook(x, "callee", self.visit(x)) for x in node.decorator_list]
        if not isinstance(node, ast.ClassDef):
            node.args.defaults = list(map(self.visit, node.args.defaults))
            node.args.kw_defaults = [x and self.visit(x) for x in node.args.kw_defaults]
        return node

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> list[ast.AST]:
        seen = hook(node, "walk", mentions(*node.bases, *node.keywords, *node.body))
        self.visit_FunctionDef(node)
        node.decorator_list.append(hook(node, "defined").func)
        return [at(node, ast.Expr(seen)), node]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        seen = hook(node, "imported", node.module or "", node.level, *(x.name for x in node.names))
        return [node, at(node, ast.Expr(seen))]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.locals or not node.id.isidentifier():
            return node
        if isinstance(node.ctx, ast.Load):
            name, closure = self.mangled(node.id), deferred(ast.Name(node.id, ast.Load()))
            seen = hook(node, "enclosed", closure) if name in self.free else hook(node, "named", name)
            return ast.copy_location(ast.BoolOp(ast.Or(), [seen, node]), node)
        return self.outer_variable(node, "target")

    def outer_variable(self, node: ast.Name, proxy: str) -> ast.expr:
        """A global or nonlocal variable, as a target whose changes are seen."""
        name = self.mangled(node.id)
        if name in self.free:
            is_read = proxy == "Updated" or isinstance(node.ctx, ast.Del)
            owner = hook(node, "cell_of", deferred(ast.Name(node.id, ast.Load())), is_read)
            return at(node, ast.Attribute(hook(node, proxy, owner), "cell_contents", node.ctx))
        return at(node, ast.Attribute(hook(node, proxy, hook(node, "module")), name, node.ctx))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = self.visit(node.value)
        if node.target.id not in self.locals:
            target: Any = self.outer_variable(node.target, "target")
            node.value = hook(node, "stored", target.value, target.attr, node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return hook(node, "attribute", self.visit(node.value), self.mangled(node.attr))
        return self.part(node, "target")

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return hook(node, "item", self.visit(node.value), self.visit(node.slice))
        return self.part(node, "target")

    def part(self, node: ast.Attribute | ast.Subscript, proxy: str) -> ast.expr:
        node.value = hook(node, proxy, self.visit(node.value))
        if isinstance(node, ast.Subscript):
            node.slice = self.visit(node.slice)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        is_unpacked = isinstance(node.targets[0], ast.Tuple | ast.List) and not isinstance(node.value, ast.Tuple)
        self.generic_visit(node)
        if is_unpacked:
            node.value = hook(node.value, "iterated" if len(node.targets) == 1 else "used", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node)) if node.value else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        target, node.value = node.target, self.visit(node.value)
        if isinstance(target, ast.Name) and target.id in self.locals:
            name = "i" + _OPERATORS[type(node.op)]
            value = hook(node, name, ast.Name(target.id, ast.Load()), node.value)
            return ast.copy_location(ast.Assign([target], value), node)
        rewrite: Any = self.outer_variable if isinstance(target, ast.Name) else self.part
        node.target = rewrite(target, "Updated")
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = hook(node.func, "callee", node.func)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            node.value = hook(node, "iterated", node.value)
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        node.value = self.visit(node.value) if node.arg else hook(node, "used", self.visit(node.value))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if _is_literal(node):
            return node
        return hook(node, _OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return node if _is_literal(node) else hook(node, _OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if len(node.ops) == 1:
            return self.compared(node, node.ops[0], self.visit(node.left), self.visit(node.comparators[0]))
        node.left = hook(node, "used", self.visit(node.left))
        node.comparators = [hook(x, "used", self.visit(x)) for x in node.comparators]
        return node

    def compared(self, place: ast.AST, op: ast.cmpop, left: ast.expr, right: ast.expr) -> ast.expr:
        if isinstance(op, ast.Is | ast.IsNot) and _is_none(right):
            return at(place, ast.Compare(left, [op], [right]))
        return hook(place, _OPERATORS[type(op)], left, right)

    def visit_List(self, node: ast.List | ast.Set | ast.Dict) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node, ast.Dict):
            node.keys = [x if x is None or isinstance(x, ast.Constant) else hook(x, "made_now", x) for x in node.keys]
            node.values = [x if key else hook(x, "used", x) for key, x in zip(node.keys, node.values)]
        return _made(node) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else node

    visit_Set = visit_Dict = visit_List

    def visit_ListComp(self, node: Comprehension) -> ast.expr:
        first = node.generators[0]
        iterable, outer = self.iterable(first), self.locals
        first.iter, self.locals = ast.Constant(None), outer | stored_names(*(x.target for x in node.generators))
        self.generic_visit(node)
        if isinstance(node, ast.DictComp):
            node.key = hook(node.key, "made_now", node.key)
        first.iter, self.locals = iterable, outer
        return _made(node)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def iterable(self, node: ast.comprehension) -> ast.expr:
        if not hasattr(node.iter, "lineno"):
            return node.iter
        return hook(node.iter, "used" if node.is_async else "iterated", self.visit(node.iter))

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        node.iter, node.target = self.iterable(node), self.visit(node.target)
        node.ifs = [hook(x, "truth", self.visit(x)) for x in node.ifs]
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return hook(node, "joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        value = self.visit(node.value)
        return hook(node, "formatted", value, node.conversion, self.visit(node.format_spec) if node.format_spec else "")

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        node.value = hook(node, "iterated", self.visit(node.value))
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.withitem:
        self.generic_visit(node)
        node.context_expr = hook(node.context_expr, "managed", node.context_expr)
        return node
