"""Random Python functions with branches and loops, as people write them with no thought of jitgrad.

A `tame` program only does what a graph can hold, so it must never fall back to plain Python. Any other also shares
arrays and lists between names, binds variables on some paths only, and catches exceptions.
"""

import random
from contextlib import contextmanager

from fuzz.scripts import Line, indented

HEADER = """import numpy as np

R = np.sin(np.arange(1.0, 13.0) ** 2)
L = R[::-1].tolist()
W = np.array([0.3, -0.7, 0.5, 0.9])


class Box:
    def __init__(self, z, arr):
        self.z, self.arr = z, arr

    def push(self, y):
        if y > self.z + 0.0173:
            self.z = y
            return 1.0
        self.arr[1] = y
        return self.z


"""

_START = (
    ("a", ("x[0]", "x[0] * x[1]", "0.5")),
    ("b", ("x[1]", "p", "0.0", "0")),
    ("c", ("p * x[2]", "-0.25", "R[3]")),
    ("n", ("0", "1")),
    ("m", ("2", "0")),
    ("ok", ("True", "False", "p > 0.11")),
    ("u", ("x * 1.5", "np.zeros(4)", "x.copy()")),
    ("v", ("np.sin(x)", "np.ones(4)", "W.copy()")),
    ("w", ("W * p", "W * 2")),
    ("M", ("np.zeros((3, 4))", "np.outer(x[:3], W)")),
    ("xs", ("[0.25, p]", "[x[3], x[2]]", "[1.0, 2.0]")),
    ("ys", ("[x * 0.5]", "[np.ones(4)]")),
    ("fixed", ("[p, 0.5, x[1]]",)),
    ("d", ('{"k": 0.5, "arr": np.zeros(4)}', '{"k": p, "arr": x + 1}')),
    ("o", ("Box(0.1, np.ones(4))", "Box(x[3], x - 1)")),
)
_TERMS = (
    *("a", "0.9 * b", "0.8 * c", "0.07 * n", "0.05 * m", "0.3 * ok", "u @ W", "v @ W[::-1]", "(w * R[:4]).sum()"),
    *("(M @ W) @ R[:3]", "xs[-1]", "0.1 * sum(xs)", "0.01 * len(xs)", "np.stack(ys).sum(0) @ W", "sum(fixed)"),
    *('d["k"]', 'd["arr"] @ W', "o.z", "o.arr @ R[4:8]"),
)
_DEEPEST = 3


