"""Moves work out of scans, so that each step does only what has to wait for the step before.

The gradient of a scan is written as a second scan that computes the body again. Where that would repeat a matmul, the
first scan keeps the values instead. Products that no later step waits for, such as the gradients of weights, become one
large product before or after the loop. These trade memory for time, so they stop at a limit, and leave the bodies that
`checkpoint` marks alone.
"""

from jitgrad.graph import build
from jitgrad.graph.body import staying, stride_of
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.patterns import constant_value
from jitgrad.graph.sizes import Span
from jitgrad.lower.loops.columns import turn_columns
from jitgrad.lower.loops.counters import slice_by_counters
from jitgrad.lower.loops.grids import fit_to_grids
from jitgrad.lower.loops.masks import settle_masks
from jitgrad.lower.loops.scans import Scan, copied_with, is_batchable, nbytes
from jitgrad.lower.loops.totals import sum_afterwards
from jitgrad.lower.products import product
from jitgrad.lower.rewrite import count_uses, signature
from jitgrad.lower.simplify import simplify
from jitgrad.lower.tuning import Tuning


def _twins(scan: Scan, earlier: Scan) -> dict[Node, Node]:
    """The nodes of a body that have, at every step, the value of one in the body of an earlier scan."""
    rows = {outer: x for x, outer in earlier.sliced.items()}
    items = {x: x.attributes["index"] for x in scan.sliced.values() if x.op == "item" and x.inputs[0] is earlier.node}
    rows |= {x: earlier.stacks[earlier.outputs[i]] for x, i in items.items() if earlier.outputs[i] in earlier.stacks}
    fixed = {outer: x for x, outer in earlier.fixed.items()}
    twins = {x: rows[outer] for x, outer in scan.sliced.items() if outer in rows}
    twins |= {x: fixed[outer] for x, outer in scan.fixed.items() if outer in fixed}
    known = {signature(x): x for x in earlier.nodes}
    for x in scan.nodes:
        if x.op != "argument" and all(y in twins for y in x.inputs):
            key = signature(x.with_inputs(tuple(twins[y] for y in x.inputs)))
            if key in known:
                twins[x] = known[key]
    return twins


def _reuse(scan: Scan, earlier: Scan) -> None:
    """Has the earlier scan keep the values that this one would compute again, unless they are cheap."""
    twins, nodes, varying = _twins(scan, earlier), scan.nodes, scan.depending_on(scan.sliced)
    if not any((x.primitive.product or x.primitive.routine) and x in twins and x in varying for x in nodes):
        return
    # An inner loop keeps its steps for one outer step at a time.
    known = {x for x in twins if not x.primitive.several and (x.op != "item" or x.inputs[0].primitive.routine)}
    own = ancestors(scan.roots, lambda x: x not in known)
    wanted = {*scan.roots, *(y for x in own for y in x.inputs)}
    for x in reversed(nodes):
        if x in wanted and x.primitive.view and x.op != "slice":
            wanted.update(x.inputs)
    kept, at_hand = [], set(scan.sliced)
    for x in nodes:
        if x not in varying or ((x.primitive.cheap or x.op == "gather") and at_hand.issuperset(x.inputs)):
            at_hand.add(x)
        elif x in wanted and x in known and x not in at_hand:
            at_hand.add(x)
            kept.append(x)
    if nbytes(kept) <= scan.room:
        scan.replace({x: scan.slice_of(earlier.item(twins[x])) for x in kept})


def _narrow(scan: Scan) -> None:
    """Computes only the part of a product that is used."""
    nodes, changes = scan.nodes, {}
    uses = count_uses(scan.roots, nodes)
    for x in nodes:
        if x.op == "slice" and x.inputs[0].primitive.product and uses[x.inputs[0]] == 1:
            (a, b), (*batch, rows, columns) = x.inputs[0].inputs, x.attributes["window"]
            depth = Span(0, a.shape[-1])
            sides = build.slice_of(a, (*batch, rows, depth)), build.slice_of(b, (*batch, depth, columns))
            changes[x] = product(*sides, x.inputs[0].line)
    scan.replace(changes)


def _values_ahead(scan: Scan, carry: Node) -> Node | None:
    """The first value and all later ones, of a carry that counts steps or that each step sets to one constant."""
    first, y = scan.first[carry], scan.following[carry]
    numbers = build.reshape(build.iota(scan.length + 1), (scan.length + 1, *[1] * len(carry.shape)))
    if constant_value(y) is not None and (carry.size == 1 or carry.dtype == build.BOOL):
        return build.elementwise("where", build.cast(numbers, build.BOOL), y, first)
    step, sign = stride_of(carry, y) or (y, 0)
    if sign and step.op == "constant":
        return build.elementwise(y.op, first, build.elementwise("multiply", build.cast(numbers, carry.dtype), step))
    return None


def _count_ahead(scan: Scan) -> None:
    """A carry whose values are known ahead of the loop becomes a slice, so that threads need not share it."""
    for carry in list(scan.following):
        if scan.room >= nbytes([carry]) and (values := _values_ahead(scan, carry)):
            order = Span(scan.length - 1, scan.length, -1) if scan.node.attributes["reverse"] else Span(0, scan.length)
            last = build.slice_of(values, build.along(values.shape, 0, Span(scan.length, 1)))
            scan.resolve({key: build.reshape(last, carry.shape) for key, x in scan.finals.items() if x is carry})
            scan.replace({carry: scan.slice_of(build.slice_of(values, build.along(values.shape, 0, order)))})
    scan.prune()


