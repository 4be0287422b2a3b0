"""The straight-line steps of a script. Each takes the author, and adds a few lines."""

import math

from fuzz.author import MOST_PRODUCTS

EXACT = ("-{}", "abs({})", "nn.relu({})", "nn.relu({})", "{} > 0", "np.copy({})", "np.clip({}, -1, 2)", "np.sign({})")
EXACT += ("np.isnan({})", "np.logical_not({})", "np.floor({})", "np.isfinite({})")
ROUNDING = ("{} * 1", "2 - {}", "{} * 0.5", "{} + 1", "({} * 1) ** 2", "{} % 3", "{} // 2", "{} / 3", "np.sin({})")
SMOOTH = ("np.tanh({})", "np.tanh({})", "np.exp(-abs({}))", "1 / (1 + np.exp(-{}))", "np.sqrt(1 + {0} * {0})")
SMOOTH += ("np.log1p({0} * {0})", "{0} * np.tanh({0})")
PARTIAL = ("np.log({})", "np.sqrt({})", "1 / ({} + 0.0)", "np.exp({})", "np.where(np.isfinite({0}), {0}, 1)")


def leaf(a):
    shape, dtype = a.choice((a.shape(), a.pick()[1].shape)), a.dtype()
    if a.chance(0.6):
        a.scope.pool.append(a.new(shape, dtype))
    elif a.chance(0.5):
        a.view(f"np.full({shape}, {a.randint(0, 2)}, {dtype if dtype[0] == 'f' else repr(dtype)}, like=like)")
    else:
        a.view(f"(np.arange({math.prod(shape)}, like=like) % 5).reshape({shape})")


def unary(a):
    if a.chance(0.1):
        a.cast(a.pick()[0], a.choice((a.dtype(), "float32", "float64", "int64")))
    elif a.chance(0.35):
        a.view(a.choice(EXACT).format(a.pick()[0]))
    elif a.chance(0.4):
        a.let(a.choice(ROUNDING).format(a.pick()[0]))
    else:
        a.let(a.choice(SMOOTH + PARTIAL * (a.kind == "special")).format(a.real()[0]))


def binary(a):
    name, x = a.pick()
    other = a.partner(x.shape) if a.chance(0.8) else a.pick(lambda y: x.size * y.size <= 100 * a.room)[0]
    names = a.sample([name, other], 2)
    if a.chance(0.25):
        a.view(a.choice(("np.maximum({}, {})", "np.minimum({}, {})", "{} < {}", "{} == {}")).format(*names))
    else:
        operator = a.choice("++-**/")
        if operator == "/":
            names[1] = a.let(f"1 + abs({names[1]} * 1.0)", pooled=False)
        a.let(f" {operator} ".join(names))


def outer(a):
    """Every row against every other, which is cheaper to compute again than to store."""
    name, x = a.pick(lambda x: x.ndim)
    other = a.shaped((a.length(), x.shape[-1]))
    a.require(x.size * len(a.values[other]) <= a.room)
    a.let(f"{name}[..., None, :] {a.choice('-+*')} {other}")


def choice(a):
    name, x = a.pick()
    a.view(f"np.where({a.partner(x.shape)} > 0, {name}, {a.choice((a.partner(x.shape), 0))})")


def _key(a, shape, drops=True):
    parts = []
    for length in shape:
        start, stop = sorted(a.randint(0, length) for _ in range(2))
        forms = (":", ":", ":", "::-1", "::2", "1::2", "1:", ":-1", f"{stop}::-2", "::3", f"{start}:{stop + 1}")
        parts.append(a.choice(forms + (str(start),) * drops) if length > 1 else ":")
    return ", ".join(parts) or "..."


def window(a):
    name, x = a.pick()
    a.view(f"{name}[{a.choice(('', '', '', 'None, '))}{_key(a, x.shape)}]")


def transposition(a):
    name, x = a.pick(lambda x: x.ndim > 1)
    a.view(f"{name}.transpose({a.sample(range(x.ndim), x.ndim)})")


def reshaping(a):
    name, x = a.pick()
    cut, factor = a.randint(0, x.ndim), a.choice((2, 2, 3, 4, a.length()))
    before, after = x.shape[:cut], x.shape[cut:]
    shapes = (x.shape[::-1], (*before, -1), (-1, *after), (*before, factor, -1, *after[1:]), (*before, -1, *after[2:]))
    a.view(f"{name}.reshape({a.choice((*shapes, (*before, -1, factor, *after[1:])))})")


def broadcasting(a):
    name, x = a.pick()
    a.view(f"np.broadcast_to({name}, {[a.length() if n == 1 else n for n in (1,) * a.randint(0, 1) + x.shape]})")