class _Author(random.Random):
    terms = _TERMS

    def __init__(self, seed):
        super().__init__(seed)
        self.tame = is_tame(seed)
        self.lines, self.depth, self.count = [], 1, 0
        self.numbers, self.positions, self.helpers = [], [], []  # the names in reach, besides those of `_START`
        self.loops = self.blocks = 0  # around the present line
        self.may_return = True
        # Each program leaves out many kinds of statement, so that the others meet more often.
        kinds = [*_SIMPLE, *([] if self.tame else _WILD * 2)]
        self.simple = [_Author.assign, *self.sample(kinds, self.randint(2, 7))]
        self.compound = [_Author.branch, _Author.counted, *self.sample(_COMPOUND, 2)]

    def pick(self, *forms):
        """One of the forms, with its fields filled at random."""
        return self.choice(forms).format_map(self)

    def __getitem__(self, field):
        return getattr(self, f"_{field.rstrip('0123456789')}")()

    def _k(self):
        return f"{self.uniform(-0.9, 0.9):.4f}"

    def _f(self):
        return self.choice("abc")

    def _i(self):
        return self.choice("nm")

    def _arr(self):
        return self.choice(["u", "u", "v", "v", "w", 'd["arr"]', "o.arr"])

    def _name(self):
        return self.choice("uvw")

    def _at(self):
        """A position among four."""
        moving = [f"{x} % 4" for x in self.positions] + [f"({x} + 1) % 4 - 2" for x in self.positions]
        return self.pick("0", "1", "2", "-1", "{i} % 4", *moving, *moving)

    def _atom(self):
        known = [*self.numbers, *(f"R[{x} % 12]" for x in self.positions), *(f"0.1 * {x}" for x in self.positions)]
        return self.pick(
            *("{f}", "{f}", "{f}", "p", "x[{at}]", "{arr}[{at}]", "{k}", "xs[-1]", "xs[-2]", 'd["k"]', "o.z"),
            *("0.1 * {i}", "M[1, {at}]", "fixed[1]", "ys[-1][0]", *known),
        )

    def _number(self):
        return self.pick(
            *("{atom}", "{k} * {atom} + {k}", "np.sin({atom} + {atom})", "np.tanh({atom} * {atom})", "{k}"),
            *("0.5 * {atom} - 0.4 * {atom}", "np.cos({arr} @ W)", "({atom} if {test} else {atom})"),
            *("(0 if {compare} else {atom})", "np.sin({atom}) * ({compare})"),
        )

    def _vector(self):
        return self.pick(
            *("np.sin({arr} + {atom})", "0.5 * {arr} + {k} * x", "{arr}[::-1] * {k}", "W * np.tanh({atom})"),
            *("np.ones(4)", "{arr}.copy()", "0.9 * ys[-1] + 0.1", "np.cos(M[2])"),
        )

    def _compare(self):
        plain = [f"{x} % 3 == 1" for x in self.positions] + [f"{x} > 3" for x in self.positions]
        return self.pick(*["{atom} > {k}", "{atom} < {atom} + {k}", "x[{at}] > {k}"] * 2, "{i} > 1", "ok", *plain)

    def _test(self):
        return self.pick(
            *["{compare}"] * 6,
            *("{compare} and {compare}", "{compare} or {compare}", "not {compare}", "-0.713 < {atom} < {k}"),
            *("{compare} and ({compare} or not {compare})", "({arr} > {k}).any()", "{i} % 2", "{i} in (1, 3)"),
        )

    def _rare(self):
        return self.pick("{atom} + p > 1.4317", "{compare} and x[{at}] < -0.7193", "{i} + p > 3.1")

    def say(self, *forms, pinned=False):
        for text in self.pick(*forms).split("\n"):
            self.lines.append(Line(self.depth + text.count("\t"), text.strip(), pinned=pinned))

    def new(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    @contextmanager
    def inside(self, **changes):
        before = {name: getattr(self, name) for name in ("depth", "blocks", *changes)}
        vars(self).update(changes, depth=self.depth + 1, blocks=self.blocks + 1)
        yield
        vars(self).update(before)

    def statements(self, most=3):
        for _ in range(self.randint(1, most)):
            is_compound = self.blocks < _DEEPEST and self.random() < (0.6, 0.33, 0.2)[self.blocks]
            self.choice(self.compound if is_compound else self.simple)(self)

    def block(self, may_leave=False, **changes):
        with self.inside(**changes):
            self.statements()
            ways = ["break", "continue"] * 2 * bool(self.loops) + ["return {number}"] * self.may_return
            if may_leave and ways and self.random() < 0.35:
                self.say(*ways)

    def assign(self):
        self.say("{f} = {number}", "{f} += 0.3 * {number}", "{f}, {f} = {atom}, {number}", "{f} *= {k}")

    def count_up(self):
        self.say(
            "{i} += 1", "{i} = ({i} + {i} + 1) % 5", "ok = {test} and True", "ok = not ok", "{i} += 1 if {test} else 0"
        )

    def write(self):
        self.say(
            *("{arr}[{at}] = {number}", "{arr}[{at}] += {k} * {atom}", "{arr}[1:3] = {arr}[:2] * {k}"),
            *("M[{at} % 3] = {vector}", "M[{at} % 3, {at}] = {number}", "{arr}[:] = {vector}", "{arr} *= {k}"),
            "{arr} += np.sin({vector})",
        )

    def rebind(self):
        self.say("{name} = {vector}", "{name} = {vector} if {test} else {vector}")

    def store(self):
        self.say('d["k"] = {number}', 'd["k"] += {k}', "o.z = {number}", "fixed[1] = {number}", "{f} = o.push({atom})")

    def append(self):
        if not (self.tame and (self.blocks or any("return" in x.text for x in self.lines))):
            self.say("xs.append({number})", "ys.append({vector})", "xs += [{atom}, {number}]")
        else:
            self.assign()

    def guard(self):
        """What would be NaN, or raise, if its test were ignored."""
        f, i = self._f(), self._i()
        self.say(
            f"if {f} > 0.0317:\n\t{{f}} = np.tanh(np.log({f}))",
            f"{{f}} = np.sqrt({f}) if {f} > 0.0213 else {{atom}}",
            f"if {i} < 4 and {{arr}}[{i}] > {{k}}:\n\t{{f}} = x[{i}]",
            f"if {i}:\n\t{{i}} = 7 // {i}",
            f"if {i} != 0:\n\t{{f}} = np.sin({{atom}} / {i})",
        )

    def fail(self):
        self.say('if {rare}:\n\traise ValueError("too far")', 'assert not ({rare}), "odd"')

    def comprehend(self):
        name = self.new("j")
        with self.inside(positions=[*self.positions, name]):
            item = self._number()
        self.say(f"{{f}} = 0.2 * sum({item} for {name} in range(6))", f"{{f}} = [{item} for {name} in range(5)][-2]")

    def call(self):
        self.say(*(f"{{f}} = {x}({{number}}, {{arr}})" for x in self.helpers), "{f} = {number}")

    def alias(self):
        self.say(
            *("{name} = {arr}", "u, v = v, u", "{arr} = {name}", "{name} = {arr}[::-1]", "{name} = M[{at} % 3]"),
            *("{name} = {arr} if {test} else {arr}", "u, v, w = v, w, u", "{arr} = {vector}"),
        )

    def keep(self):
        self.say(
            "ys.append({arr})", "{name} = ys[-1]", "ys[-1][{at}] = {number}", "ys[0] = {arr}", "ys.append({vector})"
        )

    def replace(self):
        self.say(
            *("fixed = [{atom}, {atom}, {number}]", "fixed = fixed[::-1]", "other = fixed", "other[1] = {number}"),
            *("fixed, other = other, fixed", "o = Box({atom}, {arr})", "o, box = box, o", "box = o", "box.z = {atom}"),
            *("d = dict(k={atom}, arr={arr})", "xs = xs[-2:]", "xs = xs + [{atom}]", "{f} = other[1] + box.z"),
            "fixed = other if {test} else fixed",
        )

    def reshape(self):
        self.say(
            *("xs[-1] = {number}", "xs.append(xs.pop() * {k})", "{f} = xs[len(xs) - 1]", "{f} = xs[{i} % 2]"),
            *("xs.insert(0, {atom})", "{f} = 0.1 * len(xs)", "d[{i} % 2] = {atom}", "{f} = d.get(1, {k})"),
            *("{f} = x[: {i} % 3 + 1].sum()", "xs.append({number})", "{f} = L[{i} % 12]", "{f} = ok and {atom}"),
        )

    def unbound(self):
        self.say(
            *(
                "t = {number}",
                "t = {number}",
                "t = {number}\n{f} = t",
                "{f} = np.size(t) * 0.1",
                "t = None",
                "t = {vector}",
            ),
            *("{f} = {k} if t is None else np.sum(t) * 0.2", "t = {number}\ndel t"),
        )

    def risk(self):
        self.say(
            *("{f} = {arr}[{i}]", "{i} = 6 // ({i} - 1) % 5", 'if {rare}:\n\traise KeyError(f"n is {{n}}")'),
            *('if {test}:\n\t{f} = {atom}\n\traise ValueError("late")', "{f} = fixed[{i}]"),
        )

    def branch(self):
        self.say("if {test}:")
        self.block(may_leave=True)
        for head in self.choice(([], [], ["else:"], ["else:"], ["elif {test}:"], ["elif {test}:", "else:"])):
            self.say(head)
            self.block(may_leave=True)

    def body(self, **changes):
        self.block(loops=self.loops + 1, **changes)
        if self.random() < 0.15:
            self.say("else:")
            self.block(may_leave=True)

    def counted(self):
        i, steps = self.new("i"), self.randint(0, 8 - 2 * self.loops)
        ranges = [f"range({steps})", f"range(1, {steps + 2})", f"range({steps + 3}, 0, -2)"]
        self.say(*(f"for {i} in {x}:" for x in [*ranges * 2, f"reversed(range({steps}))", "range({i} % 5)"]))
        self.body(positions=[*self.positions, i])
        if not self.tame and self.random() < 0.1:
            self.say(f"{{i}} = {i}")

    def over_items(self):
        i, e, g = map(self.new, "ieg")
        sources = ("R[:6]", "x", "L[:5]", "{arr}", "M[1]", *(() if self.tame else ("fixed", "xs[-2:]")))
        first, second = self.pick(*sources), self.pick(*sources)
        head, numbers, positions = self.choice(
            [
                (f"{e} in {first}", [e], []),
                (f"{i}, {e} in enumerate({first})", [e], [i]),
                (f"{e}, {g} in zip({first}, {second})", [e, g], []),
                (f"{i}, ({e}, {g}) in enumerate(zip({first}, reversed({second})), 1)", [e, g], [i]),
                (f"{e} in M", [f"{e}[1]"], []),
            ]
        )
        self.say(f"for {head}:")
        self.body(numbers=self.numbers + numbers, positions=self.positions + positions)

    def repeated(self):
        k, most = self.new("k"), self.randint(2, 7 - 2 * self.loops)
        self.say(f"{k} = 0", pinned=True)
        self.say(
            f"while {k} < {most} and ({{test}}):\n\t{k} += 1",
            f"while {k} < {most}:\n\t{k} += 1",
            f"while True:\n\t{k} += 1\n\tif {k} > {most} or {{rare}}: break",
            pinned=True,
        )
        self.body(positions=[*self.positions, k])

    def attempt(self):
        if self.tame:
            return self.branch()
        self.say("try:")
        with self.inside():
            self.choice((_Author.risk, _Author.fail, _Author.unbound))(self)
        self.block(may_leave=True)
        handlers = ("except (ValueError, IndexError, ZeroDivisionError):", "except Exception:", "except NameError:")
        for head in self.choice((handlers[:1], handlers[1:2], handlers[2:], ["finally:"], [handlers[1], "else:"])):
            self.say(head)
            self.block(may_leave=head != "finally:", **{"may_return": False, "loops": 0} if head == "finally:" else {})

    def helper(self):
        """It has its own `a`, `u` and `t`, and shares the other variables."""
        name = self.new("h")
        self.say(f"def {name}(a, u):\n\tnonlocal b, c, n, m, ok, v, w, xs, fixed, other, d, o, box", pinned=True)
        self.block()
        with self.inside():
            self.say("return {number}", pinned=True)
        self.helpers = [*self.helpers, name]

    def program(self):
        for name, forms in _START:
            self.lines.append(Line(1, f"{name} = {self.choice(forms)}", pinned=True))
        self.say("other, box = [0.1, 0.2, p], Box(p, W * 3)", pinned=True)
        for _ in range(self.choice((0, 0, 0, 1, 2))):
            self.helper()
            self.simple.append(_Author.call)
        self.statements(2)
        self.choice(self.compound)(self)
        self.statements(2)
        self.say("total = 0.01 * p", pinned=True)
        for term in self.sample(self.terms, self.randint(1, len(self.terms))):
            self.say(f"total = total + {term}")
        self.say("return total", pinned=True)
        return self.lines


_SIMPLE = [
    *(_Author.assign, _Author.count_up, _Author.write, _Author.write, _Author.rebind, _Author.store, _Author.append),
    *(_Author.guard, _Author.fail, _Author.comprehend),
]
_WILD = [_Author.alias, _Author.alias, _Author.keep, _Author.replace, _Author.reshape, _Author.unbound, _Author.risk]
_COMPOUND = [_Author.branch, _Author.counted, _Author.over_items, _Author.repeated, _Author.attempt]


class _Narrow(_Author):
    """Writes only its own `forms` of statement, on few variables, so that they meet in every order."""

    forms = ()

    def __init__(self, seed):
        super().__init__(seed)
        self.own = self.sample(self.forms, self.randint(3, 7))
        self.simple = [lambda self: self.say(*self.own)]
        self.compound = [*[_Author.branch, _Author.counted] * 2, self.choice(_COMPOUND)]

    def _atom(self):
        return self.pick("a", "p", "{k}", *self.numbers, *(f"R[{x} % 12]" for x in self.positions))

    def _number(self):
        return self.pick("{atom}", "np.sin({atom} + a)")

    def _test(self):
        plain = [f"{x} {test}" for x in self.positions for test in ("== 2", "> 1", "% 2")]
        return self.pick("x[{at}] > {k}", "x[{at}] > -0.7139", *plain)

    def _arr(self):
        return self._name()

    def _vector(self):
        return self.pick("np.sin({name}) + x", "np.ones(4)")


class _Arrays(_Narrow):
    terms = ("a", "u @ W", "v @ W[::-1]", "w @ R[:4]", "(M @ W) @ R[:3]", "np.stack(ys).sum(0) @ W", "o.arr @ R[4:8]")
    forms = (
        *("{name} = {name}", "u, v = v, u", "{name} = {name}[::-1]", "{name} = M[{at} % 3]", "{name} = {vector}"),
        *("{name} = {name} if {test} else {vector}", "o.arr = {name}", "{name} = o.arr", "ys.append({name})"),
        *("{name}[{at}] = {number}", "{name} += 0.1 * x", "{name}[:] = {vector}", "M[{at} % 3] += 0.2 * {name}"),
        *("{name} = ys[-1]", "ys[-1][{at}] += p", "ys.append({vector})", "a = np.sin(a + {name} @ W)"),
        *("{name}[{at}] += p", "a = np.sin(a + {name}[1])", "u, v, w = v, w, u"),
    )


class _Objects(_Narrow):
    terms = ("a", "fixed[1]", "0.3 * other[1]", "0.1 * sum(xs)", "xs[-1]", "0.01 * len(xs)", "o.z", "0.7 * box.z")
    forms = (
        *("fixed = [p, {number}, a]", "other = fixed", "fixed = other", "fixed, other = other, fixed", "box = o"),
        *("other[1] = {number}", "fixed[1] += p", "a = np.sin(a + fixed[1])", "a = np.sin(a + other[1] + box.z)"),
        *("fixed = other if {test} else [a, p, a]", "o = Box({number}, W)", "o, box = box, o", "o.z += p"),
        *("fixed[{at} % 3] = {number}", "a = np.sin(a + fixed[{at} % 3])", "a = np.sin(a + sum(fixed))"),
        *("xs.append({number})", "xs.append(0.5 * xs[-2] + p)", "xs[-1] += p", "a = np.sin(a + xs[-1] + len(xs))"),
        *("other = xs", "xs = xs[-2:]", "a = xs[1]", "xs.append(fixed[1])", "xs.append(a)\nxs.pop(0)"),
    )


class _Variables(_Narrow):
    terms = ("a", "0.07 * n", "0.3 * ok", "b")
    forms = (
        *("t = {number}", "t = 2", "a = np.sin(a + np.sum(t))", "t = x * p", "t = 1\ndel t", "n += 1", "n = t = 3"),
        *("t = {number}\nb = t", "ok = not ok", "a, b = b, {number}", "b += 0.1 * n", "a = x[n]", "n = 5 // (n - 2)"),
        *('assert x[{at}] > -0.8139, "low"', 'if {test}:\n\traise KeyError(f"{{n}}")', "b = 0", "a = np.sin(a + b)"),
    )


def is_tame(seed):
    return seed % 5 == 0


def random_lines(seed):
    return (_Author, _Author, _Arrays, _Objects, _Variables)[seed % 5](seed).program()


def function(lines):
    return f"def f(x, p):\n{indented(lines)}"