def _batch_products(scan: Scan, every: bool) -> None:
    """Does for all steps at once the products with fixed weights that no carry feeds, or that feed none."""
    nodes, varying = scan.nodes, scan.depending_on([*scan.first, *scan.sliced])
    lookups = {x for x in nodes if x.op == "gather" and x.inputs[0] not in varying}
    bound = scan.depending_on([*scan.first, *(x for x in nodes if x.inputs and not (is_batchable(x) or x in lookups))])
    room = scan.room // 4  # these moves gain the least
    # A step that has more rows than the weights do gains less from sharing them than it loses by leaving the cache.
    sides = {x: [y in varying for y in x.inputs] for x in nodes if x.primitive.product and len(x.shape) == 2}
    products = [x for x, (a, b) in sides.items() if a != b and (every or x.inputs[0].shape[1] > x.shape[b])]
    needed = set(ancestors([*scan.checks, *scan.following.values()]))
    late = scan.depending_on(x for x in products if x not in needed)
    inputs = {y for x in late for y in x.inputs if y in varying}
    if all(is_batchable(x) for x in late) and nbytes(late | inputs) <= room:
        scan.resolve({key: scan.over_steps(x, varying, late) for key, x in list(scan.stacks.items()) if x in late})
    early = [x for x in products if x in needed and x not in bound]
    bound |= scan.depending_on(lookups)
    early += [x for x in nodes if x.size == 1 and x.inputs and x in varying and x not in bound]
    moved = {x for x in ancestors(early) if x.inputs and x in varying}
    if nbytes(moved) <= room:
        scan.replace({x: scan.slice_of(scan.over_steps(x, varying, moved)) for x in early})
    scan.prune()


def _hoist(scan: Scan) -> None:
    """Computes once what no step changes. Views stay, except transposed weights, which each step would rearrange."""
    nodes = scan.nodes
    stay = staying(nodes, [*scan.first, *scan.sliced, *(x for x in nodes if x.op == "barrier")])
    moved = [x for x in nodes if x.inputs and x not in stay and not (x.primitive.view or x.primitive.several)]
    for weights in (x.inputs[1] for x in nodes if x.primitive.product and x in stay):
        views = {x.op for x in ancestors([weights], lambda x: x.primitive.view)}
        if "transpose" in views and "broadcast" not in views and build.viewed(weights) not in stay:
            moved.append(weights)
    scan.replace({x: scan.inside(scan.outside(x)) for x in moved})


def _join_masks_once(scan: Scan) -> None:
    """The last value of a carry that each step joins with one fixed mask needs no loop."""
    varying, last = scan.depending_on([*scan.first, *scan.sliced]), {}
    for key, carry in scan.finals.items():
        y = scan.following[carry]
        if y.op == "bitwise_or" and [x for x in y.inputs if x in varying] == [carry]:
            last[key] = y.with_inputs(tuple(scan.first[x] if x is carry else scan.outside(x) for x in y.inputs))
    scan.resolve(last)


def _improve(scan: Scan, scans: dict[Node, Scan], tuning: Tuning) -> None:
    scan.prune()
    settle_masks(scan)
    for source in dict.fromkeys(x.inputs[0] for x in scan.sliced.values() if x.op == "item"):
        if source in scans and scans[source].length == scan.length:
            scans[source].checkpointed |= scan.checkpointed
            _reuse(scan, scans[source])
    # The gradient of a sum over the steps reads nothing that the first loop made, but goes over the same slices.
    for earlier in scans.values() if any(x.primitive.routine for x in scan.nodes) else ():
        is_free = earlier.node.number < scan.node.number and not earlier.checkpointed
        if is_free and not set(scan.sliced.values()).isdisjoint(earlier.sliced.values()):
            _reuse(scan, earlier)
    turn_columns(scan)
    slice_by_counters(scan)
    if any(x.primitive.product for x in scan.nodes):
        scan.prune()
        sum_afterwards(scan, by_bands=tuning.counts_steps)
        _narrow(scan)
        _count_ahead(scan)
        _batch_products(scan, every=not tuning.counts_steps)
    _hoist(scan)
    if tuning.masks_loads:
        fit_to_grids(scan)
    _join_masks_once(scan)
    scan.resolve({key: scan.sliced[x] for key, x in scan.stacks.items() if x in scan.sliced})


def move_out_of_loops(graph: Graph, tuning: Tuning) -> Graph:
    """The graph must be simplified. Unless the backend counts steps, even products of many rows leave loops."""
    nodes = ancestors(graph.roots)
    scans = {x: Scan(x) for x in nodes if x.op == "scan" and x.attributes["length"] > 1}
    if not scans:
        return graph
    items = {x: set[int]() for x in scans}  # those of each that are used
    # Later nodes go first, since they decide what the earlier ones must keep.
    live, checks = set(graph.roots), dict.fromkeys(graph.checks)
    replaced: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in live:
            continue
        reached = [node]
        if scan := scans.get(node):
            scan.outputs = {i: x for i, x in scan.outputs.items() if i in items[node]}
            _improve(scan, scans, tuning)
            if not scan.checks:
                checks.pop(node, None)
            new, outputs = scan.closed()
            results = [outputs.get(i, build.constant(False, build.BOOL)) for i in range(max(outputs, default=0) + 1)]
            # A loop that can fail is a check, which must run even if no item is used.
            replaced[node] = build.bundle(results, new) if node in checks else build.bundle(results)
            reached = ancestors([replaced[node]], lambda x: x.number > nodes[-1].number)
        for x in reached:
            live.update(x.inputs)
            if x.op == "item" and x.inputs[0] in items:
                items[x.inputs[0]].add(x.attributes["index"])
    found = copied_with(filter(live.__contains__, nodes), replaced)
    graph = graph.map(found.__getitem__)
    graph.checks = [found[x].inputs[-1] if x in replaced else found[x] for x in checks]
    return simplify(graph)
