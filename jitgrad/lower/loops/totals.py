"""Running totals in a scan, such as the gradients of its weights, summed over the steps before anything else.

A sum of products is then one product after the loop, and no step has to add up the rows of a batch.
"""

from jitgrad.errors import Line
from jitgrad.graph import build, masks
from jitgrad.graph.body import Body
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitives.updates import merged
from jitgrad.lower.loops.bands import band_count
from jitgrad.lower.loops.scans import Scan, nbytes
from jitgrad.lower.products import product

_SMALL_STEP = 1 << 20  # bytes of a step's values that stay in cache
_FEWEST_WEIGHTS = 1 << 12
_MOST_SCATTERED = 4  # times the size of a total, in the values of all the steps


def _additions(scan: Scan, carry: Node) -> list[Node] | None:
    """The nodes that add to a carry, if steps do nothing else to it, and nothing else reads it."""
    changed, x, found = scan.depending_on([carry]), scan.following[carry], []
    others = [*scan.checks, *scan.stacks.values(), *(y for other, y in scan.following.items() if other is not carry)]
    while x is not carry:
        inputs = [y for y in x.inputs if y in changed]
        updates = x.op == "scatter" or (x.op == "place" and x.attributes["add"])
        if not (x.op in ("add", "reshape") or (updates and x.inputs[0] in changed)) or len(inputs) != 1:
            return None
        found.append(x)
        (x,) = inputs
    return found if changed.isdisjoint(others) else None


def _scatters_of_products(scan: Scan) -> set[Node]:
    """Those whose values are few enough to keep for every step."""
    after = set() if scan.checkpointed else scan.depending_on([x for x in scan.nodes if x.primitive.product])
    scatters = [x for x in scan.nodes if x.op == "scatter" and x.inputs[2] in after]
    return {x for x in scatters if x.inputs[2].size * scan.length <= _MOST_SCATTERED * x.size}


def _running_totals(scan: Scan) -> list[Node]:
    """A total that scatters add to counts if it gets products. Each scatter then becomes a term of its own."""
    totals, changes, movable = [], {}, _scatters_of_products(scan)
    for carry in scan.following:
        if carry.dtype.kind == "f" and (chain := _additions(scan, carry)) is not None:
            scatters = [x for x in chain if x.op == "scatter"]
            terms = [build.viewed(y) for x in chain if x.op == "add" for y in x.inputs]
            if movable.issuperset(scatters) or any(x.primitive.product for x in terms):
                totals.append(carry)
                for x in scatters:
                    changes[x] = build.elementwise("add", x.inputs[0], x.with_inputs((build.zeros(x), *x.inputs[1:])))
    scan.replace(changes)
    return totals


def _swapped(x: Node) -> Node:
    rank = len(x.shape)
    axes = (*range(rank - 2), rank - 1, rank - 2)
    return x.inputs[0] if x.op == "transpose" and x.attributes["axes"] == axes else build.transpose(x, axes)


def _by_rows(steps: Node) -> Node:
    """Joins the rows of every step's matrices into those of one."""
    last = len(steps.shape) - 1
    x = build.transpose(steps, (*range(1, last - 1), 0, last - 1, last))
    return build.reshape(x, (*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1]))


