"""Numbers that follow from sizes known only at run time.

A `Symbolic` acts as the Python or NumPy number that it is for the sizes at hand, so code that works on sizes needs to
know nothing of it. Arithmetic gives an expression. A comparison gives the answer for the sizes at hand, and its
`Symbols` note that whatever is being built holds only for sizes with the same answer. Anything else, such as
`range(n)`, pins the number to its present value. So what is built is, for each size that it admits, the very thing that
plain ints would have given.

Integers are polynomials in atoms. An atom is a symbol, or any function of other numbers. Equal expressions are one
object.
"""

import contextlib
import functools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import Line, user_line

Monomial = tuple[int, ...]  # the numbers of its atoms, in order
Terms = dict[Monomial, int]
Range = tuple[Any, Any]  # both ends are included, and may be infinite

ANY: Range = -math.inf, math.inf
_NUMBERS = (int, float, complex, np.generic)


class Symbols:
    """The symbols of one piece of work, their expressions, and the conditions under which that work holds."""

    def __init__(self, values: Sequence[int], ranges: Iterable[Range]) -> None:
        self.atoms: list[Symbolic] = []
        self.ranges: dict[int, Range] = {}  # of each atom that is an int
        self.narrowed: dict[int, None] = {}  # the atoms whose ranges are conditions
        self.conditions: dict[tuple[int, Callable[..., Any]], tuple[Symbolic, Callable[..., Any], bool]] = {}
        self.required: list[Symbolic] = []  # what must be computed without an error, whether it is used or not
        self.needed_at: Line | None = None  # where the user's code first needed a plain number
        self.ragged: Any = None  # what answers for the expressions that depend on data
        self.is_open = True  # afterwards, an expression is only its value
        self._known: dict[Any, Symbolic] = {}
        self.symbols = [self._atom(x, None, (), within) for x, within in zip(values, ranges, strict=True)]
        self.narrowed = dict.fromkeys(range(len(values)))

    def _atom(self, value: Any, function: Any, arguments: tuple[Any, ...], within: Range) -> "Symbolic":
        number = len(self.atoms)
        terms: dict[tuple[int, ...], int] | None = {(number,): 1} if type(value) is int else None
        self.atoms.append(atom := Symbolic(self, value, terms, function, arguments, number))
        if terms:
            self.ranges[number], self._known[frozenset(terms.items())] = within, atom
        return atom

    def datum(self, value: int, within: Range) -> "Symbolic":
        """A ragged symbol, whose true value only the program will know."""
        (atom := self._atom(value, None, (), within)).is_ragged = True
        return atom

    def applied(self, function: Callable[..., Any], arguments: tuple[Any, ...], within: Range = ANY) -> "Symbolic":
        key = function, *map(_key, arguments)
        if key not in self._known:
            value = function(*map(hint, arguments))
            self._known[key] = atom = self._atom(value, function, arguments, within)
            atom.is_ragged = any(map(is_ragged, arguments))
            if function is pow and not atom.is_ragged:  # whose type depends on the signs of its operands
                self.assume(self.applied(type, (atom,)), _Equals(type(value)))
        return self._known[key]

    def polynomial(self, terms: Terms) -> Any:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._known:
            value = sum(factor * math.prod(self.atoms[i].value for i in x) for x, factor in terms.items())
            self._known[key] = Symbolic(self, value, terms)
            self._known[key].is_ragged = any(self.atoms[i].is_ragged for monomial in terms for i in monomial)
        return self._known[key]

    def range_of(self, terms: Terms) -> Range:
        low = high = 0
        for monomial, factor in terms.items():
            ends: Any = factor, factor
            for number in monomial:
                products = [a * b if a and b else 0 for a in ends for b in self.ranges[number]]
                ends = min(products), max(products)
            low, high = low + ends[0], high + ends[1]
        return low, high

    def assume(self, x: "Symbolic", test: Callable[[Any], Any]) -> bool:
        """The test's answer, which from now on is a condition."""
        answer = bool(test(x.value))
        self.conditions[id(x), test] = x, test, answer
        return answer

    def require_all(self) -> None:
        """Python would raise for `1 / (n - 5)` at 5, even if nothing came of it."""
        self.required = [
            x for x in self.atoms if x.function not in (None, operator.floordiv, min, max) and not x.is_ragged
        ]

    def narrow(self, number: int, low: Any, high: Any) -> None:
        known = self.ranges[number]
        self.ranges[number], self.narrowed[number] = (max(known[0], low), min(known[1], high)), None

    def is_natural(self, x: Any) -> bool:
        """Whether an int is at least zero."""
        if type(x) is int:
            return x >= 0
        low, high = self.range_of(x.terms)
        if low >= 0 or high < 0:
            return bool(low >= 0)
        if x.is_ragged:
            return bool(self.ragged.compared(x, is_equality=False))
        if not (line := _line(x.terms)):
            return self.assume(x, is_natural)
        number, slope, offset = line if x.value >= 0 else (line[0], -line[1], -line[2] - 1)
        self.narrow(number, *((-(offset // slope), math.inf) if slope > 0 else (-math.inf, offset // -slope)))
        return bool(x.value >= 0)

    def is_zero(self, x: Any) -> bool:
        if type(x) is int:
            return x == 0
        low, high = self.range_of(x.terms)
        if low > 0 or high < 0 or low == high:
            return bool(low == high == 0)
        if x.terms.get((), 0) % math.gcd(*[factor for monomial, factor in x.terms.items() if monomial]):
            return False
        if x.is_ragged:
            return bool(self.ragged.compared(x, is_equality=True))
        if _line(x.terms) and (x.value == 0 or 0 in (low, high)):
            return self.is_natural(x) and self.is_natural(-x)
        return self.assume(x, operator.not_)


def is_natural(x: int) -> bool:
    return x >= 0


class _Equals:
    """A test for one value, which tells apart even those that compare equal, such as 0.0 and -0.0."""

    def __init__(self, value: Any) -> None:
        self._text = repr(value)

    def __call__(self, value: Any) -> bool:
        return repr(value) == self._text


def _key(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_key, x))
    return (type(x), repr(x)) if type(x) is not Symbolic and isinstance(x, (*_NUMBERS, str)) else id(x)


def _line(terms: Terms) -> tuple[int, int, int] | None:
    """The atom, slope and offset of a polynomial that is linear in one atom."""
    monomial, *others = [x for x in terms if x]
    return None if others or len(monomial) > 1 else (monomial[0], terms[monomial], terms.get((), 0))


def _terms(x: Any) -> Terms | None:
    return x.terms if type(x) is Symbolic else {(): int(x)} if type(x) in (int, bool) else None


def _sum(a: Terms, b: Terms, sign: int = 1) -> Terms:
    return {**a, **{monomial: a.get(monomial, 0) + sign * factor for monomial, factor in b.items()}}


def _product(a: Terms, b: Terms) -> Terms:
    terms: Terms = {}
    for x, first in a.items():
        for y, second in b.items():
            monomial = tuple(sorted(x + y))
            terms[monomial] = terms.get(monomial, 0) + first * second
    return terms


def _leading(terms: Terms) -> Monomial:
    return max(terms, key=lambda monomial: (len(monomial), monomial[::-1]))


def _exact_quotient(a: Terms, b: Terms) -> Terms | None:
    quotient: Terms = {}
    divisor = _leading(b)
    while a := {monomial: factor for monomial, factor in a.items() if factor}:
        monomial = _leading(a)
        if Counter(divisor) - Counter(monomial) or a[monomial] % b[divisor]:
            return None
        term = {tuple(sorted((Counter(monomial) - Counter(divisor)).elements())): a[monomial] // b[divisor]}
        quotient, a = quotient | term, _sum(a, _product(term, b), -1)
    return quotient


def _floor_divide(symbols: Symbols, a: Terms, b: Terms) -> Any:
    """What divides exactly stays a polynomial, so that a reshape gives back the very lengths that went in."""
    divisor = symbols.polynomial(b)
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if (exact := _exact_quotient(a, b)) is not None:
        return symbols.polynomial(exact)
    if type(divisor) is not int or divisor < 0:
        dividend, (low, high) = symbols.polynomial(a), symbols.range_of(a)
        if low >= 0 and symbols.range_of(_sum(b, a, -1))[0] > 0:
            return 0
        within = (0, high) if low >= 0 and symbols.range_of(b)[0] > 0 else ANY
        return symbols.applied(operator.floordiv, (dividend, divisor), within)
    whole = {x: factor // divisor for x, factor in a.items() if factor % divisor == 0 or not x}
    rest = {x: factor for x, factor in _sum(a, whole, -divisor).items() if factor}
    common = math.gcd(divisor, *[factor for x, factor in rest.items() if x])
    rest, divisor = {x: factor // common for x, factor in rest.items()}, divisor // common
    low, high = (x if math.isinf(x) else x // divisor for x in symbols.range_of(rest))
    part = low if low == high else symbols.applied(operator.floordiv, (symbols.polynomial(rest), divisor), (low, high))
    return symbols.polynomial(whole) + part


def _remainder(symbols: Symbols, a: Terms, b: Terms) -> Any:
    return symbols.polynomial(a) - symbols.polynomial(b) * _floor_divide(symbols, a, b)


def _power(symbols: Symbols, a: Terms, b: Terms) -> Any:
    base, exponent = symbols.polynomial(a), symbols.polynomial(b)
    if type(exponent) is int and 0 <= exponent <= 4:
        return math.prod([base] * exponent)
    return symbols.applied(pow, (base, exponent))


def _extreme(choose: Callable[..., Any]) -> Callable[[Symbols, Terms, Terms], Any]:
    def rule(symbols: Symbols, a: Terms, b: Terms) -> Any:
        x, y = symbols.polynomial(a), symbols.polynomial(b)
        low, high = symbols.range_of(_sum(a, b, -1))
        if low >= 0 or high <= 0:
            return x if (low >= 0) == (choose is max) else y
        return symbols.applied(choose, (x, y), tuple(map(choose, symbols.range_of(a), symbols.range_of(b))))

    return rule


_ON_INTEGERS: dict[Callable[..., Any], Callable[[Symbols, Terms, Terms], Any]] = {
    operator.add: lambda symbols, a, b: symbols.polynomial(_sum(a, b)),
    operator.sub: lambda symbols, a, b: symbols.polynomial(_sum(a, b, -1)),
    operator.mul: lambda symbols, a, b: symbols.polynomial(_product(a, b)),
    operator.floordiv: _floor_divide,
    operator.mod: _remainder,
    pow: _power,
    min: _extreme(min),
    max: _extreme(max),
}


def derived(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, as an expression if an argument is one. The function depends on nothing else."""
    found = [x.symbols for x in arguments if type(x) is Symbolic]
    if not found:
        return function(*arguments)
    if (symbols := next((x for x in found if x.is_open), None)) is None:
        return function(*map(hint, arguments))
    if found.count(symbols) < len(found):
        return derived(
            function, *[pin(x) if type(x) is Symbolic and x.symbols is not symbols else x for x in arguments]
        )
    if len(arguments) == 1 and function is type(arguments[0].value):
        return arguments[0]
    if len(arguments) == 2 and (rule := _ON_INTEGERS.get(function)):
        a, b = map(_terms, arguments)
        if a is not None and b is not None:
            return rule(symbols, a, b)
    return symbols.applied(function, arguments)


def divides(divisor: Any, x: Any) -> bool:
    """Whether a size divides another whatever the symbols stand for."""
    if type(divisor) is int and type(x) is int:
        return x % divisor == 0
    return _exact_quotient(_terms(x) or {}, _terms(divisor) or {}) is not None


minimum, maximum = functools.partial(derived, min), functools.partial(derived, max)  # of two; they set no condition


def has_symbols(values: Iterable[Any]) -> bool:
    return Symbolic in map(type, values)


def is_ragged(x: Any) -> bool:
    """Whether it is an expression that depends on data; see `jitgrad.trace.ragged`."""
    return type(x) is Symbolic and x.is_ragged


def hint(x: Any) -> Any:
    """The value for the sizes at hand. It is for a choice that is right for every size, and changes no result."""
    return x.value if type(x) is Symbolic else x


def require(is_true: bool) -> None:
    """Takes a comparison that holds for the sizes at hand. Making it has made it a condition."""
    assert is_true


def bound(x: Any) -> int:
    """A plain number that a size does not exceed, with room for an expression to grow."""
    if type(x) is not Symbolic:
        return x
    require(x <= (most := 4 * x.value + 64))
    return most


@contextlib.contextmanager
def unrecorded(sizes: Iterable[Any]) -> Iterator[None]:
    """Within it these sizes are only their values, and no use of them becomes a condition."""
    paused = {x.symbols for x in sizes if type(x) is Symbolic and x.symbols.is_open}
    for symbols in paused:
        symbols.is_open = False
    try:
        yield
    finally:
        for symbols in paused:
            symbols.is_open = True


def pin(x: Any) -> Any:
    """The value for the sizes at hand, to which the work is from now on bound."""
    if type(x) is not Symbolic:
        return x
    if x.is_ragged:
        x.symbols.ragged.give_up(x)
    if x.symbols.is_open:
        if not x.symbols.needed_at and not isinstance(x.value, bool | np.bool_):
            x.symbols.needed_at = user_line()
        x.symbols.is_zero(x - x.value) if x.terms else x.symbols.assume(x, _Equals(x.value))
    return x.value


def integer(x: Any) -> Any:
    """`int`, which keeps an expression."""
    if type(x) is not Symbolic:
        return int(x)
    is_cast = isinstance(x.function, type) and issubclass(x.function, np.integer) and x.arguments[0].terms
    return x.arguments[0] if is_cast else derived(int, x)  # NumPy's cast of Python's int raises, and never wraps


def index(x: Any) -> Any:
    """`operator.index`, which keeps an expression."""
    value = operator.index(hint(x))
    return integer(x) if type(x) is Symbolic else value


def _binary(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def method(a: Any, b: Any) -> Any:
        if isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS):
            return derived(function, a, b)
        if isinstance(a, list | tuple | str) or isinstance(b, list | tuple | str):  # which a size repeats
            return function(pin(a), pin(b))
        return NotImplemented

    return method, lambda b, a: method(a, b)


def _comparison(function: Callable[..., Any], on_difference: Callable[[Symbols, Any], bool]) -> Callable[..., Any]:
    def method(self: "Symbolic", other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        symbols = self.symbols
        if symbols.is_open and self.terms:
            if type(other) is float and math.isinf(other):
                return function(0, other)
            if type(other) is int or (type(other) is Symbolic and other.terms and other.symbols is symbols):
                return on_difference(symbols, symbols.polynomial(_sum(self.terms, _terms(other) or {}, -1)))
        return pin(derived(function, self, other))

    return method


def _unary(function: Any) -> Callable[..., Any]:
    return lambda *operands: derived(function, *operands)


def _pinning(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(pin(self), *others)


class Symbolic:
    """An expression. An int has `terms`. An atom has a `number`, and unless it is a symbol a `function`."""

    __slots__ = ("arguments", "function", "is_ragged", "number", "symbols", "terms", "value")
    on_arrays: Callable[..., Any]  # a ufunc of expressions and plain arrays, which `jitgrad.trace` supplies

    def __init__(
        self,
        symbols: Symbols,
        value: Any,
        terms: Terms | None,
        function: Any = None,
        arguments: tuple[Any, ...] = (),
        number: int | None = None,
    ) -> None:
        self.symbols, self.value, self.terms, self.is_ragged = symbols, value, terms, False
        self.function, self.arguments, self.number = function, arguments, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance(n, int)` holds. Code in C looks at the real type, and so has to ask for the value."""
        return type(self.value)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __eq__ = _comparison(operator.eq, Symbols.is_zero)
    __ne__ = _comparison(operator.ne, lambda symbols, x: not symbols.is_zero(x))
    __ge__ = _comparison(operator.ge, Symbols.is_natural)
    __gt__ = _comparison(operator.gt, lambda symbols, x: symbols.is_natural(x - 1))
    __le__ = _comparison(operator.le, lambda symbols, x: symbols.is_natural(-x))
    __lt__ = _comparison(operator.lt, lambda symbols, x: not symbols.is_natural(x))
    __pos__, __invert__, __round__ = map(_unary, (operator.pos, operator.invert, round))
    __floor__, __ceil__, __trunc__ = map(_unary, (math.floor, math.ceil, math.trunc))
    __index__, __int__, __float__, __complex__ = map(_pinning, (operator.index, int, float, complex))
    __repr__, __str__, __format__ = map(_pinning, (repr, str, format))

    def __neg__(self) -> Any:
        return self * -1 if self.terms else derived(operator.neg, self)

    def __abs__(self) -> Any:
        return derived(max, self, -self) if self.terms else derived(abs, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0 if self.terms else pin(derived(bool, self)))

    def __hash__(self) -> int:
        """To the user's code it is a key by its value. jitgrad's own tables hold expressions by identity."""
        frame = sys._getframe(1)
        while (caller := frame.f_globals.get("__name__") or "") == "collections" and frame.f_back:  # as in a Counter
            frame = frame.f_back
        is_own = caller.startswith("jitgrad.") and not caller.startswith("jitgrad.follow.")
        return id(self) >> 4 if is_own else hash(pin(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        return found if name in ("dtype", "shape", "ndim", "size", "itemsize") else getattr(pin(self), name)

    def __copy__(self, memo: Any = None) -> "Symbolic":
        return self

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (pin(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(pin(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # A NumPy scalar's `==` passes itself as a 0-d array.
        inputs = tuple([x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs])
        is_plain_call = method == "__call__" and not kwargs and ufunc.nout == 1
        if is_plain_call and all(isinstance(x, _NUMBERS) for x in inputs):
            return derived(ufunc, *inputs)
        if is_plain_call and self.symbols.is_open:
            return Symbolic.on_arrays(ufunc, inputs)
        return getattr(ufunc, method)(*map(pin, inputs), **kwargs)
