"""The steps that hold other steps: loops, branches and transforms. And whole scripts, made of both kinds.

A function's parameters take the names of the values that they stand for, so its body is written like any other code.
"""

import warnings
from functools import partial

import numpy as np
from fuzz import hazards, steps, thresholds
from fuzz.author import Author
from fuzz.reference import SMALL
from fuzz.scripts import Line


def _listed(names):
    return f"[{', '.join(names)}]"


def _step(a, nesting):
    if a.scope.eager and a.chance(0.3):
        a.write(1, [branch, hazards.scaling])
    else:
        a.write(1, NESTED if a.chance(nesting) else a.theme)


def _body(a, most=4):
    """Writes some steps, and returns the values that they leave unused."""
    since = len(a.scope.pool)
    for _ in range(a.randint(1, most)):
        _step(a, a.nesting / a.scope.depth)
    return a.unused(since)


def _results(a, text, *groups):
    """Runs a line with a list of new names for each group."""
    names = [[a.name() for _ in group] for group in groups]
    flat = [name for group in names for name in group]
    a.do(f"{', '.join(map(_listed, names))} = {text}", flat)
    a.scope.pool += flat


def _like(a, name, model):
    """A value with the shape and dtype of `model`, made from the one named."""
    shape, dtype = a.script.types[model]
    name = a.fitted(name, shape, dtype)
    return name if a.values[name].shape == shape else a.view(f"np.broadcast_to({name}, {shape})")


def _carries(a):
    names = [a.pick(lambda x: x.ndim == 2 or a.chance(0.4))[0] for _ in range(a.choice((1, 1, 2, 3)))]
    return list(dict.fromkeys(names))


def _following(a, carries, ends):
    """The next value of each carry. Floats stay small, or are running totals."""
    found = []
    for carry in carries:
        shape, dtype = a.script.types[carry]
        if shape and a.chance(0.2):
            a.scope.pool.append(a.let(f"{a.pick()[0]}.sum()", pooled=False))
            found.append(steps.patched(a, carry))
            continue
        end = a.fitted(ends.pop() if ends else a.pick()[0], shape, dtype)
        forms = ["{0} + {1}", "{1}"] if dtype.kind != "f" else ["np.tanh({1})", "np.tanh({0} + {1})", "{0} / 2 + {1}"]
        found.append(_like(a, a.let(a.choice(forms).format(carry, end)), carry) if a.chance(0.9) else carry)
    if len({a.script.types[x] for x in carries}) == 1 and a.chance(0.3):
        a.shuffle(found)
    return found


def _sequences(a, count, anywhere):
    """Arrays to walk along, each with its axis and an example of a row, and the length of the walk."""
    length, found = a.choice((1, 2, 3, 3, 4, 5, *(8, 17) * (a.scope.repeats == 1))), []
    for _ in range(count):
        name, x = a.pick()
        axes = [i for i, n in enumerate(x.shape) if n == length or (not found and 0 < n < 10)]
        axes = [i for i in axes if anywhere or i == 0]
        if axes and a.chance(0.6):
            axis = a.choice(axes)
            length = x.shape[axis]
        else:
            shape = x.shape if a.chance(0.5) else (*x.shape[:-1], a.length())
            axis = a.randint(0, len(shape)) * anywhere
            name = a.new((*shape[:axis], length, *shape[axis:]), a.dtype())
        a.bind(row := a.name(), np.take(a.values[name], 0, axis))
        found.append((name, axis, row))
    return *(zip(*found) if found else ((), (), ())), length


def _unpack(a, names, source):
    a.script.lines.append(Line(a.scope.depth, f"{_listed(names)} = {source}"))
    a.scope.pool += names