def sliding(a):
    name, x = a.pick(lambda x: x.ndim)
    axis, size = a.randrange(x.ndim), a.randint(1, 6)
    name = a.view(f"sliding_window_view({name}, {size}, {axis})")
    if a.chance(0.4):
        name = a.view(f"{name}[{_key(a, a.values[name].shape, drops=False)}]")
    if a.chance(0.5):
        shape = a.values[name].shape
        cut = a.randrange(1, len(shape))
        batch = shape[: a.choice((0, 0, cut - 1))]
        matrix = (*batch, math.prod(shape[len(batch) : cut]), math.prod(shape[cut:]))
        _multiply(a, a.view(f"{name}.reshape({matrix}){a.choice(('', '', '.mT'))}"))


def _axes(a, x):
    return tuple(a.sample(range(x.ndim), a.choice((1, 1, a.randint(1, x.ndim))))) if x.ndim else ()


def reduction(a):
    name, x = a.pick(lambda x: x.ndim or a.chance(0.1))
    options = f"{_axes(a, x)}, keepdims={a.chance(0.5)}"
    if a.chance(0.35):
        a.view(f"{name}.{a.choice(('max', 'max', 'min', 'any', 'all'))}({options})")
    elif a.chance(0.1):
        a.view(f"{name}.{a.choice(('argmax', 'argmin'))}({a.randint(-1, 1)})")
    elif a.chance(0.08):
        factors = a.let(f"1 + np.tanh({name} * 1.0) / {2 ** x.size.bit_length()}")
        a.let(f"{factors}.prod({options})")
    else:
        a.let(f"{name}.{a.choice(('sum', 'sum', 'sum', 'mean', 'var'))}({options})")


def normalising(a):
    """Map, reduce and map again."""
    name, x = a.real(lambda x: x.ndim and x.size)
    axes = _axes(a, x)
    if a.kind != "special" and a.chance(0.3):
        a.let(f"nn.softmax({name}, {axes})")
        return
    centre = a.let(f"{name}.{a.choice(('max', 'mean'))}({axes}, keepdims=True)")
    moved = a.let(f"{name} - {centre}")
    if a.chance(0.6):
        terms = a.let(a.choice(("{0} * {0}", "np.exp(-abs({0}))")).format(moved))
        a.let(f"{a.choice((moved, terms))} / np.sqrt(1 + {terms}.sum({axes}, keepdims=True))")


def running(a):
    name, x = a.pick(lambda x: x.ndim)
    axis = a.randrange(x.ndim)
    a.let(f"np.cumsum({name}, {axis})") if a.chance(0.6) else a.view(f"np.sort({name}, {axis})")


def _multiply(a, name):
    x, columns = a.values[name], a.length()
    a.require(x.size * columns <= MOST_PRODUCTS * a.room)
    dtype = x.dtype if x.dtype.kind == "f" and a.chance(0.9) else None
    batch = a.choice(((), (), (), x.shape[:-2], [a.choice((1, n)) for n in x.shape[:-2]]))
    if a.chance(0.2) and x.ndim > 1:
        return a.let(f"{a.shaped((*batch, columns, x.shape[-2]), dtype, weight=True)} @ {name}")
    if a.chance(0.1) and x.ndim > 1:
        a.require(x.size * max(x.shape[-2:]) <= MOST_PRODUCTS * a.room)
        return a.let(a.choice(("{0}.mT @ {1}", "{0} @ {1}.mT")).format(name, a.shaped(x.shape, dtype)))
    shape = x.shape[-1:] if a.chance(0.08) else (*batch, x.shape[-1], columns)
    return a.let(f"{name} @ {a.shaped(shape, dtype, weight=True)}")


def product(a):
    name = _multiply(a, a.pick(lambda x: x.ndim > a.chance(0.8))[0])
    if a.chance(0.1):
        a.scope.pool.remove(name)
        a.view(f"{name}[{_key(a, a.values[name].shape)}]")
    elif a.chance(0.4):
        name = a.let(f"{name} + {a.new(a.values[name].shape[-1:], a.values[name].dtype)}")
        a.let(a.choice(("np.tanh({})", "nn.relu({})", "{0} * np.tanh({0})")).format(name))


