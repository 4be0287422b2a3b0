"""The graph, with a quick way in for calls that repeat."""

from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.backends.cuda.arguments import as_argument
from jitgrad.backends.cuda.graph import Graph
from jitgrad.backends.interface import Dynamic, Static, decline
from jitgrad.trace.guards import Guard
from jitgrad.trace.journal import MISSING

_TESTS = {
    "attribute": "owner{0}.__dict__.get(key{0}, MISSING) is expected{0}",
    "length": "len(owner{0}) == expected{0}",
}
_IN_DICT = "owner{0}.get(key{0}, MISSING) is expected{0}"


def _test(guard: Guard) -> str:
    if guard.kind == "item" and type(guard.owner) is dict:
        return _IN_DICT
    if guard.kind == "field" and guard.expected is not MISSING:
        return "getattr(owner{0}, key{0}) is expected{0}"
    return _TESTS.get(guard.kind, "guard{0}.holds()")


def _unchanged(guards: Sequence[Guard]) -> Callable[[], bool]:
    """All the guards as one expression. On a GPU, a small step's time is mostly Python's."""
    names: dict[str, Any] = {"MISSING": MISSING}
    for i, guard in enumerate(guards):
        names |= {f"guard{i}": guard, f"owner{i}": guard.owner, f"key{i}": guard.key, f"expected{i}": guard.expected}
    tests = [_test(guard).format(i) for i, guard in enumerate(guards)]
    return eval(f"lambda: {' and '.join(tests) or True}", names)


class Executable(Graph):
    """Its shortcut is Python, where the CPU's is native."""

    IS_ASYNCHRONOUS = True

    def finish(self) -> None:
        self.gpu.driver.enter()
        self.gpu.driver.synchronize()
        self.gpu.raise_failure()

    def shortcut(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        unchanged = _unchanged(guards)
        static = [(i, x.value) for i, x in enumerate(parameters) if isinstance(x, Static)]
        dynamic = [(i, *x) for i, x in enumerate(parameters) if isinstance(x, Dynamic)]
        if any(kind is list for _, kind, _, _ in dynamic):  # the next list may be a container
            return decline

        def run(*leaves: Any) -> Any:
            try:
                if len(leaves) != len(parameters) or not unchanged():
                    return NotImplemented
            except (AttributeError, LookupError, ValueError):
                return NotImplemented
            for i, value in static:
                if leaves[i] is not value:
                    return NotImplemented
            arguments = []
            for i, kind, shape, dtype in dynamic:
                if type(leaves[i]) is not kind:
                    return NotImplemented
                argument = as_argument(leaves[i])
                if argument.shape != shape or argument.dtype is not dtype:
                    return NotImplemented
                arguments.append(argument)
            results = self.run(*arguments)
            return results[0] if single else results

        return run
