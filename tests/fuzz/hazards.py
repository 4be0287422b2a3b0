"""Steps for what a tracer gets wrong most easily: attention, linear algebra, NaN that is not selected, plain arrays
that change, and Python's floats."""

import math

from fuzz.author import MOST_PRODUCTS

# Around the tiles of scores, 32 wide in float64 and 64 in float32, and the 128 queries that array code holds.
TIMES = (1, 2, 3, 5, 7, 15, 16, 17)
LONG_TIMES = (31, 32, 33, 63, 64, 65, 127, 128, 129)
# Around the sides at which LAPACK takes over, and at which a triangle is halved.
SIDES = (1, 2, 2, 3, 3, 3, 4, 5)
LONG_SIDES = (12, 13, 32, 33)
CHAINS = (0, 1, 1, 2, 2, 3, 4, 7, 8, 9, 16, 17, 33)  # ops between a value that is not finite and its selection


def _attention_mask(a, batch, queries, keys, dtype):
    shape = a.choice(((queries, keys), (*batch, queries, keys), (*batch[:1], *(1,) * len(batch[1:]), 1, keys)))
    seen = a.input("a", shape, "bool")
    if a.chance(0.6):
        return seen
    scores = a.new(shape, dtype)
    return scores if a.chance(0.5) else a.view(f"np.where({seen}, {scores}, -np.inf)", False)


def attention(a, times=TIMES):
    a.require(a.kind != "special")
    dtype, batch = a.choice(a.floats), a.choice(((), (2,), (1, 2), (2, 2))[: 4 if times is TIMES else 2])
    queries, features = a.choice(times), a.choice((1, 2, 3, 4, 8, 16, 17))
    keys = queries if a.chance(0.4) else a.choice(a.choice((times, TIMES)))
    a.require(math.prod(batch) * queries * keys * features <= MOST_PRODUCTS * a.room)
    shared = tuple(a.choice((n, n, 1)) for n in batch)
    q = a.shaped((*batch, queries, features), dtype)
    if a.kind == "whole":  # the reference takes whole numbers as exact, and their scores are not
        q = a.let(f"{q} * 0.7", pooled=False)
    k, v = (a.shaped((*shared, keys, n), dtype) for n in (features, a.choice((features, 1, 5))))
    mask = _attention_mask(a, batch, queries, keys, dtype) if a.chance(0.6) else None
    if not mask and a.chance(0.3):  # padding, which holds NaN
        mask = a.input("a", (keys,), "bool")
        k, v = (a.view(f"np.where({mask}[:, None], {x}, np.nan)", False) for x in (k, v))
    a.let(f"nn.attention({q}, {k}, {v}, {mask}, {a.chance(0.4)}, {a.choice((None, None, 0.25))})")


def linear_algebra(a, sides=SIDES, forms=("solve", "inv", "det", "slogdet", "cholesky", "eigvalsh", "eigh", "norm")):
    """Of matrices that are far from singular, with eigenvalues far apart."""
    a.require(a.kind != "special")
    side, dtype, form = a.choice(sides), a.choice(a.floats), a.choice(forms)
    batch = a.choice(((), (), (2,), (1, 3))) if sides is SIDES else ()
    diagonal = f"np.arange(1, {side + 1}, dtype={dtype})" if "eig" in form else f"np.ones({side}, {dtype})"
    x = a.let(f"np.tanh({a.shaped((*batch, side, side), dtype)}) / {3 * side} + np.diag({diagonal})", pooled=False)
    if form in ("solve", "inv", "det", "slogdet") and a.chance(0.5):  # rows then have to be exchanged
        x = a.view(f"np.roll({x}, 1, -2)", False)
    calls = {"slogdet": f"slogdet({x})[1]", "eigh": f"eigh({x})[1] ** 2", "norm": f"norm({x}, axis=-1)"}
    if form == "solve":
        calls[form] = f"solve({x}, {a.shaped((*batch, side, a.choice((1, 2, 5))), dtype)})"
    name = a.let(f"np.linalg.{calls.get(form, f'{form}({x})')}")
    a.script.terms[name] = 16 * side**2  # a factorisation is off by about a rounding for each row


def _spoilt(a, x, kept):
    """A value whose other rows, or their derivatives, are not finite. Nothing in it selects."""
    weight = a.view(f"{kept}.astype({a.values[x].dtype})", False)
    forms = ("np.sqrt((1 + {0} * {0}) * {1})", "np.log((2 + {0}) * {1})", "np.sqrt((2 + {0}) * (2 * {1} - 1))")
    forms += ("1 / ((2 + {0}) * {1})", "{0} + np.log({1})", "{0} * ({1} / {1})")
    return a.let(a.choice(forms).format(a.let(f"np.tanh({x})", pooled=False), weight), pooled=False)