def contraction(a):
    name, x = a.real(lambda x: x.ndim)
    lengths = dict(zip("ijklm", x.shape)) | {"p": a.length(), "q": a.choice((1, 2, 3))}
    first = "ijklm"[: x.ndim]
    second = a.sample(sorted(lengths), a.randint(1, 3))
    letters = sorted({*first, *second})
    a.require(math.prod(lengths[i] for i in letters) <= 10 * a.room)
    # With infinities it matters whether a side is summed before the product, so each keeps the axes that it alone has.
    kept = [i for i in letters if a.chance(0.6) or (a.kind == "special" and (i in first) != (i in second))]
    other = a.shaped([lengths[i] for i in second], weight=True)
    a.let(f"np.einsum('{first},{''.join(second)}->{''.join(a.sample(kept, len(kept)))}', {name}, {other})")


def _image(a):
    if a.chance(0.7) and any(a.values[x].ndim in (3, 4) for x in a.scope.pool):
        return a.real(lambda x: x.ndim in (3, 4) and x.size)
    sides = a.choices((4, 5, 6, 7, 8, 9, 12, 17, *(28, 33) * 4 * a.large), k=a.choice((1, 2, 2)))
    name = a.new((a.choice((1, 2, 3, *(16,) * 3 * a.large)), a.choice((1, 2, 3, 4, 8, 16, 17)), *sides))
    a.require(a.values[name].size <= a.room)
    return name, a.values[name]


