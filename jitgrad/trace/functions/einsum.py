"""`einsum`, as a series of matrix products in a cheap order."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.trace.array import Array
from jitgrad.trace.functions.arrangement import diagonal
from jitgrad.trace.functions.products import matmul
from jitgrad.trace.functions.shapes import array
from jitgrad.trace.inputs import supported
from jitgrad.trace.mutation import viewable
from jitgrad.trace.operand import implements

Labels = list[int]  # one an axis; those that an ellipsis stands for are negative, counted from its end

_MOST_SEARCHED = 6  # with more operands than this, each step takes the pair that looks best


class _Term(NamedTuple):
    value: Array
    labels: Labels

    def arranged(self, *groups: Labels) -> Array:
        """The value with one axis for each group of labels."""
        lengths = dict(zip(self.labels, self.value.shape))
        ordered = self.value.transpose([self.labels.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(lengths[label] for label in group) for group in groups])


def _parsed(text: str) -> list[Any]:
    parts = [Ellipsis if letter == "\0" else letter for letter in text.replace("...", "\0")]
    if not all(part is Ellipsis or (part.isascii() and part.isalpha()) for part in parts):
        raise error(ValueError, f"einsum subscripts must be letters or '...', not {text!r}")
    return [part if part is Ellipsis else ord(part) for part in parts]


def _subscripts(arguments: tuple[Any, ...]) -> tuple[Sequence[Any], list[list[Any]], list[Any] | None]:
    """The operands, their subscripts and those of the result, from either of NumPy's two notations."""
    if not isinstance(arguments[0], str):
        paired = len(arguments) // 2 * 2
        output = list(arguments[-1]) if len(arguments) % 2 else None
        return arguments[:paired:2], list(map(list, arguments[1:paired:2])), output
    left, arrow, right = arguments[0].replace(" ", "").partition("->")
    inputs = list(map(_parsed, left.split(",")))
    if len(inputs) != len(arguments) - 1:
        raise error(ValueError, f"einsum has subscripts for {len(inputs)} operands, but was given {len(arguments) - 1}")
    return arguments[1:], inputs, _parsed(right) if arrow else None


def _spelled_out(subscripts: list[Any], rank: int) -> Labels:
    hidden = rank - len(subscripts) + subscripts.count(Ellipsis)
    labels = [label for part in subscripts for label in (range(-hidden, 0) if part is Ellipsis else [int(part)])]
    if len(labels) != rank or subscripts.count(Ellipsis) > 1:
        raise error(ValueError, f"einsum's subscripts do not fit an array of {rank} dimensions")
    return labels


def _without_repeats(term: _Term) -> _Term:
    value, labels = term
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            if value.shape[first] != value.shape[second]:
                raise error(ValueError, f"einsum repeats a subscript on unequal axes of shape {value.shape}")
            others = [label for i, label in enumerate(labels) if i not in (first, second)]
            return _without_repeats(_Term(diagonal(value, 0, first, second), [*others, labels[first]]))
    return term


def _summed(term: _Term, needed: set[int]) -> _Term:
    axes = tuple(i for i, label in enumerate(term.labels) if label not in needed)
    value = term.value.sum(axes, term.value.dtype) if axes else term.value
    return _Term(value, [label for label in term.labels if label in needed])


def _contracted(a: _Term, b: _Term, needed: set[int], lengths: dict[int, int]) -> _Term:
    batch, inner = ([x for x in a.labels if x in b.labels and (x in needed) == kept] for kept in (True, False))
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    each = [[label] for label in batch]  # batch axes stay apart, as joining them could cost a copy
    left, right = a.arranged(*each, rows, inner), b.arranged(*each, inner, columns)
    labels = batch + rows + columns
    return _Term((matmul(left, right) if inner else left * right).reshape([lengths[x] for x in labels]), labels)


def _plan(terms: list[set[int]], output: set[int], lengths: dict[int, int]) -> tuple[int, list[tuple[int, int]]]:
    """The number of multiplications, and the pairs to contract. Each result goes to the end of the list."""

    def size(labels: set[int]) -> int:
        return math.prod(lengths[label] for label in labels)

    steps = []
    for i, j in itertools.combinations(range(len(terms)), 2):
        rest, both = [term for k, term in enumerate(terms) if k not in (i, j)], terms[i] | terms[j]
        result = both & output.union(*rest)
        growth = not terms[i] & terms[j], size(result) - size(terms[i]) - size(terms[j])
        steps.append((growth, size(both), (i, j), [*rest, result]))
    plans = []
    for _, cost, pair, remaining in steps if len(terms) <= _MOST_SEARCHED else [min(steps)]:
        later, pairs = _plan(remaining, output, lengths)
        plans.append((cost + later, [pair, *pairs]))
    return min(plans, default=(0, []))


def _output(subscripts: list[Any] | None, terms: list[_Term]) -> Labels:
    counts = Counter(label for term in terms for label in term.labels)
    hidden = sum(label < 0 for label in counts)
    if subscripts is None:
        return sorted(label for label, count in counts.items() if label < 0 or count == 1)
    if hidden and Ellipsis not in subscripts:
        raise error(ValueError, "einsum's output needs '...' for the axes that '...' stands for in its operands")
    labels = _spelled_out(subscripts, len(subscripts) + (hidden - 1) * subscripts.count(Ellipsis))
    if len(set(labels)) < len(labels) or not counts.keys() >= set(labels):
        raise error(ValueError, "each subscript of einsum's output must appear there once, and in an operand")
    return labels


@implements(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Array:
    """The order of the products is always chosen here, whatever `optimize` says."""
    given, inputs, wanted = _subscripts(operands)
    values = list(map(viewable, given))
    dtype = np.result_type(*(x.dtype for x in values)) if dtype is None else supported(dtype)
    values = [x if x.dtype == dtype else array(x, dtype) for x in values]
    terms = [_Term(x, _spelled_out(subscripts, x.ndim)) for x, subscripts in zip(values, inputs)]
    output = _output(wanted, terms)
    terms = list(map(_without_repeats, terms))
    lengths: dict[int, int] = {}
    for label, length in (pair for term in terms for pair in zip(term.labels, term.value.shape)):
        if lengths.get(label, 1) not in (1, length) and length != 1:
            raise error(ValueError, f"einsum cannot match shapes {' and '.join(str(x.shape) for x in values)}")
        lengths[label] = lengths.get(label, 1) if length == 1 else length
    for i, (value, labels) in enumerate(terms):  # an axis that broadcasts is dropped
        kept = [label for label, length in zip(labels, value.shape) if length == lengths[label]]
        terms[i] = _Term(value.reshape([lengths[label] for label in kept]), kept)

    def needed(others: list[_Term]) -> set[int]:
        return set(output).union(*(term.labels for term in others))

    terms = [_summed(term, needed(terms[:i] + terms[i + 1 :])) for i, term in enumerate(terms)]
    for i, j in _plan([set(term.labels) for term in terms], set(output), lengths)[1]:
        second, first = terms.pop(j), terms.pop(i)
        terms.append(_contracted(first, second, needed(terms), lengths))
    return terms[0].arranged(*([label] for label in output))
