"""`gradient_override_map`: other gradients for named ops, within a block.

An op that runs in the block is wrapped in a node that carries the rule, so the override travels with the graph,
whenever and wherever that is differentiated.
"""

import difflib
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from jitgrad.autodiff.bundles import as_users_rule, fitted, with_rule
from jitgrad.autodiff.custom import guarded
from jitgrad.errors import Line, error, user_line
from jitgrad.follow import followed
from jitgrad.graph.primitive import Rule
from jitgrad.trace.array import Array, lift
from jitgrad.trace.inputs import flatten, is_array
from jitgrad.trace.libraries import load_forms
from jitgrad.trace.operand import FUNCTIONS, Function
from jitgrad.trace.scope import active, current, overriding
from jitgrad.trace.stable import NAMED

_SYNONYMS = {"amax": "max", "amin": "min", "around": "round", "expit": "sigmoid", "log_expit": "log_sigmoid"}
_WRITES = {"setitem", "iadd", "at", "copyto", "fill_diagonal", "put", "put_along_axis"}  # these have no result to wrap


def _unknown(kind: str, name: Any, known: Any) -> Exception:
    near = difflib.get_close_matches(str(name), known, n=5, cutoff=0.5)
    advice = f"the nearest names are {', '.join(map(repr, near))}" if near else "no name is near it"
    return error(ValueError, f"there is no {kind} named {name!r}: {advice}")


def _op_named(name: Any) -> str:
    known = {*NAMED, *(function.__name__ for function in FUNCTIONS)} - _WRITES
    own = vars(np)[name].__name__ if isinstance(vars(np).get(name), np.ufunc) else name  # np.abs is np.absolute
    if own not in known:
        if load_forms("scipy.special"):
            return _op_named(name)
        raise _unknown("op", name, known)
    return _SYNONYMS.get(own, own)


def _inputs(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: np.dtype) -> list[Any]:
    """The nodes of an op's array arguments. To a ufunc, `where` or `clip`, a number is one too."""
    if isinstance(op, np.ufunc) or op in (np.where, np.clip):
        operands = [x for x in (*args, *kwargs.values()) if x is not None]
        return [lift(x, dtype if type(x) in (int, float, complex) else None) for x in operands]
    leaves = flatten((args, *kwargs.values()))[0]
    return [lift(x) for x in leaves if is_array(x) and not isinstance(x, np.integer)]


def _apply(rule: Rule, label: str, line: Line, structure: Any, dys: Any, ys: Any, *inputs: Array, wanted: Any) -> Any:
    def parts(seeds: list[Array]) -> list[Array | None]:
        given = followed(rule)(structure.unflatten(seeds), structure.unflatten(ys), *inputs)
        given = given if isinstance(given, tuple | list) else [given]
        if len(given) != len(inputs):
            message = f"{label} must return a tuple with one gradient for each of {len(inputs)} inputs"
            raise error(TypeError, f"{message}, but returned {len(given)}", line)
        return [fitted(part, x, label, line, ys[0].shape) for part, x in zip(given, inputs)]

    return as_users_rule(lambda seeds: guarded(lambda: parts(seeds), label, line), dys, ys)


class Overrides:
    """The rules in force, by the names of their ops."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules

    def __call__(self, op: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _SYNONYMS.get(op.__name__, op.__name__)
        if op is np.dot and name not in self.rules and all(np.ndim(x) in (1, 2) for x in args):
            name = "matmul"
        with overriding(None):  # how an op is made of others is no concern of the user's
            output = current().trace.call(function, args, kwargs, op)
        if name not in self.rules:
            return output
        results, structure = flatten(output)
        floating = [y.dtype for y in results if isinstance(y, Array) and y.dtype.kind in "fc"]
        if not floating:
            return output
        rule = functools.partial(_apply, self.rules[name], f"the rule for {name!r}", user_line(), structure)
        return structure.unflatten(with_rule(rule, results, _inputs(op, args, kwargs, floating[0])))


@functools.lru_cache(maxsize=256)
def _interned(rules: frozenset[tuple[str, Rule]]) -> Overrides | None:
    """Entering the same map again gives the same object, and so finds the same compiled traces."""
    return Overrides(dict(rules)) if rules else None


class gradient_override_map:
    """A `with` block whose ops take their gradients from other rules, eagerly or compiled, at any depth of calls.

    It maps the name of a NumPy function, or of one in `nn`, to a rule or to the name that a rule was registered
    under. A rule is `rule(dy, y, *inputs)`, and returns a tuple with a gradient, or None, for each input. Blocks
    nest, and the inner one wins. What counts is where the op ran, not where its gradient is asked for.
    """

    registered: ClassVar[dict[str, Rule]] = {}  # here, where the guards of a function that names this class find it

    def __init__(self, rules: Mapping[str, Rule | str]) -> None:
        self.rules: dict[str, Rule] = {}
        for name, rule in rules.items():
            if isinstance(rule, str) and rule not in self.registered:
                raise _unknown("registered gradient", rule, self.registered)
            if not (isinstance(rule, str) or callable(rule)):
                raise error(TypeError, f"the rule for {name!r} must be a function or a name, not {type(rule).__name__}")
            self.rules[_op_named(name)] = self.registered[rule] if isinstance(rule, str) else rule

    def __enter__(self) -> None:
        outer = active.overrides
        active.shadowed += (outer,)
        active.overrides = _interned(frozenset({**(outer.rules if outer else {}), **self.rules}.items()))

    def __exit__(self, *failure: object) -> None:
        active.overrides, active.shadowed = active.shadowed[-1], active.shadowed[:-1]


def register_gradient(name: str) -> Callable[[Function], Function]:
    """Decorates a rule, to give it a name for `gradient_override_map`. By itself that changes no gradient."""
    if not isinstance(name, str):
        raise error(TypeError, 'register_gradient takes a name: write @jg.register_gradient("name")')

    def register(rule: Function) -> Function:
        gradient_override_map.registered[name] = rule
        return rule

    return register
