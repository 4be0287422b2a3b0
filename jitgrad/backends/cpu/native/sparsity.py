"""The two searches behind a sparse Jacobian, which would take Python minutes. Arrays are of int64, by address."""

from jitgrad.backends.cpu.native.intrinsics import native, words

_SHORT_SEARCH = 256  # edges


@native
def _search(graph: int, root: int, stamp: int, most: int) -> int:
    """Leaves at the start of `found` the sources that a vertex reaches, and counts them. It gives -1 if that would take
    more than `most` edges."""
    block = words(graph)
    sources, first, last, edges = block[0], words(block[2]), words(block[3]), words(block[4])
    stamps, stack, found = words(block[5]), words(block[6]), words(block[7])
    stack[0], stamps[root], depth, count = root, stamp, 1, 0
    while depth:
        depth -= 1
        vertex = stack[depth]
        if 0 < vertex <= sources:
            found[count] = vertex
            count += 1
        most -= last[vertex] - first[vertex]
        if most < 0:
            return -1
        for k in range(first[vertex], last[vertex]):
            if stamps[edges[k]] != stamp:
                stamps[edges[k]], stack[depth] = stamp, edges[k]
                depth += 1
    return count


def shorten(graph: int, used: int, room: int) -> int:
    """Gives each vertex that reaches few sources edges straight to them, so that no long chain is walked twice."""
    block = words(graph)
    first, last, edges, found = words(block[2]), words(block[3]), words(block[4]), words(block[7])
    for vertex in range(block[0] + 1, block[1]):
        count = _search(graph, vertex, -vertex, _SHORT_SEARCH)
        if 0 <= count <= room - used:
            for k in range(count):
                edges[used + k] = found[k]
            first[vertex], last[vertex] = used, used + count
            used += count
    return 0


def reach(graph: int, roots: int, count: int, starts: int, columns: int, stamp: int) -> int:
    """Counts the sources that each root reaches, and lists them unless `columns` is zero."""
    found, ends = words(words(graph)[7]), words(starts)
    for i in range(count):
        length = _search(graph, words(roots)[i], stamp + i, 1 << 62)
        for k in range(length if columns else 0):
            words(columns)[ends[i] + k] = found[k] - 1
        ends[i + 1] = ends[i] + length
    return 0


def colour(lists: int, count: int, is_symmetric: int, result: int, work: int) -> int:
    """Gives each column in turn the first colour that no column which shares a row with it has.

    In a symmetric matrix, whose diagonal must be full, two may be alike if the row's own column has a lower colour:
    those two entries are then read from that column.
    """
    column_starts, rows = words(words(lists)[0]), words(words(lists)[1])
    row_starts, columns = words(words(lists)[2]), words(words(lists)[3])
    colours, forbidden, used = words(result), words(work), 0
    for column in range(count):
        left = used
        for i in range(column_starts[column], column_starts[column + 1]):
            row = rows[i]
            highest = colours[row] if is_symmetric and row < column else used
            for k in range(row_starts[row], row_starts[row + 1] if left else 0):
                other = colours[columns[k]]
                if 0 <= other <= highest and forbidden[other] != column:
                    forbidden[other] = column
                    left -= 1
        chosen = 0
        while forbidden[chosen] == column:
            chosen += 1
        colours[column], used = chosen, max(used, chosen + 1)
    return 0
