"""The graph, with a quick way in for calls that repeat."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.backends.cuda.arguments import as_argument
from jitgrad.backends.cuda.graph import Graph
from jitgrad.backends.interface import Dynamic, Static
from jitgrad.trace.guards import Guard


def _unchanged(guards: Sequence[Guard]) -> Callable[[], bool]:
    """Tests most guards by identity in one pass, with no Python frame for each."""
    getters = {"attribute": getattr, "item": operator.getitem}
    plain = [(getters[guard.kind], guard.owner, guard.key, guard.expected) for guard in guards if guard.kind in getters]
    *reads, expected = zip(*plain) if plain else ((),) * 4
    others = [guard.holds for guard in guards if guard.kind not in getters]

    def holds() -> bool:
        try:
            return all(map(operator.is_, map(operator.call, *reads), expected)) and all(map(operator.call, others))
        except (AttributeError, LookupError, ValueError):
            return False

    return holds


class Executable(Graph):
    def shortcut(
        self, parameters: Sequence[Dynamic | Static], guards: Sequence[Guard], single: bool
    ) -> Callable[..., Any]:
        unchanged = _unchanged(guards)

        def run(*leaves: Any) -> Any:
            if len(leaves) != len(parameters) or not unchanged():
                return NotImplemented
            arguments = []
            for leaf, parameter in zip(leaves, parameters):
                if isinstance(parameter, Static):
                    if leaf is not parameter.value:
                        return NotImplemented
                    continue
                if type(leaf) is not parameter.kind or parameter.kind is list:
                    return NotImplemented
                argument = as_argument(leaf)
                if argument.shape != parameter.shape or argument.dtype != parameter.dtype:
                    return NotImplemented
                arguments.append(argument)
            results = self.run(*arguments)
            return results[0] if single else results

        return run
