"""Rewrites a function's branches, loops and exits, so that hooks can decide how they run.

An `if` becomes two in a row, of which a plain test runs one and a traced test both:

    fork = frame.fork(site, test)
    if fork.first: ...
    if fork.second(): ...
    fork.join()

A loop keeps its form, and its iterator does the rolling. `return`, `break` and `continue` jump as ever, unless a side
or a rolled body is being traced. Then they set the frame's exit code, and what follows them in a block is one more
branch, on that code.
"""

import ast
import copy
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from jitgrad.follow.exits import BREAK, CONTINUE, FINISHED, RETURN
from jitgrad.follow.sources import Source
from jitgrad.follow.syntax import Comprehension, Rewriter, at, deferred, hook, mentions, method, own_nodes, stored_names

_FRAME = "<frame>"  # these names cannot be the user's
_REFLECTIVE = frozenset({"locals", "eval", "exec", "_getframe", "currentframe"})  # which would see them
_SUSPENDING = (ast.Yield, ast.YieldFrom, ast.Await)
_CONSUMERS = frozenset({"sum", "fsum", "prod", "list", "tuple", "max", "min"})  # of a whole generator, at once
_MOST_NESTED = 16  # branches on the exit code, after which the next is put beside them
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _exits(node: ast.AST, in_loop: bool = False) -> Iterator[ast.AST]:
    """The statements that leave a statement early."""
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
        yield node
    elif not isinstance(node, (*_DEFINITIONS, ast.expr)):
        body = set(map(id, node.body)) if isinstance(node, _LOOPS) else ()
        for child in ast.iter_child_nodes(node):
            yield from _exits(child, in_loop or id(child) in body)


def may_exit(*statements: ast.stmt) -> bool:
    return any(next(_exits(x), None) for x in statements)


def _only_raises(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Raise) and not may_exit(*block)