def _along_rows(a, name):
    """One more op in which rows do not mix."""
    columns, dtype = a.values[name].shape[1], a.values[name].dtype
    if a.chance(0.75):
        forms = ("{} + 0.5", "{} * 0.75", "np.sin({})", "np.tanh({})", "{}[:, ::-1]", "({}.T * 1).T")
        return a.let(a.choice(forms).format(name), pooled=False)
    if a.chance(0.3):
        return a.let(f"{name} @ {a.new((columns, a.choice((1, 3, columns))), dtype, weight=True)}", pooled=False)
    forms = ("{0} * {1}", "{0} * {1}", "{0}.sum(1, keepdims=True)", "nn.softmax({0}, 1)")
    forms += ("jg.scan(lambda carry, row: ([np.sin(carry[0]) * {1}], []), [{0}], [], 3, False)[0][0]",) * 2
    return a.let(a.choice(forms).format(name, a.shaped((columns,), dtype)), pooled=False)


def hiding(a):
    """Rows that are not finite go through a chain of ops, and are then left out."""
    a.require(a.kind != "special")
    name, x = a.real(lambda x: x.ndim and len(x) > 1 and x.size)
    name, rows = a.view(f"{name}.reshape({len(x)}, -1)", False), len(x)
    key, others = a.choice((("1:", ":1"), (":-1", "-1"), ("::2", "1::2"), ("1::2", "::2")))
    kept = a.view(f"np.full(({rows}, 1), False, like=like)", False)
    a.do(f"{kept}[{key}] = True")
    a.pin()
    if a.chance(0.5):  # known only at run time
        kept = a.view(f"{kept} & np.isfinite({name}[:, :1])", False)
    with a.not_finite():
        name = _spoilt(a, name, kept)
        for _ in range(a.choice([n for n in CHAINS if n * a.scope.repeats < 150])):
            name = _along_rows(a, name)
    if a.chance(0.25):
        name = a.view(f"{name}.copy()", False)
        a.do(f"{name}[{a.choice((others, f'~{kept}[:, 0]'))}] = 1")
        a.pin()
        a.let(f"{name} * 1")
        return
    forms = (f"np.where({kept}, {name}, 0)", f"{name}[{key}]", f"{name}[np.arange({rows}{{}})[{key}]]")
    a.let(a.choice(forms).format(a.choice(("", ", like=like"))))
    a.pin()


def reusing(a, size=None):
    """A plain array of at least `size` bytes, which changes between its uses and after them."""
    name, x = a.real(lambda x: x.size)
    rows, dtype = min(x.size, 8), a.choice(("float64", "'int64'", *[str(x.dtype)] * ((size or 0) < 1 << 20)))
    columns = a.randint(3, 9) if size is None else math.ceil(size / rows / (4 if dtype == "float32" else 8))
    x, plain, alias = a.let(f"np.tanh({name}.reshape(-1)[:{rows}])", pooled=False), a.name("m"), a.name("m")
    a.do(f"{plain} = np.ones(({rows}, {columns}), {dtype})")
    a.do(f"{alias} = {plain}[:, ::-1]")
    weights = a.new((columns,))  # in a product, equal terms would all round one way
    uses = ("({0}[:, None] * {1}).mean(1)", f"({{0}} @ {{1}} * {weights}).mean()", "({1}.T * {0}).T.mean(1)")
    uses += (f"{{0}}[{{1}}[0] % {rows}].mean()", "{0}[{1}].mean(1)") * ("int" in dtype and rows == 8)
    use, total = a.choice(uses), None
    for turn in range(a.randint(2, 3)):
        part = a.let(use.format(x, plain), pooled=False)
        a.script.terms[part] = columns
        total = a.let(f"{total} * 0.5 + {part}", pooled=False) if total else part
        # One element is enough to show in a mean, if it is large, and a sample would miss it.
        single = f"[{a.randrange(rows)}, {a.randrange(columns)}] = {7 if use.startswith('{0}[{') else columns}"
        a.do(a.choice((plain, alias)) + a.choice((f"[:, {turn}::3] = {turn + 2}", f"[...] = {turn + 3}", single)))
    a.scope.pool.append(total)


def scaling(a):
    """By a Python float that differs from call to call."""
    forms = ("{0} * {1}", "{0} + {1}", "{1} - {0}", "{0} / (1 + {1} * {1})", "np.maximum({0}, {1})")
    a.let(a.choice((*forms, "np.where({0} > 0, {0}, {1})", "(1 + abs({0})) ** {1}")).format(a.real()[0], a.number()))


ALL = [attention, linear_algebra, hiding, hiding, reusing, scaling]
