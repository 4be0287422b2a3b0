"""Patterns of nodes, tables of rewrite rules, and facts that are worked out once for each node.

A pattern is written as Python, such as `"log(1 + exp(z))"`. A call or an operator matches a node of that primitive,
and `+` and `*` match in either order. A number matches a constant. A name matches any node, and if it comes twice, it
matches the same expression twice.
"""

import ast
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jitgrad.graph.node import Node

T = TypeVar("T")
Steps = Generator[Any, Any, T]
Rule = Callable[[Node], Node | None]  # a replacement for the node, if the rule applies
Rules = Mapping[str, Sequence[Rule]]
Row = tuple[Iterable[str], Rule]  # a rule, after the ops that it may apply to
Tree = str | float | tuple[Any, ...]  # a name, a number, or an op and its inputs

_OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.USub: "negative"}


def fact(steps: Callable[..., Steps[T]]) -> Callable[..., T]:
    """Makes a function of a node from a generator, which yields a node to get the same fact about it.

    Each node keeps its answer and nothing recurses, so a chain of any length costs one visit for each of its nodes.
    A fact about two nodes yields pairs.
    """

    @functools.wraps(steps)
    def find(*nodes: Node) -> T:
        waiting: list[tuple[dict[Any, Any], Any, Steps[T]]] = []
        while True:
            memo, key = nodes[0].memo, (steps, nodes[1].number) if len(nodes) > 1 else steps
            if key not in memo:
                waiting.append((memo, key, steps(*nodes)))
            answer: Any = memo.get(key)
            while waiting:
                memo, key, generator = waiting[-1]
                try:
                    asked = generator.send(answer)
                    break
                except StopIteration as end:
                    answer = memo[key] = end.value
                    waiting.pop()
            else:
                return answer
            nodes = asked if type(asked) is tuple else (asked,)

    return find


@fact
def _same(a: Node, b: Node) -> Steps[bool]:
    if (a.op, a.shape, a.dtype, len(a.inputs)) != (b.op, b.shape, b.dtype, len(b.inputs)):
        return False
    if (
        a.op in ("identity", "barrier")
        or a.primitive.several
        or not (a.inputs or a.op in ("constant", "number", "iota"))
    ):
        return False  # each source of a gradient is its own
    for x, y in zip(a.inputs, b.inputs):
        if x is not y and not (yield x, y):
            return False
    return a.op == "rewritten" or a.attributes == b.attributes


def same(a: Node, b: Node) -> bool:
    """Whether two nodes come from one expression, as the two of `np.exp(-x) / (1 + np.exp(-x))` do."""
    return a is b or (a.op == b.op and _same(a, b))


def constant_value(x: Node) -> Any:
    """The number that fills the node, or None."""
    while x.op in ("broadcast", "reshape"):
        x = x.inputs[0]
    return x.attributes["value"] if x.op == "constant" else None


class Match(NamedTuple):
    named: dict[str, Node]
    inside: list[Node]  # the nodes of the pattern's own ops
    twins: list[tuple[Node, Node]]  # where a name came twice


def _spellings(x: ast.expr) -> Iterator[Tree]:
    """The pattern with each sum and product in each order, so that matching never has to go back."""
    if isinstance(x, ast.Name | ast.Constant):
        yield x.id if isinstance(x, ast.Name) else float(ast.literal_eval(x))
        return
    if isinstance(x, ast.Call):
        op, parts = ast.unparse(x.func), x.args
    else:
        assert isinstance(x, ast.BinOp | ast.UnaryOp)
        op, parts = _OPERATORS[type(x.op)], [x.left, x.right] if isinstance(x, ast.BinOp) else [x.operand]
    for inputs in itertools.product(*map(_spellings, parts)):
        yield op, *inputs
        if op in ("add", "multiply"):
            yield op, *inputs[::-1]


def _places(tree: Tree, node: str) -> Iterator[tuple[Tree, str]]:
    """Each part of a pattern, outermost first, with the Python expression for the node that it must match."""
    yield tree, node
    for i, part in enumerate(tree[1:] if isinstance(tree, tuple) else ()):
        yield from _places(part, f"{node}.inputs[{i}]")


def _source(tree: Tree, tested: Iterable[str]) -> str:
    """Python that gives the `Match` of `node`, or False. The cheap conditions come first."""
    named: dict[str, str] = {}
    conditions, inside, twins = [], [], []
    for part, node in _places(tree, "node"):
        if isinstance(part, tuple):
            conditions.append(f"{node}.op == {part[0]!r}")
            inside.append(node)
        elif isinstance(part, float):
            conditions.append(f"constant_value({node}) == {part}")
        elif named.setdefault(part, node) != node:
            twins.append(f"({named[part]}, {node})")
    conditions += [f"same{pair}" for pair in twins] + [f"{name}({named[name]})" for name in tested]
    nodes = ", ".join(f"{name}={node}" for name, node in named.items())
    return f"{' and '.join(conditions)} and Match(dict({nodes}), [{', '.join(inside)}], [{', '.join(twins)}])"


class Pattern:
    """Each keyword is a name in the source, with a test that its node must pass.

    Every traced op meets the patterns for its primitive, so each is compiled to one Python expression.
    """

    def __init__(self, source: str, **tests: Callable[[Node], object]) -> None:
        trees: list[Any] = list(dict.fromkeys(_spellings(ast.parse(source, mode="eval").body)))
        code = f"lambda node: {' or '.join(_source(tree, tests) for tree in trees)} or None"
        self.op: str = trees[0][0]
        self.match: Callable[[Node], Match | None]
        self.match = eval(code, {"Match": Match, "constant_value": constant_value, "same": same, **tests})


def rule(source: str, replacement: Callable[..., Node | None], **tests: Callable[[Node], object]) -> Row:
    """A row for a table. The replacement takes the pattern's nodes by their names."""
    pattern = Pattern(source, **tests)
    return [pattern.op], lambda node: replacement(**match.named) if (match := pattern.match(node)) else None


def table(*rows: Row) -> Rules:
    """The rules for each op, in the order of the rows."""
    rules: dict[str, list[Rule]] = {}
    for ops, function in rows:
        for op in ops:
            rules.setdefault(op, []).append(function)
    return rules


def replaced(node: Node, rules: Rules) -> Node | None:
    """What the first rule that applies makes of the node."""
    for function in rules.get(node.op, ()):
        if replacement := function(node):
            return replacement
    return None