def _banded(wide: Node, narrow: Node, bands: int, line: Line | None) -> Node:
    """The sum over the steps of `wide.T @ narrow`, from one product for each band of rows.

    The thread that took a band through the loop then reads it. The wide side is read where it lies.
    """
    steps, rows, _ = wide.shape
    left, right = (build.reshape(x, (steps, bands, rows // bands, x.shape[-1])) for x in (wide, narrow))
    sides = build.transpose(left, (1, 3, 0, 2)), _by_rows(right)
    parts = product(*sides, line, folds=(1, 2))
    return build.reshape(build.reduce("sum", parts, (0,)), parts.shape[1:])


def _summed_product(node: Node, a: Node, b: Node, by_bands: bool) -> Node:
    """From the sides of every step, with the first transposed."""
    bands = band_count(a.shape[-2]) if by_bands and len(node.shape) == 2 and 1 not in node.shape else 1
    if bands == 1 or 2 * bands * node.size > a.size + b.size:  # partial results must be small beside their sides
        return product(_swapped(_by_rows(a)), _by_rows(b), node.line)
    return _banded(a, b, bands, node.line) if a.size >= b.size else _swapped(_banded(b, a, bands, node.line))


def _scattered_afterwards(scan: Scan, x: Node, varying: set[Node]) -> Node:
    """The steps only stack their values, so a product that makes those can leave the loop."""
    index, values = (merged(scan.over_steps(y, varying), x.attributes["axis"]) for y in x.inputs[1:])
    return x.with_inputs((build.zeros(x), index, values))


def _unmasked(product: Node, varying: set[Node]) -> Node | None:
    """A product with some of a fixed matrix, as in `w[:, i:] @ x`, in terms of one with all of that.

    The mask moves to the other side. That is wrong if the matrix is not finite, and then the steps do as they did.
    """
    for side, x in enumerate(product.inputs):
        turn = build.matrix_transpose if x.op == "transpose" else lambda y: y
        weights, mask = masks.selection(x.inputs[0] if x.op == "transpose" else x)
        if not mask or weights in varying or len(x.shape) != 2 or x.size < _FEWEST_WEIGHTS:
            continue
        if turn(mask).shape[side] != 1:
            continue
        other, order = masks.applied(build.matrix_transpose(turn(mask)), product.inputs[1 - side]), 1 - 2 * side
        finite = build.elementwise("equal", build.elementwise("subtract", weights, weights), build.zeros(weights))
        finite = build.reshape(build.reduce("min", finite, (0, 1)), ())
        given = [build.parameter(y) for y in (mask, weights, other)]
        as_written = build.matmul(*(turn(masks.applied(given[0], given[1])), given[2])[::order])
        bodies = {"if_true": Body(given, [build.zeros(product)]), "if_false": Body(given, [as_written])}
        branch = build.apply("cond", finite, mask, weights, other, outputs=build.outputs_like([product]), **bodies)
        whole = product.with_inputs((turn(weights), other)[::order])
        return build.elementwise("where", finite, whole, build.items(branch)[0])
    return None


def _needed(scan: Scan, totals: list[Node]) -> set[Node]:
    """What the steps need, apart from the totals."""
    others = [y for x, y in scan.following.items() if x not in totals]
    return set(ancestors([*scan.checks, *scan.stacks.values(), *others]))


def _unmask_weights(scan: Scan, totals: list[Node]) -> None:
    """In the products that no later step waits for."""
    varying, needed = scan.depending_on([*scan.first, *scan.sliced]), _needed(scan, totals)
    products = [x for x in scan.nodes if x.primitive.product and x not in needed and x.dtype.kind == "f"]
    scan.replace({x: found for x in products if (found := _unmasked(x, varying))})


def sum_afterwards(scan: Scan, by_bands: bool) -> None:
    """`by_bands` suits a backend whose threads each take a band of rows through the loop."""
    totals = _running_totals(scan)
    _unmask_weights(scan, totals)
    varying, needed = scan.depending_on([*scan.first, *scan.sliced]), _needed(scan, totals)
    movable = {x for x in scan.nodes if x.primitive.product and x not in needed and varying.issuperset(x.inputs)}
    # Terms that cancel lose digits if each is summed over the steps by itself, so that must gain something.
    gaining = {
        "add": scan.depending_on([*totals, *movable, *(x for x in scan.nodes if x.op == "sum")]),
        "subtract": scan.depending_on(movable),
        "negative": varying,
    }

    def is_linear(x: Node) -> bool:
        if x.op == "sum":
            return nbytes(x.inputs) <= _SMALL_STEP
        # A slice is summed as it stands, since that is less work than summing its array.
        primitive = x.primitive
        rearranges = primitive.moves and not (primitive.indexed or primitive.opaque) and x.op != "slice"
        return rearranges or (x in gaining.get(x.op, ()) and x not in needed)

    ends = [scan.following[x] for x in totals]
    linear = ancestors(ends, is_linear)
    terms = [x for x in dict.fromkeys([*ends, *(y for x in linear for y in x.inputs)]) if not is_linear(x)]
    found, stacked = {x: scan.first[x] for x in totals}, set[Node]()
    for x in filter(movable.__contains__, terms):
        sides = set(map(build.viewed, x.inputs)).difference(scan.sliced)
        if nbytes(stacked | sides) <= scan.room and nbytes(x.inputs) <= max(_SMALL_STEP, 2 * nbytes([x])):
            stacked |= sides
            a, b = (scan.over_steps(side, varying) for side in x.inputs)
            found[x] = _summed_product(x, _swapped(a), b, by_bands)
    scatters = filter(_scatters_of_products(scan).__contains__, terms)
    found |= {x: _scattered_afterwards(scan, x, varying) for x in scatters if build.is_constant(x.inputs[0], 0)}
    found |= {x: x if build.is_constant(x, 0) else scan.accumulated(x) for x in terms if x not in found}
    for x in linear:
        inputs = tuple(found[y] for y in x.inputs)
        nonzero = [y for y in inputs if not build.is_constant(y, 0)]
        found[x] = nonzero[0] if x.op == "add" and len(nonzero) == 1 else x.with_inputs(inputs)
    scan.resolve({key: found[scan.following[x]] for key, x in scan.finals.items() if x in totals})
    scan.prune()