def scan(a):
    carries = _carries(a)
    xs, _, rows, length = _sequences(a, a.choice((0, 1, 1, 2)), anywhere=False)
    counters = [a.view(f"np.full((), {a.randint(0, 2)}, like=like)", False)] if a.chance(0.25) else []
    totals = [a.new(a.real()[1].shape)] if a.chance(0.3) else []
    with a.function(length) as close:
        a.script.lines.append(Line(a.scope.depth, f"{_listed(counters + carries + totals)} = carry"))
        a.scope.pool += counters + carries
        _unpack(a, rows, "row")
        if a.chance(0.5):
            a.write(a.randint(1, 2), [steps.product, steps.product, steps.binary])
        ends = _body(a)
        following = [a.view(f"{x} + {a.choice((1, 2, -1))}", False) for x in counters] + _following(a, carries, ends)
        following += [a.let(f"{x} + {a.fitted(a.pick()[0], *a.script.types[x])}", pooled=False) for x in totals]
        a.write(a.chance(0.3), [steps.product])
        ys = [*ends[-1:], *(a.pick()[0] for _ in range(a.randint(0, 2)))]
        f = close(["carry", "row"], f"{_listed(following)}, {_listed(ys)}")
    f = f"jg.checkpoint({f})" if a.scope.pure and a.chance(0.15) else f
    first = _listed(counters + carries + totals)
    _results(a, f"jg.scan({f}, {first}, {_listed(xs)}, {length}, {a.chance(0.3)})", following, ys)


def recurrent(a):
    """A scan over a batch whose rows seldom mix, with weights: the kind that most of the loop passes are for."""
    rows = a.choice((1, 3, 8, 8, 10, 12, 16, 32, 34, 48, *(64, 128, 130) * 2 * a.large))
    width, features, length = a.choice((2, 3, 4, 8, 17, 32, a.length())), a.length(), a.randint(2, 6)
    dtype, gates, count = a.choice(a.floats), a.choice((1, 1, 2, 3)), a.view("np.full((), 0, like=like)", False)
    a.require(rows * max(width * gates, features) * length <= 2 * a.room)
    carries = [a.let(f"{a.shaped((rows, width), dtype)} * 1", pooled=False) for _ in range(a.randint(1, 2))]
    xs = a.shaped((length, rows, features), dtype)
    if a.chance(0.3):
        xs = a.let(f"np.tanh({xs})", pooled=False)
    a.bind(x := a.name(), a.values[xs][0])

    def weights(*shape):
        return a.new(shape, dtype, weight=True)

    with a.function(length) as close:
        _unpack(a, [count, *carries], "carry")
        _unpack(a, [x], "row")
        if a.chance(0.3):
            total = a.let(f"np.concatenate([{carries[0]}, {x}], 1) @ {weights(width + features, width * gates)}")
        else:
            sides = (carries[0], width), (x, features)
            total = a.let(" + ".join(a.let(f"{side} @ {weights(n, width * gates)}") for side, n in sides))
        if a.chance(0.5):
            total = a.let(f"{total} + {weights(width * gates)}")
        parts = [a.let(f"np.tanh({total}[:, {i * width}:{(i + 1) * width}])") for i in range(gates)]
        end = a.let(" * ".join([*parts[:2], *a.choices(carries, k=a.chance(0.5))]) + f" + {parts[-1]} / 2")
        if a.chance(0.2):
            end = a.view(f"np.where({count} < {a.new((rows, 1), 'int64')} + 2, {end}, {carries[0]})")
        if a.chance(0.3):
            end = _like(a, _body(a, 2)[-1], end)
        following = [end, a.choice((parts[-1], carries[0]))][: len(carries)]
        ys = a.sample([end, end, total, a.let(f"{end} @ {weights(width, a.length())}", pooled=False)], a.randint(0, 2))
        f = close(["carry", "row"], f"{_listed([f'{count} + 1', *following])}, {_listed(ys)}")
    f = f"jg.checkpoint({f})" if a.scope.pure and a.chance(0.1) else f
    first = [count, *carries]
    _results(a, f"jg.scan({f}, {_listed(first)}, [{xs}], {length}, {a.chance(0.3)})", first, ys)


def while_loop(a):
    carries = _carries(a)
    total = a.let(f"{a.pick()[0]}.sum()", pooled=False)
    limit, count = a.view(f"{a.cast(total, 'int64')} % 4", False), a.view("np.full((), 0, like=like)", False)
    with a.function(3) as close:
        _unpack(a, [count, *carries], "carry")
        following = _following(a, carries, _body(a))
        f = close(["carry"], _listed([f"{count} + 1", *following]))
    most = 4 if a.scope.order or a.chance(0.2) else None
    loop = f"jg.while_loop(lambda carry: carry[0] < {limit}, {f}, {_listed([count, *carries])}, {most})"
    _results(a, loop, [count, *carries])