def convolution(a):
    name, x = _image(a)
    rank, channels = x.ndim - 2, x.shape[1]
    size, stride, padding, dilation = (
        tuple(a.choices(options, k=rank)) for options in ((1, 2, 3, 3, 5), (1, 1, 1, 2, 3), (0, 0, 1, 2), (1, 1, 1, 2))
    )
    groups = a.choice([n for n in (1, 1, 1, 1, 2, channels) if channels % n == 0 and n < 20])
    outputs = a.choice((1, 2, 3, 4, 8, 16, 17, 33))
    a.require(x.size * outputs * math.prod(size) <= MOST_PRODUCTS * a.room)
    transposed = a.kind != "special" and a.chance(0.2)  # the reference multiplies the gaps too
    shape = (channels, outputs) if transposed else (outputs * groups, channels // groups)
    w, b = a.new((*shape, *size), x.dtype, weight=True), a.new((outputs * groups,), x.dtype) if a.chance(0.5) else None
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    a.let(f"nn.conv{'_transpose' * transposed}{rank}d({name}, {w}, {b}, {options})")


def pooling(a):
    name, x = _image(a)
    size = tuple(a.choices((1, 2, 2, 3, 3, 6), k=x.ndim - 2))
    stride = size if a.chance(0.5) else tuple(a.choices((1, 2, 3), k=len(size)))
    padding = tuple(a.choice((0, 0, n // 2)) for n in size)
    kind = a.choice(("max", "max", "avg"))
    a.let(f"nn.{kind}_pool{len(size)}d({name}, {size}, {stride}, {padding})", rounds=kind == "avg")


def _index(a, length):
    """Run-time indices, some of them negative."""
    source = a.pick(lambda x: x.size <= 100)[0] if a.chance(0.4) else a.new(a.shape(a.randint(0, 1)), "int64")
    if a.values[source].ndim == 1 and a.chance(0.5):
        source = a.view(f"{a.cast(source, 'int64')} + 3 * np.arange({a.values[source].size}, like=like)", False)
    return a.view(f"{a.cast(source, 'int64')} % {length} - {a.choice((0, 0, length))}", False)


def indexing(a):
    name, x = a.pick(lambda x: x.ndim and x.size)
    axis = a.randrange(x.ndim)
    if a.chance(0.2):
        index = a.new((*x.shape[:axis], a.randint(1, 3), *x.shape[axis + 1 :]), "int64")
        a.view(f"np.take_along_axis({name}, {index} % {x.shape[axis]}, {axis})")
        return
    index = _index(a, x.shape[axis])
    a.require(a.values[index].size * x.size // x.shape[axis] <= a.room)
    a.view(f"{name}[{':, ' * axis}{index}{a.choice(('', '', f', -({index} % 2)'))}]")


def joining(a):
    name, x = a.pick(lambda x: x.ndim)
    axis = a.randrange(x.ndim)
    if a.chance(0.25):
        widths = [(a.randint(0, 2), a.randint(0, 1)) for _ in x.shape]
        forms = (f"np.pad({name}, {widths})", f"np.roll({name}, {a.randint(-2, 3)}, {axis})")
        a.view(a.choice((*forms, f"np.repeat({name}, 2, {axis})", f"np.tile({name}, 2)")))
        return
    stacks = a.chance(0.3)
    lengths = [x.shape[axis] if stacks or a.chance(0.6) else a.length() for _ in range(a.randint(1, 3))]
    names = [name, *(a.shaped((*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in lengths)]
    a.shuffle(names)
    a.view(f"np.{'stack' if stacks else 'concatenate'}([{', '.join(names)}], {axis + (stacks and a.chance(0.3))})")


def _tiles(a, length):
    """Slices that cover an axis once, or nearly."""
    count = a.choice((2, 2, 3, 4))
    width = length // count
    keys = a.choice(([f"{i}::{count}" for i in range(count)], [f"{i * width}:{(i + 1) * width}" for i in range(count)]))
    keys = a.choice((keys, keys, keys, [f"{width}:", f":{width}"], ["::-2", "-2::-2"], ["::-2", "::2"], keys[:1] * 2))
    return a.sample(keys, len(keys))


def gating(a):
    """A split, whose gradient is a join."""
    name, x = a.pick(lambda x: x.ndim and x.size > 1)
    axis = a.choice((x.ndim - 1, a.randrange(x.ndim)))
    total, *parts = (a.view(f"{name}[{':, ' * axis}{key}]") for key in _tiles(a, x.shape[axis]))
    for part in parts:
        if a.values[part].shape == a.values[total].shape:
            total = a.let(a.choice(("{} * np.tanh({} * 1.0)", "{} + {}", "{} * {}")).format(total, part))


def _update(a, target, key, operators=("=", "=", "+=", "*=")):
    a.do(f"{(probe := a.name())} = np.copy({target}[{key}])", [probe])
    a.script.lines.pop()
    part = a.values[probe]
    source = a.pick()[0] if a.chance(0.3) else a.partner(part.shape)
    a.do(f"{target}[{key}] {a.choice(operators)} {a.fitted(source, part.shape, part.dtype)}")


def filling(a):
    """Writes an array in tiles."""
    name, x = a.pick(lambda x: x.ndim)
    target, axis = a.view(f"np.full_like({name}, {a.randint(0, 1)})", False), a.randrange(x.ndim)
    for key in _tiles(a, x.shape[axis]):
        _update(a, target, f"{':, ' * axis}{key}", ("=", "=", "+="))
    a.let(f"{target}.copy()")


def recurrence(a):
    """A chain of writes, each from what the earlier ones left."""
    name, x = a.real(lambda x: x.ndim and len(x) > 1)
    target, length = a.view(f"{name}.copy()", False), len(x)
    for _ in range(a.randint(4, 7)):
        width, step = a.randint(1, (length + 1) // 2), a.choice((1, 1, 2, -1))
        starts = a.choices(range(length - (width - 1) * abs(step)), k=2)
        read, written = (f"{target}[{i}:{i + (width - 1) * abs(step) + 1}][::{step}]" for i in starts)
        a.do(f"{written} {a.choice(('=', '=', '+='))} {a.let(f'np.tanh({read})', pooled=a.chance(0.2))}")
    a.let(f"{target} * 1")


def patched(a, name):
    """A copy with a few small changes."""
    x, target = a.values[name], a.view(f"{name}.copy()", False)
    for _ in range(a.randint(1, 3)):
        axis = a.choice((0, a.randrange(x.ndim)))
        a.require(x.size)
        index = a.view(f"{a.cast(a.pick(lambda y: not y.ndim)[0], 'int64')} % {x.shape[axis]}", False)
        key = f"{':, ' * axis}{a.choice((index, index, f'{index} - 1', a.randrange(x.shape[axis])))}"
        if a.chance(0.2):
            shape = (*x.shape[:axis], *x.shape[axis + 1 :])
            a.do(f"np.add.at({target}, np.s_[{key}], {a.fitted(a.pick()[0], shape, x.dtype)})")
        else:
            a.view(f"np.copy({a.choice((name, target))}[{key}])")
            _update(a, target, key, ("=", "=", "+="))
    return target


def writing(a):
    """Changes a copy through its views. Only then may others see it, as NumPy's reshapes share memory or not."""
    name, x = a.pick(lambda x: x.ndim)
    views = [a.view(f"{name}.copy()", False)]
    for _ in range(a.randint(1, 4)):
        target = a.choice(views)
        shape = a.values[target].shape
        if a.chance(0.4):
            forms = (f"{target}.T", f"{target}[{_key(a, shape, drops=False)}]", f"{views[0]}.reshape(-1)")
            views.append(target := a.view(a.choice(forms), False))
            shape = a.values[target].shape
        if a.chance(0.3):
            a.let(f"{a.choice(views)} * 2")
        if a.chance(0.15):
            a.do(a.choice(("{0}[1:] = {0}[:-1]", "{0}[...] = {0}[::-1]", "{0}[:-1] += {0}[1:]")).format(target))
        elif a.chance(0.1):
            a.do(f"{target}[{target} > 0] = 1")
        elif a.chance(0.35) and shape[0]:
            index = _index(a, shape[0])
            reached = (*a.values[index].shape, *shape[1:])
            a.require(math.prod(reached) <= a.room)
            value = a.fitted(a.partner(reached), reached, x.dtype)
            if len(shape) == 1 and len(reached) > 1:  # NumPy's own `add.at` then reads past the end of fewer values
                value = f"np.broadcast_to({value}, {reached}).copy()"
            a.do(a.choice(("np.add.at({}, {}, {})", "{}[{}] = {}")).format(target, index, value))
        else:
            _update(a, target, _key(a, shape))
    a.scope.pool += views[1:]
    a.let(f"{views[0]} * 1") if a.chance(0.5) else a.scope.pool.append(views[0])


def _variable(a):
    known = [x.name for x in a.script.named("s") if a.values[x.name].size <= a.room]
    if known and a.chance(0.7):
        return a.choice(known)
    x = a.pick()[1]
    return a.input("s", x.shape, x.dtype)


def reading(a):
    a.view(f"np.copy({_variable(a)})")


def assigning(a):
    a.require(not a.scope.pure)
    name = _variable(a)
    x = a.values[name]
    if a.chance(0.2) and x.ndim:
        _update(a, name, _key(a, x.shape), ("=",))
        return
    own, new = a.view(f"np.copy({name})", a.chance(0.3)), a.fitted(a.pick()[0], x.shape, x.dtype)
    forms = (new, f"{own} - {new}", f"{own} + {new}", f"{own}[::-1]", f"{own}.T", f"{own} - {own}.max((0,))")
    value = a.let(a.choice((*forms, f"np.copy({_variable(a)})", *[f"np.tanh({own} @ {own})"] * (x.size < 5000))))
    a.do(f"{name}.assign(np.broadcast_to({a.fitted(value, x.shape, x.dtype)}, {x.shape}))")


def editing(a):
    """Writes to small parts of a Variable that is large enough to change in place, and reads of them."""
    a.require(not a.scope.pure)
    known = [x.name for x in a.script.named("s") if a.values[x.name].shape[-2:] == TABLE]
    name = a.choice(known) if known else a.input("s", (2,) * a.chance(0.3) + TABLE, a.dtype())
    x, front = a.values[name], a.choice((":, ", "1, ")) * (a.values[name].ndim > 2)
    for _ in range(a.randint(1, 4)):
        row = a.view(f"{a.cast(a.pick(lambda y: not y.ndim)[0], 'int64')} % 4", False) if a.chance(0.5) else 2
        rows = a.view(f"{a.new((a.choice((1, 3, 9)),), 'int64')} % 5 - 1", False)
        key = front + a.choice((f"{row}", f"{row}, 1:", "1:4", f"{rows}", f"{rows}, ::2", f"{rows}, {row}", ":3, 1"))
        part = a.values[a.view(f"np.copy({name}[{key}])", a.chance(0.5))]
        if a.chance(0.25):
            value = f"np.broadcast_to({a.fitted(a.pick()[0], part.shape, x.dtype)}, {part.shape}).copy()"
            a.do(f"np.add.at({name}, np.s_[{key}], {value})")
        else:
            _update(a, name, key, ("=", "=", "+="))
        if a.chance(0.5):
            a.view(f"np.copy({name}[{front}:4])")


TABLE = 1100, 4
VIEWS = [window, transposition, transposition, reshaping, reshaping, broadcasting, sliding]
MAPS = [unary, unary, binary, binary, binary, choice]
GENERAL = [*VIEWS, *MAPS * 2, *(reduction, product) * 4, normalising, normalising, leaf, outer, running, contraction]
GENERAL += [
    indexing,
    indexing,
    joining,
    joining,
    gating,
    filling,
    recurrence,
    writing,
    writing,
    reading,
    assigning,
    assigning,
    editing,
]
# A script keeps to one of these, so that the steps which a pass looks for often meet.
THEMES = [
    *[GENERAL] * 4,
    [*VIEWS * 2, *MAPS * 2, reduction, reduction, normalising, product, joining, gating, filling, outer],
    [*MAPS, *(product,) * 6, gating, gating, joining, reduction, transposition, window, normalising],
    [*MAPS, *(convolution,) * 4, pooling, pooling, normalising, reshaping, joining, reduction, window, product],
    [*MAPS * 2, outer, outer, reduction, reduction, normalising, normalising, broadcasting, transposition],
    [*MAPS, *VIEWS, *(assigning,) * 6, reading, reading, writing, filling, recurrence, product, reduction, indexing],
    [*MAPS, *(editing,) * 6, assigning, reading, reduction, indexing],
]
