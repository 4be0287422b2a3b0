"""An object that a branch or a loop has chosen is still the same object."""

import operator

import numpy as np
import pytest
from follow.checks import POINTS, assert_as_in_python

import jitgrad as jg


class Particle:
    def __init__(self, position):
        self.position = position


QUESTIONS = {
    "is": lambda chosen, first: chosen is first,
    "equal": lambda chosen, first: chosen == first,
    "in": lambda chosen, first: chosen in [first],
    "count": lambda chosen, first: [first].count(chosen),
    "key": lambda chosen, first: {first: 1}.get(chosen, 0),
    "set": lambda chosen, first: len({chosen} & {first}),
    "set display": lambda chosen, first: len({chosen, first}),
    "dict comprehension": lambda chosen, first: len({x: x.position for x in (chosen, first)}),
    "keys from an iterator": lambda chosen, first: len(dict(zip([chosen, first], "ab"))),
    "in an iterator": lambda chosen, first: first in iter([chosen]),
    "in a dict's values": lambda chosen, first: first in {0: chosen}.values(),
    "equal dicts": lambda chosen, first: {0: chosen} == {0: first},
    "id": lambda chosen, first: id(chosen) == id(first),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_branch_chooses_an_object_and_not_its_copy(name):
    def f(x):
        first, second = Particle(x[0]), Particle(x[1])
        chosen = first if x[0] > 0 else second
        return chosen.position * (1 + QUESTIONS[name](chosen, first))

    assert_as_in_python(f, points=POINTS[:2], is_one_program=False)


@pytest.mark.parametrize(
    ("make", "read", "differ"),
    [
        (Particle, operator.attrgetter("position"), operator.is_not),
        (Particle, operator.attrgetter("position"), operator.ne),
        (lambda position: (position, 1.0), operator.itemgetter(0), operator.is_not),
        (lambda position: {"position": position}, operator.itemgetter("position"), operator.is_not),
    ],
)
def test_a_nest_over_all_other_items_skips_its_own_and_is_still_rolled(make, read, differ):
    def energy(x):
        particles, total = [make(position) for position in x], 0.0
        for p in particles:
            for q in particles:
                if differ(p, q):
                    total += np.cos(read(p) - read(q))
        return total

    x, compiled = np.arange(80.0) % 7, jg.jit(energy, "numpy")
    np.testing.assert_allclose(compiled(x), energy(x))
    assert len(str(compiled.program(x)).splitlines()) < 1000


def test_a_loop_over_numbers_finds_the_one_that_is_named():
    def f(x):
        numbers, total = [i / 100 for i in range(100)], 0.0
        for number in numbers:
            if number is not numbers[50]:
                total += np.sin(number * x).sum()
        return total

    assert_as_in_python(f, points=POINTS[:1], is_one_program=False)


def test_a_class_that_the_function_defines_is_new_at_each_call():
    def f(x):
        class State:
            count = 0

        State.count += 1
        if x[0] > 0:
            State.count += 2
        return x[1] * State.count

    assert_as_in_python(f)