def _branches(a, eager=False):
    """Two functions whose results are alike, and the results of the first."""
    with a.function(eager=eager) as close:
        results = _body(a)[-2:]
        if_true = close([], _listed(results))
    with a.function(eager=eager) as close:
        ends = _body(a, 2) if a.chance(0.7) else []
        if_false = close([], _listed([_like(a, ends.pop() if ends else a.pick()[0], x) for x in results]))
    return if_true, if_false, results


def cond(a):
    total = a.let(f"{a.pick()[0]}.sum()", pooled=False)
    if_true, if_false, results = _branches(a)
    _results(a, f"jg.cond({total} > 0.25, {if_true}, {if_false})", results)


def branch(a):
    """Python's own `if`, on a value whose sign is as likely to change from call to call as not."""
    test = a.let(f"{a.real()[0]}.sum() * {a.input('a', (), a.choice(a.floats), 'real')}", pooled=False)
    if_true, if_false, results = _branches(a, eager=True)
    _results(a, f"{if_true}() if {test} > 0 else {if_false}()", results)


def vmap(a):
    xs, axes, rows, length = _sequences(a, a.choice((1, 1, 2)), anywhere=True)
    with a.function(length, pure=True) as close:
        a.scope.pool += rows
        results = _body(a)[-2:]
        f = close(rows, _listed(results))
    out = a.randint(0, min(a.values[x].ndim for x in results))
    _results(a, f"jg.vmap({f}, {axes}, {out})({', '.join(xs)})", results)


def _read_from_outside(a, start, outer, suits=lambda x: True):
    """The floats that the lines from `start` on read and do not make."""
    known = {*outer, *(x.name for x in a.script.named("a"))}
    names = [x for x in sorted(a.mentioned(start) & known) if a.values[x].dtype.kind == "f" and suits(a.values[x])]
    a.require(names)
    return a.sample(names, len(names))


def checkpoint(a):
    start, outer = len(a.script.lines), a.scope.pool
    with a.function(pure=True) as close:
        results, xs = _body(a)[-2:], _read_from_outside(a, start, outer)[:2]
        f = close(xs, _listed(results))
    _results(a, f"jg.checkpoint({f})({', '.join(xs)})", results)


def _loss(a, ends):
    """A number in which every element of the ends has a weight of its own."""
    terms = []
    for end in ends[-3:]:
        x = a.values[end]
        weighted = a.choice((f"{end} * {a.new(x.shape)}",) * 3 + (f"np.sin({end} * 1.0)", f"{end} * 1.0"))
        terms.append(f"{a.let(weighted, pooled=False)}.sum()")
    return a.let(" + ".join(terms))


def _lifted(a, start, outer, xs):
    """Makes a function that plain code calls trace all that it reads. Returns the further parameters for that."""
    known = {*outer, *(x.name for x in a.script.named("a"))}
    others = sorted(a.mentioned(start) & known - set(xs))
    texts = [f"like = np.ravel({xs[0]})", *(f"{x} = np.asarray({x}, like=like)" for x in others)]
    a.script.lines[start:start] = [Line(a.scope.depth, text) for text in texts]
    return others


def grad(a, body=None):
    a.require(a.kind == "real")
    start, outer, top = len(a.script.lines), a.scope.pool, not a.scope.depth
    with a.function(4, order=1, pure=True, eager=True) as close:
        ends = body(a) if body else _body(a, 6 if top else 3)
        xs = _read_from_outside(a, start, outer)[: a.randint(2, 5) if top else 1]
        loss = _loss(a, ends)
        parameters = xs + (_lifted(a, start, outer, xs) if top and a.script.mode == "plain" else [])
        f = close(parameters, loss)
    if not top and a.values[xs[0]].size > SMALL:
        x = a.values[xs[0]]
        a.let(f"np.vdot(jg.grad({f}, 0)({xs[0]}), {a.new(x.shape, x.dtype)})", letter="d")
        return
    names = [a.name("d") for _ in xs]
    call = f"{a.choice(('jg.grad', 'jg.grad', 'taped'))}({f}, {tuple(range(len(xs)))})({', '.join(parameters)})"
    a.do(f"{_listed(names)} = {call}", names, rounds=True)
    for name in names:
        (a.scope.pool if a.values[name].size <= SMALL else a.script.outputs).append(name)