def is_reflective(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("vars", "dir"):
        return not node.args
    return getattr(node, "id", getattr(node, "attr", None)) in _REFLECTIVE


def _is_simple(*nodes: ast.AST) -> bool:
    """Whether expressions bind no variable and do not suspend, so that they can be traced as sides."""
    return not any(isinstance(x, (ast.NamedExpr, *_SUSPENDING)) for x in own_nodes(*nodes))


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _bind(name: str, value: ast.expr) -> ast.NamedExpr:
    return ast.NamedExpr(ast.Name(name, ast.Store()), value)


def _first(name: str) -> ast.Attribute:
    return ast.Attribute(_load(name), "first", ast.Load())


class ControlRewriter(Rewriter):
    def __init__(self, source: Source, code: CodeType) -> None:
        super().__init__(source, code)
        self._file, self._numbers = code.co_filename, itertools.count()
        self._may_bind = not any(map(is_reflective, self.nodes))  # variables of its own
        suspends = isinstance(source.definition, ast.AsyncFunctionDef) or any(
            isinstance(x, _SUSPENDING) for x in self.nodes
        )
        cleanups = [y for x in self.nodes for y in getattr(x, "finalbody", ())]
        is_odd = may_exit(*cleanups) or any(isinstance(x, ast.TryStar) for x in self.nodes)
        has_control = any(isinstance(x, ast.If | ast.For | ast.While) for x in self.nodes)
        self._has_frame = has_control and self._may_bind and not suspends and not is_odd

    def body(self) -> Any:
        if not self._has_frame:
            return super().body()
        assert isinstance(self.original, list)
        first, last = self.original[0], self.original[-1]
        variables = deferred(ast.Tuple(list(map(_load, sorted(self.assigned))), ast.Load()))
        cleans_up = any(getattr(x, "finalbody", ()) for x in self.nodes)
        start = ast.Assign([ast.Name(_FRAME, ast.Store())], hook(first, "Frame", variables, cleans_up))
        declarations = [x for x in self.nodes if isinstance(x, ast.Global | ast.Nonlocal)]
        body = self.block([*self.original, at(last, ast.Return(None))])
        return [*declarations, at(first, start), *body, at(last, ast.Return(self._frame(last, "returned")))]

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        """A declaration moves to the top, since a test may be copied ahead of it."""
        return at(node, ast.Pass()) if self._has_frame else node

    visit_Nonlocal = visit_Global

    def _site(self, node: Any) -> tuple[Any, ...]:
        return self._file, node.lineno, node.col_offset, next(self._numbers)

    def _temporary(self) -> str:
        return f"<{next(self._numbers)}>"

    def _frame(self, place: ast.AST, name: str, *args: Any) -> ast.Call:
        return method(place, _load(_FRAME), name, *args)

    def _sides(self, place: ast.AST, fork: ast.expr, first: list[ast.stmt], second: list[ast.stmt]) -> list[ast.stmt]:
        name = self._temporary()
        statements = [
            ast.Assign([ast.Name(name, ast.Store())], fork),
            ast.If(_first(name), first, []),
            ast.If(method(place, _load(name), "second"), second or [ast.Pass()], []),
            ast.Expr(method(place, _load(name), "join")),
        ]
        return [at(place, x) for x in statements]

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        if not self._has_frame:
            return super().block(statements)
        ends = [i for i, statement in enumerate(statements[:-1], 1) if may_exit(statement)]
        cuts = [*ends[::_MOST_NESTED], len(statements)]
        result = super().block(statements[: cuts[0]])
        return result + [
            x for start, stop in itertools.pairwise(cuts) for x in self._unless_left(statements[start:stop])
        ]

    def _unless_left(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        first = statements[0]
        return self._sides(first, self._frame(first, "going", self._site(first)), self.block(statements), [])

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = {name: x for name, x in ast.iter_fields(node) if type(x) is list and x and isinstance(x[0], ast.stmt)}
        vars(node).update({name: [] for name in blocks})
        super().generic_visit(node)
        vars(node).update({name: self.block(x) for name, x in blocks.items()})
        return node

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that `a and b` can merge where `a` and `b` could not."""
        if isinstance(node, ast.BoolOp):
            return self._either(node, node.op, node.values, self._test)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return hook(node, "not_", self._test(node.operand))
        return hook(node, "truth", self.visit_Compare(node, True) if type(node) is ast.Compare else self.visit(node))

    def _chosen(self, place: ast.AST, name: str, test: ast.expr, first: ast.expr, second: ast.expr) -> ast.expr:
        nothing = ast.Constant(None)
        switch = method(place, _load(name), "second", at(place, ast.IfExp(_first(name), first, nothing)))
        fork = at(place, _bind(name, hook(place, "fork", self._site(place), test)))
        return hook(place, "chosen", fork, at(place, ast.IfExp(switch, second, nothing)))

    def _either(self, place: ast.AST, op: ast.boolop, values: list[ast.expr], visit: Any) -> ast.expr:
        if not (self._may_bind and _is_simple(*values[1:])):
            return ast.copy_location(ast.BoolOp(op, [hook(x, "used", visit(x)) for x in values]), place)
        *others, result = map(visit, values)
        for value in reversed(others):
            result = self._short_circuit(place, op, value, result)
        return result

    def _short_circuit(self, place: ast.AST, op: ast.boolop, left: ast.expr, right: ast.expr) -> ast.expr:
        name = self._temporary()
        sides = (right, _load(name)) if isinstance(op, ast.And) else (_load(name), right)
        return self._chosen(place, self._temporary(), at(place, _bind(name, left)), *sides)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._either(node, node.op, node.values, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        is_simple = self._may_bind and _is_simple(node.body, node.orelse)
        node.test, node.body, node.orelse = self._test(node.test), self.visit(node.body), self.visit(node.orelse)
        return self._chosen(node, self._temporary(), node.test, node.body, node.orelse) if is_simple else node

    def visit_Compare(self, node: ast.Compare, is_test: bool = False) -> ast.expr:
        if len(node.ops) == 1 or not (self._may_bind and _is_simple(*node.comparators[1:])):
            return super().visit_Compare(node)
        left, links = self.visit(node.left), list[Any]()
        for op, right in zip(node.ops, node.comparators):
            name = self._temporary()
            links.append(self.compared(node, op, left, at(right, _bind(name, self.visit(right)))))
            left = _load(name)
        *links, result = [hook(node, "truth", x) for x in links] if is_test else links
        for link in reversed(links):
            result = self._short_circuit(node, ast.And(), link, result)
        return result

    def iterable(self, node: ast.comprehension) -> ast.expr:
        may_bind, self._may_bind = self._may_bind, False  # Python allows no `:=` there
        result, self._may_bind = super().iterable(node), may_bind
        return result

    def _unless_raising(self, node: ast.stmt, test: ast.expr, side: bool, exception: ast.expr | None) -> ast.expr:
        """The test of a branch whose one `side` does nothing but raise."""
        is_free = exception is not None and _is_simple(exception) and self._may_bind
        may_bind, self._may_bind = self._may_bind, False
        make = deferred(self.visit(copy.deepcopy(exception))) if exception and is_free else None
        self._may_bind = may_bind
        parts = [*exception.args, *exception.keywords] if isinstance(exception, ast.Call) else []
        is_literal = isinstance(exception, ast.Call | ast.Name) and all(isinstance(x, ast.Constant) for x in parts)
        return hook(node, "unless_raising", self._site(node), self._test(test), side, make, is_literal)

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        exception = at(node, ast.Call(_load("AssertionError"), [node.msg] if node.msg else [], []))
        node.test, node.msg = self._unless_raising(node, node.test, False, exception), node.msg and self.visit(node.msg)
        return node

    def visit_If(self, node: ast.If) -> ast.stmt | list[ast.stmt]:
        raising = [side for side, block in ((True, node.body), (False, node.orelse)) if _only_raises(block)]
        if len(raising) == 1:
            only, *others = node.body if raising[0] else node.orelse
            exception = only.exc if isinstance(only, ast.Raise) and not others and not only.cause else None
            node.test = self._unless_raising(node, node.test, raising[0], exception)
        else:
            node.test = self._test(node.test)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        if raising or not self._has_frame:
            return node
        return self._sides(node, self._frame(node, "fork", self._site(node), node.test), node.body, node.orelse)

    def _leaving(self, node: ast.stmt, code: int, jump: ast.stmt, *result: ast.expr) -> ast.stmt:
        return at(node, ast.If(self._frame(node, "leave", code, *result), [jump], []))

    def visit_Return(self, node: ast.Return) -> ast.AST:
        if not self._has_frame:
            return self.generic_visit(node)
        value = self.visit(node.value) if node.value else ast.Constant(None)
        return self._leaving(node, RETURN, ast.Return(self._frame(node, "returned")), value)

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return (
            self._leaving(node, BREAK if isinstance(node, ast.Break) else CONTINUE, node) if self._has_frame else node
        )

    visit_Continue = visit_Break

    def _sequence(self, node: ast.expr) -> ast.expr:
        """A loop's iterable, in which `range`, `zip` and the like give sequences that take a traced position."""
        if not isinstance(node, ast.Call) or any(isinstance(x, ast.Starred) for x in node.args):
            return self.visit(node)
        node.func = hook(node.func, "sequence_callee", self.visit(node.func))
        node.args, node.keywords = list(map(self._sequence, node.args)), list(map(self.visit, node.keywords))
        return node

    def _loop(self, node: ast.For | ast.While, target: ast.expr, steps: ast.expr, body: list[ast.stmt]) -> Any:
        if not node.orelse:
            return at(node, ast.For(target, steps, body, []))
        loop = ast.For(target, steps, body, self._unless_left(node.orelse))
        return [at(node, loop), at(node, ast.Expr(self._frame(node, "after_else")))]

    def visit_For(self, node: ast.For) -> Any:
        if not self._has_frame:
            self.generic_visit(node)
            node.iter = hook(node.iter, "iterated", node.iter)
            return node
        steps = hook(node, "steps", self._site(node), _load(_FRAME), bool(node.orelse), self._sequence(node.iter))
        return self._loop(node, self.visit(node.target), steps, self.block(node.body))

    def visit_While(self, node: ast.While) -> Any:
        test = self._test(node.test)
        if not self._has_frame:
            node.test, node.body, node.orelse = test, self.block(node.body), self.block(node.orelse)
            return node
        site, finish = self._site(node), ast.Expr(self._frame(node, "exit", FINISHED))
        body = self._sides(node, self._frame(node, "fork", site, test), self.block(node.body), [finish])
        steps = hook(node, "steps", site, _load(_FRAME), bool(node.orelse))
        return self._loop(node, ast.Name(self._temporary(), ast.Store()), steps, body)

    def visit_ListComp(self, node: Comprehension, consumer: ast.expr | None = None) -> ast.expr:
        """Its loops hand each item to a collector, so that they can roll. `consumer` is called on the result."""
        rolls = isinstance(node, ast.ListComp) or consumer is not None
        if any(x.is_async for x in node.generators) or not (rolls and self._may_bind and _is_simple(node)):
            return super().visit_ListComp(node)
        assert isinstance(node, ast.ListComp | ast.GeneratorExp)
        name, (first, *others), outer = self._temporary(), node.generators, self.locals
        name_of_sum = self.visit(copy.copy(consumer)) if consumer and getattr(consumer, "id", None) == "sum" else None
        collector = hook(node, "Collector", self._site(node), self._sequence(first.iter), name_of_sum)
        kept = self._temporary()  # a generator may outlive the variable, so it has its own
        first.iter, self.locals = at(node, _load(kept)), outer | stored_names(*(x.target for x in node.generators))
        self._may_bind = False  # Python allows no `:=` in the head of a comprehension's loop
        for x in others:
            x.iter = method(x.iter, _load(kept), "inner", self._site(x.iter), self._sequence(x.iter))
        self._may_bind = True
        last = node.generators[-1]
        item: ast.expr = method(node.elt, _load(kept), "append", self.visit(node.elt))
        for test in reversed(last.ifs):
            item = self._chosen(test, self._temporary(), self._test(test), item, ast.Constant(None))
        for x in node.generators:
            x.target, x.ifs = self.visit(x.target), [] if x is last else list(map(self._test, x.ifs))
        node.elt, self.locals = item, outer
        target, once = ast.Name(kept, ast.Store()), ast.Tuple([_load(name)], ast.Load())
        node.generators.insert(0, ast.comprehension(at(node, target), at(node, once), [], 0))
        return hook(node, "collected", at(node, _bind(name, collector)), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name, consumer = getattr(node.func, "id", getattr(node.func, "attr", None)), node.func
        if not (
            name in _CONSUMERS and node.args and isinstance(items := node.args[0], ast.GeneratorExp | ast.ListComp)
        ):
            return super().visit_Call(node)
        node.args[0] = ast.Constant(None)
        super().visit_Call(node)
        node.args[0] = self.visit_ListComp(items, consumer)
        return node

    def _check_catch(self, node: Any, place: ast.AST) -> ast.stmt:
        frame = _load(_FRAME) if self._has_frame else None
        return at(place, ast.Expr(hook(place, "caught", node.body[0].lineno, node.body[-1].end_lineno, frame)))

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        checks = [self._check_catch(node, handler) for handler in node.handlers]
        has_frame, is_guarded = self._has_frame, self._has_frame and node.orelse and may_exit(*node.body)
        node.body, node.handlers = self.block(node.body), list(map(self.visit, node.handlers))
        node.orelse = self._unless_left(node.orelse) if is_guarded else self.block(node.orelse)
        self._has_frame = False  # a cleanup runs whatever the exit code is
        node.finalbody, self._has_frame = self.block(node.finalbody), has_frame
        for handler, check in zip(node.handlers, checks):
            handler.body.insert(0, check)
        return node

    def visit_With(self, node: ast.With) -> list[ast.AST]:
        check = at(node, ast.Expr(hook(node, "survived", node.body[0].lineno, node.body[-1].end_lineno)))
        return [self.generic_visit(node), check]

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        patterns = [case.pattern for case in node.cases]
        parts = [x for pattern in patterns for x in ast.walk(pattern)]
        has_classes = any(isinstance(x, ast.MatchClass) for x in parts)
        has_bools = any(isinstance(x, ast.MatchSingleton) and x.value is not None for x in parts)
        subject = self.visit(node.subject)
        node.subject = hook(node.subject, "matched", subject, has_classes, has_bools, mentions(*patterns))
        for case in node.cases:
            case.guard, case.body = case.guard and self._test(case.guard), self.block(case.body)
        return node
