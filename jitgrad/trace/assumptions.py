"""What a compiled trace does when Python needs a value that it does not have.

It computes the value from the arguments of the call at hand, goes on with that, and adds a check that later calls
have the same. A call that fails the check has diverged, and gets another trace. Inside a rolled loop or a merged
branch there is no one value, so the function is traced again, with that loop or branch run as plain Python.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jitgrad.errors import Line, TraceError, error, in_library, user_line
from jitgrad.graph import build
from jitgrad.graph.evaluate import Plan, needed
from jitgrad.graph.node import Failure, Node, ancestors
from jitgrad.trace.scope import Scope, Trace, current

Site = Hashable  # a loop, a branch or a check in the user's code
EVERYWHERE = "everywhere"  # stands for every site


class Retrace(BaseException):
    """Abandons a trace, to make it again with a site run as plain Python."""

    def __init__(self, site: Site) -> None:
        self.site = current().trace.abandoned = site


class Diverged(TraceError):
    """A call goes another way than its trace did. `site` is where a new trace has to look at the values."""

    site: Site = None


class Assumption(Failure):
    """A check of the way that a trace took."""

    site: Site

    def exception(self, value: int) -> Exception:
        failure = Diverged(f"{self.message}\n  at {self.line}")
        failure.site = self.site
        return failure


class Guess(NamedTuple):
    """What is known of the call that is being traced."""

    argument: Callable[[Node], np.ndarray]  # the value of an argument's node
    plain: set[Site]  # the sites that run as plain Python
    root: int  # the id of the frame that the traced code runs under


def is_plain(site: Site) -> bool:
    guess = current().trace.guess
    return guess is not None and (site in guess.plain or EVERYWHERE in guess.plain)


def can_retrace() -> bool:
    """Whether the present point would have values, if enough loops and branches ran as plain Python."""
    scope = current()
    while scope.parent and scope.site is not None:
        scope = scope.parent
    return scope.parent is None and scope.trace.guess is not None


def give_up(site: Site, reason: str) -> NoReturn:
    """Has a site run as plain Python, which eager code under `vmap` or `scan` cannot start again for."""
    if current().trace.guess is None or is_plain(site):
        raise error(TraceError, reason)
    raise Retrace(site)


def assume(failed: Node, site: Site = None) -> None:
    """Adds a check that the scalar `failed` is false. With no `site`, that is known of the call at hand."""
    failure = Assumption(Diverged, "the function goes another way here than when it was traced", user_line())
    failure.site = site
    current().trace.is_hopeful |= site is not None
    current().checks.append(build.check(failed, build.constant(0, build.INDEX), failure))


def assume_outside(failed: Node) -> None:
    """As `assume`, for a node that follows from no parameter. It is checked once, outside every loop and branch."""
    assume(failed)
    check = current().checks.pop()
    _outermost().checks.append(check)


def _outermost() -> Scope:
    scope = current()
    while scope.parent:
        scope = scope.parent
    return scope


def is_fixed(node: Node) -> bool:
    """Whether a node follows from constants and plain arrays alone."""
    for x in ancestors([node], lambda x: "fixed" not in x.memo):
        given = x.op == "identity" or not (x.inputs or x.primitive.generated or x.op == "captured")
        x.memo["fixed"] = not given and all(y.memo["fixed"] for y in x.inputs)
    return bool(node.memo["fixed"])


def _deciding(node: Node, known: Any) -> Scope | None:
    """The innermost scope that keeps a node from having one value."""
    scope = current()
    parameters = [x.number for x in needed([node], known)[0] if x.op == "parameter"] if scope.parent else []
    while scope.parent:
        # A loop that is followed makes its parameters in its own scope, and `scan` and `vmap` just before theirs.
        if (max(parameters) >= scope.start or scope.site is None) if parameters else scope.conditional:
            return scope
        scope = scope.parent
    return None


@np.errstate(all="ignore")
def value_of(node: Node, may_vary: bool) -> np.ndarray | None:
    """The value for the call at hand, or None. Unless it `may_vary` from call to call, only a fixed one has any."""
    trace = current().trace
    if trace.guess is None:
        return None
    if not is_fixed(node):
        if (scope := _deciding(node, trace.known)) and scope.site is not None and not is_plain(scope.site):
            raise Retrace(scope.site)
        if scope or not may_vary:
            return None
    if _calls_back(node, trace):
        return None
    if any(x.primitive.control for x in needed([node], trace.known)[0]):
        _require_checks_pass(trace)
    return np.asarray(_evaluated(node, trace))


def value_outside(node: Node) -> np.ndarray | None:
    """As `value_of`, for a node that follows from no parameter. It need not be reached, so no loop is run for it."""
    trace = current().trace
    if not can_retrace() or any(x.primitive.several for x in needed([node], trace.known)[0]):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_evaluated(node, trace))


def _calls_back(node: Node, trace: Trace) -> bool:
    """Whether computing it would run a callback, which only the program may do."""
    count = trace.callbacks and trace.callbacks.count
    return count is not None and any(x.attributes.get("variable") is count for x in needed([node], trace.known)[0])


def _require_checks_pass(trace: Trace) -> None:
    """A loop may never end for the values that an earlier check keeps from it."""
    new = list(itertools.takewhile(lambda x: x not in trace.passed, reversed(_outermost().checks)))
    trace.passed.update(new)
    for check in (x for x in reversed(new) if x not in trace.known and not _calls_back(x, trace)):
        try:
            _evaluated(check, trace)
        except Exception as failure:
            site = getattr(failure, "site", EVERYWHERE)
            if site is not None and not is_plain(site):
                raise Retrace(site) from None


def _evaluated(node: Node, trace: Trace) -> Any:
    for x in (nodes := needed([node], trace.known)[0]):
        if x.op in ("argument", "variable"):
            trace.known[x] = trace.guess.argument(x) if x.op == "argument" else x.attributes["variable"]._storage.read()
    plan = Plan([node, *nodes], trace.known)
    trace.known.update(zip(plan.outputs, plan.run(*map(trace.known.__getitem__, plan.inputs))))
    return trace.known[node]


def pinned(node: Node, may_vary: bool) -> np.ndarray | None:
    """As `value_of`, with a check that later calls have the same value."""
    value = value_of(node, may_vary)
    if value is not None and value.size and not all(x.primitive.generated for x in _leaves(node)):
        same = current().trace.captured(value.copy(), node.dtype) if node.shape else build.constant(value, node.dtype)
        differs = build.elementwise("not_equal", node, same)
        if np.isnan(value).any():
            both = build.elementwise("bitwise_and", *(build.elementwise("not_equal", x, x) for x in (node, same)))
            differs = build.elementwise("not_equal", differs, both)
        assume(build.reshape(build.reduce("max", differs, tuple(range(value.ndim))), ()) if node.shape else differs)
    return value


def _leaves(node: Node) -> list[Node]:
    """The leaves of a fixed node. Any other stands for its own."""
    return [x for x in ancestors([node]) if not x.inputs] if is_fixed(node) else [node]


@functools.lru_cache(maxsize=1024)
def _protected(code: CodeType) -> list[range]:
    return [range(x.start, x.end) for x in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]


def may_be_caught() -> bool:
    """Whether the traced code is in a `try` or `with` block, where an exception need not reach the caller."""
    frame: FrameType | None = sys._getframe(1)
    guess = current().trace.guess
    while guess and frame and id(frame) != guess.root:
        if not in_library(frame) and any(frame.f_lasti in block for block in _protected(frame.f_code)):
            return True
        frame = frame.f_back
    return False


def checked_by_python(failed: Node, value: Node, failure: Failure) -> bool:
    """Takes over a check whose failure Python might get past: by a handler, or with its integers of any size."""
    trace = current().trace
    if not can_retrace():
        return False
    if failure.kind is OverflowError and trace.rolled and not is_plain(EVERYWHERE):
        assume(failed, EVERYWHERE)
    elif not may_be_caught():
        return False
    elif not is_plain(site := Line(*failure.line)):
        assume(failed, site)
    elif pinned(failed, may_vary=True):
        raise failure.exception(int(value_of(value, may_vary=True) or 0))
    return True
