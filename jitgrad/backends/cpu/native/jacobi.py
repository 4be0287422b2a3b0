"""The singular value decomposition of a small matrix, by Jacobi's rotations. LAPACK takes several times as long."""

import math

import numpy as np

from jitgrad.backends.cpu.native.intrinsics import elements_of, ints, octets, words

_MOST_SWEEPS = 20
_ORTHOGONAL = 2.0**-100  # the square of a cosine
_SMALLEST_SHARE = 1e-20  # of squared singular values. Below it, LAPACK's own rounding should decide the rank
_SMALLEST, _LARGEST = 1e-100, 1e100  # of a squared singular value, so that no product leaves the range

LETTER_N = ord("N")

floats = elements_of(np.dtype(np.float64))


def jacobi(arguments: int, work: int) -> int:
    """Does the work of `dgesdd` with the job N or S, up to signs, and returns one; or else changes nothing."""
    given = words(arguments)
    m, n, a, rows = ints(given[1])[0], ints(given[2])[0], floats(given[3]), floats(work)
    count, length, vectors = min(m, n), max(m, n), octets(given[0])[0] != LETTER_N
    width, squares = length + count * vectors, floats(work + 8 * count * (m + n))
    # Each row holds one of the matrix's longer lines, and then a row of the identity that turns with it.
    for i in range(count):
        for j in range(width):
            rows[i * width + j] = j - length == i if j >= length else a[i * m + j] if m >= n else a[j * m + i]
    for sweep in range(_MOST_SWEEPS):
        settled = True
        for p in range(0, count * width, width):
            for q in range(p + width, count * width, width):
                first = second = product = 0.0
                for j in range(length):
                    x, y = rows[p + j], rows[q + j]
                    first, second, product = first + x * x, second + y * y, product + x * y
                if product * product > _ORTHOGONAL * first * second:
                    half = (second - first) / 2
                    side = half + math.copysign(math.sqrt(half * half + product * product), half)
                    scale, settled = 1 / math.sqrt(side * side + product * product), False
                    cosine, sine = side * scale, product * scale
                    for j in range(width):
                        x, y = rows[p + j], rows[q + j]
                        rows[p + j], rows[q + j] = cosine * x - sine * y, sine * x + cosine * y
        if settled:
            break
        if sweep == _MOST_SWEEPS - 1:
            return 0
    total = 0.0
    for i in range(count):
        squares[i] = 0
        for j in range(length):
            squares[i] += rows[i * width + j] ** 2
        total += squares[i]
    for i in range(count):
        if not (max(_SMALLEST, _SMALLEST_SHARE * total) < squares[i] < _LARGEST):
            return 0
    s, u, vt = floats(given[5]), floats(given[6]), floats(given[8])
    for i in range(count):
        place, size = 0, math.sqrt(squares[i])
        for j in range(count):
            place += squares[j] > squares[i] or (squares[j] == squares[i] and j < i)
        s[place] = size
        for j in range(width * vectors):
            x, k = (rows[i * width + j] / size, j) if j < length else (rows[i * width + j], j - length)
            if (j < length) == (m >= n):
                u[place * m + k] = x
            else:
                vt[k * count + place] = x
    ints(given[13])[0] = 0
    return 1