def jvp(a):
    a.require(a.kind == "real")
    start, outer = len(a.script.lines), a.scope.pool
    with a.function(3, order=1, pure=True, eager=True) as close:
        result, xs = a.cast(_body(a)[-1], a.choice(a.floats)), _read_from_outside(a, start, outer)[:2]
        f = close(xs, result)
    directions = [a.shaped(*a.script.types[x]) for x in xs]
    names = a.name(), a.name("d")
    a.do(f"{', '.join(names)} = jg.jvp({f}, ({', '.join(xs)},), ({', '.join(directions)},))", names, rounds=True)
    a.scope.pool += names


NESTED = [scan, scan, scan, recurrent, recurrent, while_loop, cond, vmap, vmap, checkpoint, grad, grad, jvp]
THEMES = [
    *steps.THEMES,
    [*steps.GENERAL, *hazards.ALL * 3, *thresholds.SMALL],
    [*steps.MAPS, *hazards.ALL * 2, hazards.hiding, steps.product, steps.reduction, steps.transposition, steps.window],
    [*steps.MAPS, *thresholds.SMALL, *hazards.ALL, hazards.attention, hazards.attention],
]
LARGE_SHARE = 0.05  # of scripts that are one step at a large threshold


def _changed_argument(a, transform, size):
    """Plain code writes to an array of at least `size` bytes while it is being differentiated."""
    a.script.mode = "plain"
    length = -(-size // 8)
    x, alias, gradient = a.view(f"{a.input('a', (length,), 'float64')}.copy()", False), a.name("m"), a.name("d")
    a.do(f"{alias} = {x}[::-1]")
    with a.function(order=1) as close:
        loss = a.let(f"({x} * {x}).sum() / 1024")
        a.do(f"{alias}[{a.randrange(length)}] = 9")
        f = close([x], loss)
    a.do(f"[{gradient}] = {transform}({f}, (0,))({x})", [gradient], rounds=True)
    a.script.outputs.append(gradient)


def _mostly_differentiated(a, step):
    def body(a):
        step(a)
        return a.scope.pool[-1:]

    grad(a, body) if a.script.mode == "plain" or a.chance(0.7) else step(a)


ALONE = [partial(_mostly_differentiated, step=step) for step in thresholds.LARGE]
_ARGUMENTS = ("jg.grad", 64), ("jg.grad", 256 << 10), ("jg.grad", (256 << 10) + 1), ("taped", (4 << 20) + 1)
EAGER_ALONE = [partial(_changed_argument, transform=transform, size=size) for transform, size in _ARGUMENTS]


def _alone(a, step):
    """One step, at a size too costly for a longer script."""
    a.kind, a.finite, a.large, a.largest = "real", True, False, 1 << 20
    a.scope.pool.append(a.input("a", (8,), a.choice(a.floats)))
    a.write(1, [step])


def _ordinary(a):
    a.theme, a.nesting = a.choice([*THEMES, [recurrent, *a.sample(steps.GENERAL, 3)]]), a.choice((0, 0, 0.15, 0.4))
    a.scope.pool += [a.input("a", a.shape(), dtype) for dtype in (a.dtype(), a.choice(a.floats))]
    if a.script.mode == "plain":
        a.write(1, [grad])
        return
    differentiates = a.kind == "real" and a.chance(0.7)
    for _ in range(a.randint(0, 2) if differentiates else a.randint(2, 4 if a.nesting or a.scope.eager else 12)):
        _step(a, a.nesting)
    a.write(differentiates, [grad])
    a.write(a.chance(0.3), a.theme)


def random_script(seed, eager=False, alone=None):
    """With `alone`, the script is that one step."""
    a = Author(seed, eager)
    script = a.script
    if eager:
        script.mode = "plain" if a.kind == "real" and a.chance(0.6) else "eager"
    if not alone and a.chance(LARGE_SHARE):
        alone = a.choice(ALONE + EAGER_ALONE * 2 * eager)
    with warnings.catch_warnings(action="ignore"):
        if alone:
            _alone(a, alone)
            script.outputs += a.scope.pool[-1:]
            assert script.computes, "the step never suits"
        while not script.computes:  # a script of empty arrays goes on to some that are not
            _ordinary(a)
            script.outputs += [*a.unused(2), *a.choices(a.scope.pool, k=a.choice((0, 0, 1, 2)))]
            a.lengths = [n or 2 for n in a.lengths]
    # A later eager call may reuse the work of an earlier one, on the same path or on another.
    script.calls = a.randint(2, 3) if eager or script.named("s") else 1 + a.chance(0.1)
    return script
