"""Lets finite differences follow the documented conventions at kinks, jumps and ties.

A difference first runs its function at the centre, and records each choice: the outcome of a comparison, the place of
a maximum, a sign. Both sides then repeat those choices, so the function that is differenced is smooth.
"""

import ast
import contextlib
import functools

import numpy as np

_PIECEWISE_CONSTANT = ("sign", "floor", "logical_not", "any", "all", "argmax", "argmin", "searchsorted")
_FUNCTIONS = ("maximum", "minimum", "clip", "sort")
_METHODS = ("max", "min")


class Kinks:
    """NumPy's functions that choose. Outside a difference they are NumPy's own."""

    def __init__(self):
        self._tapes = []  # one for each difference that is being taken, the outermost first

    @contextlib.contextmanager
    def _taped(self, tape):
        self._tapes.append(tape)
        try:
            yield
        finally:
            self._tapes.pop()

    def recording(self, choices):
        return self._taped(lambda choice: choices.append(choice) or choice)

    def repeating(self, choices):
        remaining = iter(choices)
        return self._taped(lambda _: next(remaining))

    @property
    def differencing(self):
        return bool(self._tapes)

    def fixed(self, choice):
        """As it was at the centre of the outermost difference."""
        for tape in reversed(self._tapes):
            choice = tape(choice)
        return choice

    def _smooths(self, *xs):
        return self.differencing and np.result_type(*xs).kind == "f"

    def abs(self, x):
        return x * self.fixed(np.sign(x)) if self._smooths(x) else abs(x)

    def relu(self, x):
        return np.where(self.fixed(x <= 0), 0, x) if self._smooths(x) else np.maximum(x, 0)

    def remainder(self, x, y):
        return x - y * self.fixed(x // y) if self._smooths(x, y) else x % y

    def _extreme_of_two(self, function, x, y):
        if not self._smooths(x, y):
            return function(x, y)
        best = function(x, y)
        first, second = self.fixed((x == best, y == best))
        return np.where(first == second, (x + y) / 2, np.where(first, x, y))

    def maximum(self, x, y):
        return self._extreme_of_two(np.maximum, x, y)

    def minimum(self, x, y):
        return self._extreme_of_two(np.minimum, x, y)

    def first_maximum(self, x, y):
        """In pooling, the first of equals takes the whole gradient."""
        return np.where(self.fixed(y > x), y, x) if self._smooths(x, y) else np.maximum(x, y)

    def clip(self, x, low, high):
        return self.minimum(self.maximum(x, low), high) if self._smooths(x) else np.clip(x, low, high)

    def _extreme(self, function, x, axes, keepdims):
        if not self._smooths(x):
            return function(x, axes, keepdims=keepdims)
        best = self.fixed(function(x, axes, keepdims=True))
        moved = best + np.mean(x - best, axes, keepdims=True, where=self.fixed(x == best))  # exact at the centre
        return moved if keepdims else np.squeeze(moved, axes)

    def max(self, x, axes, keepdims=False):
        return self._extreme(np.max, x, axes, keepdims)

    def min(self, x, axes, keepdims=False):
        return self._extreme(np.min, x, axes, keepdims)

    def sort(self, x, axis):
        return np.take_along_axis(x, self.fixed(np.argsort(x, axis, kind="stable")), axis)


def _call(name, *args, keywords=()):
    return ast.Call(ast.Attribute(ast.Name("kinks", ast.Load()), name, ast.Load()), list(args), list(keywords))


class _Routing(ast.NodeTransformer):
    def visit_Compare(self, node):
        return _call("fixed", self.generic_visit(node))

    def visit_BinOp(self, node):
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod):
            return _call("remainder", node.left, node.right)
        return _call("fixed", node) if isinstance(node.op, ast.FloorDiv) else node

    def visit_Call(self, node):
        self.generic_visit(node)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        # A script quotes the names of dtypes that are not floats.
        if name in _PIECEWISE_CONSTANT or (name == "astype" and isinstance(node.args[0], ast.Constant)):
            return _call("fixed", node)
        if name in _METHODS:
            return _call(name, node.func.value, *node.args, keywords=node.keywords)
        return _call(name, *node.args) if name in (*_FUNCTIONS, "abs") else node


@functools.lru_cache(1)
def routed(source):
    """Compiles a script so that its choices go through a `Kinks` named `kinks`."""
    return compile(ast.fix_missing_locations(_Routing().visit(ast.parse(source))), "<reference>", "exec")
