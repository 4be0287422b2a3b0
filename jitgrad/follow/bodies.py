"""The functions given to `jg.scan`, `jg.while_loop` and `jg.cond`, which are traced once, however often they run."""

from collections.abc import Callable
from typing import Any

from jitgrad.errors import TraceError, error
from jitgrad.follow.outside import outside
from jitgrad.trace.journal import is_unchanged


def refusing_effects(body: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A compiled call would repeat a body's effect once, whether the body ran many times or not at all."""

    def watched(*args: Any) -> Any:
        if not (found := outside()):
            return body(*args)
        logged, before = len(found.logs[-1]), {key: place.get() for key, (place, _) in found.stores.items()}
        result = body(*args)
        kept = (is_unchanged(place, before.get(key, old), place.get()) for key, (place, old) in found.stores.items())
        if len(found.logs[-1]) > logged or not all(kept):
            advice = "return the value, keep it in a Variable, or use Python's loop or `if`"
            raise error(TraceError, f"{name} cannot print or change Python's data outside it: {advice}")
        return result

    return watched
