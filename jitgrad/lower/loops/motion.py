"""Moves work out of scans, so that each step does only what has to wait for the step before.

The gradient of a scan is written as a second scan that computes the body again. Where that would repeat a matmul, the
first scan keeps the values instead. Products that no later step waits for, such as the gradients of weights, become one
large product before or after the loop. These trade memory for time, so they stop at a limit, and leave the bodies that
`checkpoint` marks alone.
"""

from jitgrad.graph import build
from jitgrad.graph.elementwise import COMPARISONS
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.lower.loops.scans import BATCHABLE, Scan, copied, nbytes
from jitgrad.lower.loops.totals import sum_afterwards
from jitgrad.lower.rewrite import count_uses, signature
from jitgrad.lower.simplify import simplify

_CHEAP = {"add", "subtract", "multiply", "negative", "where", "maximum", "minimum", "copy", "invert", "bitwise_and"}
_CHEAP |= {"bitwise_or", *COMPARISONS, "broadcast", "reshape", "transpose", "slice", "slide"}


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
        if x not in varying or (x.op in _CHEAP and at_hand.issuperset(x.inputs)):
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
        if x.op == "slice" and x.inputs[0].op == "matmul" and uses[x.inputs[0]] == 1:
            (a, b), (*batch, rows, columns) = x.inputs[0].inputs, x.attributes["window"]
            depth = range(a.shape[-1])
            sides = build.slice_of(a, (*batch, rows, depth)), build.slice_of(b, (*batch, depth, columns))
            changes[x] = Node("matmul", sides, x.shape, x.dtype, line=x.inputs[0].line)
    scan.replace(changes)


def _count_ahead(scan: Scan) -> None:
    """A carry that counts steps becomes a slice, so that threads need not share it."""
    for carry, y in list(scan.following.items()):
        if carry.dtype.kind in "iu" and not carry.shape and y.op == "add" and carry in y.inputs:
            step = y.inputs[1] if y.inputs[0] is carry else y.inputs[0]
            if step.op == "constant" and scan.room >= nbytes([carry]):
                numbers = build.cast(build.iota(scan.length + 1), carry.dtype)
                values = build.elementwise("add", scan.first[carry], build.elementwise("multiply", numbers, step))
                order = range(scan.length)[:: -1 if scan.node.attributes["reverse"] else 1]
                last = build.reshape(build.slice_of(values, (range(scan.length, scan.length + 1),)), ())
                scan.resolve({key: last for key, x in scan.finals.items() if x is carry})
                scan.replace({carry: scan.slice_of(build.slice_of(values, (order,)))})
    scan.prune()


def _batch_products(scan: Scan, every: bool) -> None:
    """Does for all steps at once the products with fixed weights that no carry feeds, or that feed none."""
    nodes, varying = scan.nodes, scan.depending_on([*scan.first, *scan.sliced])
    bound = scan.depending_on([*scan.first, *(x for x in nodes if x.inputs and x.op not in BATCHABLE)])
    room = scan.room // 4  # these moves gain the least
    # A step that has more rows than the weights do gains less from sharing them than it loses by leaving the cache.
    products = [x for x in nodes if x.op == "matmul" and x.inputs[1] not in varying and x in varying]
    products = [x for x in products if len(x.shape) == 2 and (every or x.inputs[0].shape[1] > x.shape[0])]
    needed = set(ancestors([*scan.checks, *scan.following.values()]))
    late = scan.depending_on(x for x in products if x not in needed)
    inputs = {y for x in late for y in x.inputs if y in varying}
    if all(x.op in BATCHABLE for x in late) and nbytes(late | inputs) <= room:
        scan.resolve({key: scan.over_steps(x, varying, late) for key, x in list(scan.stacks.items()) if x in late})
    early = [x for x in products if x in needed and x not in bound]
    early += [x for x in nodes if x.size == 1 and x.inputs and x in varying and x not in bound]
    moved = {x for x in ancestors(early) if x.inputs and x in varying}
    if nbytes(moved) <= room:
        scan.replace({x: scan.slice_of(scan.over_steps(x, varying, moved)) for x in early})
    scan.prune()


def _hoist(scan: Scan) -> None:
    """Computes once what no step changes. Views stay, except transposed weights, which each step would rearrange."""
    nodes = scan.nodes
    bound = scan.depending_on([*scan.first, *scan.sliced, *(x for x in nodes if x.inputs and x.op not in BATCHABLE)])
    fixed = [x for x in nodes if x.inputs and not x.primitive.view]
    for weights in (x.inputs[1] for x in nodes if x.op == "matmul"):
        views = {x.op for x in ancestors([weights], lambda x: x.primitive.view)}
        if "transpose" in views and "broadcast" not in views:
            fixed.append(weights)
    scan.replace({x: scan.inside(scan.outside(x)) for x in fixed if x not in bound})


def _improve(scan: Scan, scans: dict[Node, Scan], batches_all: bool) -> None:
    scan.prune()
    for source in dict.fromkeys(x.inputs[0] for x in scan.sliced.values() if x.op == "item"):
        if source in scans and scans[source].length == scan.length:
            scans[source].checkpointed |= scan.checkpointed
            _reuse(scan, scans[source])
    if any(x.op == "matmul" for x in scan.nodes):
        scan.prune()
        sum_afterwards(scan, by_bands=not batches_all)
        _narrow(scan)
        _count_ahead(scan)
        _batch_products(scan, batches_all)
    _hoist(scan)
    scan.resolve({key: scan.sliced[x] for key, x in scan.stacks.items() if x in scan.sliced})


def move_out_of_loops(graph: Graph, batches_all: bool) -> Graph:
    """The graph must be simplified. With `batches_all`, products leave their loops however many rows a step has."""
    nodes = ancestors(graph.roots)
    scans = {x: Scan(x) for x in nodes if x.op == "scan" and x.attributes["length"] > 1}
    if not scans:
        return graph
    # Later scans go first, since they decide what the earlier ones must keep.
    live, items = set(graph.roots), {x: set[int]() for x in scans}
    replaced: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in live:
            continue
        reached = [node]
        if scan := scans.get(node):
            scan.outputs = {i: x for i, x in scan.outputs.items() if i in items[node]}
            _improve(scan, scans, batches_all)
            loop, outputs = scan.closed()
            results = [outputs.get(i, build.constant(False, build.BOOL)) for i in range(max(outputs, default=0) + 1)]
            # A loop that can fail is a check, which must run even if no item is used.
            replaced[node] = build.bundle(results, loop) if scan.checks else build.bundle(results)
            reached = ancestors([replaced[node]], lambda x: x.number > nodes[-1].number)
        for x in reached:
            live.update(x.inputs)
            if x.op == "item" and x.inputs[0] in scans:
                items[x.inputs[0]].add(x.attributes["index"])
    found: dict[Node, Node] = {}
    for node in filter(live.__contains__, nodes):
        found[node] = copied([replaced.get(node, node)], found)[replaced.get(node, node)]
    checks = [
        found[x].inputs[-1] if x in scans else found[x] for x in graph.checks if x not in scans or scans[x].checks
    ]
    graph = graph.map(found.__getitem__)
    graph.checks = checks
    return simplify(graph)
