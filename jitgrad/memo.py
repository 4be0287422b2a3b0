"""A function's results, kept in a dict."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """`memo[key]` is `function(key)`, at the cost of a look-up, which is less than that of a call of `functools.cache`.

    Beyond `most` keys it starts afresh, so that classes which are made again and again are freed.
    """

    def __init__(self, function: Callable[[Key], Value], most: float = float("inf")) -> None:
        self._function, self._most = function, most

    def __missing__(self, key: Key) -> Value:
        if len(self) > self._most:
            self.clear()
        return self.setdefault(key, self._function(key))
