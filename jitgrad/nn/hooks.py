"""Functions that run before and after a Module's `forward`.

A Module keeps them in a tuple, which is replaced when they change, so that the guards of compiled code notice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jitgrad.errors import error
from jitgrad.follow import followed
from jitgrad.trace.journal import MISSING, Attribute


class Hook(NamedTuple):
    """A function, and how to call it."""

    function: Callable[..., Any]
    is_before: bool
    with_kwargs: bool


class RemovableHandle:
    """Holds a hook on a Module until `remove()`, or until the end of a `with` block."""

    def __init__(self, module: Any, hook: Hook, prepend: bool) -> None:
        if not callable(hook.function):
            raise error(TypeError, f"a hook must be a function, not {type(hook.function).__name__}")
        self._module, self._hook = module, hook
        self._set((hook, *module._forward_hooks) if prepend else (*module._forward_hooks, hook))

    def _set(self, hooks: tuple[Hook, ...]) -> None:
        Attribute(self._module, "_forward_hooks").write(hooks or MISSING)

    def remove(self) -> None:
        """Takes the hook off. Once the last has gone, the traces from before the first are valid again."""
        self._set(tuple(x for x in self._module._forward_hooks if x is not self._hook))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.remove()


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's `forward`, on what the hooks before it return, and then replaced by what those after it return."""
    for hook in [x for x in module._forward_hooks if x.is_before]:
        if (result := followed(hook.function)(module, args, *[kwargs] * hook.with_kwargs)) is None:
            continue
        if not hook.with_kwargs:
            args = result if isinstance(result, tuple) else (result,)
        elif isinstance(result, tuple) and len(result) == 2:
            args, kwargs = result
        else:
            raise error(TypeError, "a pre-hook with with_kwargs=True must return None or a pair (args, kwargs)")
    output = followed(module.forward)(*args, **kwargs)
    for hook in [x for x in module._forward_hooks if not x.is_before]:
        if (result := followed(hook.function)(module, args, *[kwargs] * hook.with_kwargs, output)) is not None:
            output = result
    return output
