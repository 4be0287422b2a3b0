"""Takes a call's nest apart and builds its output, by the rows that `patterns` writes.

Each row has a place in `objects`, the items of a tuple that the entry owns. So an argument stays alive until the call
ends, whatever other threads do to its container, and dropping the tuple frees everything after any failure.
"""

from jitgrad.backends.cpu.blocks import (
    ANY_LENGTH,
    ANY_VALUE,
    ARRAY,
    CONVERTED,
    DICT,
    FILLED,
    STATIC,
    TUPLE,
    WORD,
    Pattern,
)
from jitgrad.backends.cpu.native.intrinsics import c_function, ints, invoke, native, octets, reader, two_words, words
from jitgrad.backends.native.vector import I32

# An object's type is the last word of its header. A container's length, a scalar's value or an array's fields follow.
HEADER, TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__
DATA, RANK, SHAPE, DTYPE = 0, 1, 2, 5  # the words of an array
DTYPE_KIND, DTYPE_SIZE = HEADER + WORD, 3  # a byte of a dtype, and a word after its header
EQUAL = 2

read_pattern = reader(Pattern)
incref, decref = c_function("Py_IncRef"), c_function("Py_DecRef")
new_tuple, call_with, call_without = map(c_function, ("PyTuple_New", "PyObject_CallOneArg", "PyObject_CallNoArgs"))
next_entry, compare = c_function("PyDict_Next", I32), c_function("PyObject_RichCompareBool", I32)


@native
def matches(patterns: int, count: int, objects: int) -> bool:
    """Whether the objects that are there match the first rows. If not, a conversion may have set an exception."""
    position = two_words()
    for i in range(count):
        form, kind, operand, number, length, start = read_pattern(patterns, i)
        value, children = words(objects)[i], objects + WORD * start
        fields = words(value + HEADER)
        if kind and fields[-1] != kind:
            return False
        if form == ARRAY:
            # A dtype may be another object, or in another byte order. The entry then makes a plain array.
            dtype = fields[DTYPE]
            differs = ints(value + HEADER)[2 * RANK] != length
            differs |= octets(dtype)[DTYPE_KIND] != octets(operand)[DTYPE_KIND]
            if differs | (words(dtype + HEADER)[DTYPE_SIZE] != words(operand + HEADER)[DTYPE_SIZE]):
                return False
            for axis in range(length):
                if words(start)[axis] not in (words(fields[SHAPE])[axis], ANY_LENGTH):
                    return False
        elif form == STATIC:
            if value != operand and number != ANY_VALUE and not (number and compare(value, operand, EQUAL) == 1):
                return False
        elif form == CONVERTED:
            words(children)[0] = converted = call_with(operand, value)
            if not converted:
                return False
        elif form in (TUPLE, DICT):
            if fields[0] << (form == DICT) != length:
                return False
            words(position)[0] = 0
            for j in range(length):
                if form == TUPLE:
                    words(children)[j] = words(value + TUPLE_ITEMS)[j]
                elif not j & 1:
                    next_entry(value, position, children + WORD * j, children + WORD * (j + 1))
                incref(words(children)[j])
    return True


@native
def build(patterns: int, count: int, objects: int, as_scalar: int) -> bool:
    """Makes the object of each row from its children's. The arrays are there. If it fails, an exception is set."""
    for i in range(count - 1, -1, -1):
        form, _, operand, store, length, start = read_pattern(patterns, i)
        children = words(objects + WORD * start)
        if form == ARRAY:
            value = words(objects)[i] if length else invoke(as_scalar, words(objects)[i])
        elif form == TUPLE:
            value = new_tuple(length)
        elif form == FILLED:
            value = call_without(operand)
        elif form == CONVERTED:
            value = call_with(operand, children[0])
        else:
            value = operand
            incref(value)
        words(objects)[i] = value
        if not value:
            return False
        for j in range(length):
            if form == TUPLE:
                words(value + TUPLE_ITEMS)[j], children[j] = children[j], 0
            elif form == FILLED and j & 1 and invoke(store, value, children[j - 1], children[j]) & 0xFFFFFFFF:
                return False
    return True
