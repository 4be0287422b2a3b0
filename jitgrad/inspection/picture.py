"""A picture of a program, in Graphviz's language.

Each kernel is a box. The forward pass runs down the left and the backward pass up the right, so a saved activation is
a short dashed arrow across. Variables are named inside the boxes that use them: as nodes, each would need three long
arrows.
"""

import collections
import itertools
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path

from jitgrad.errors import error
from jitgrad.graph.node import describe
from jitgrad.graph.origin import BACKWARD, FORWARD, UPDATE
from jitgrad.inspection.summaries import Outline, Summary, brief, shortened
from jitgrad.lower.program import Buffer, Check, Jump

MOST_KERNELS = 1000  # in one picture; Graphviz's time grows much faster than their number
_MOST_ARROWS = 4  # from one array, or into one kernel; the others are named in the boxes
_WIDTH = 44  # characters
_COLOURS = {FORWARD: ("#1f5fa8", "#e3eefb"), BACKWARD: ("#b5541a", "#fdebdc"), UPDATE: ("#2a7a3b", "#e1f4e3")}
_GREY = "#666666", "#f0f0f0"


def _escaped(text: str) -> str:
    """Text for an HTML label, in which Graphviz would also expand a backslash."""
    plain = (x if x.isprintable() else " " for x in text.replace("\\", "\\\\"))
    return "".join(x if x.isalnum() or x in " .,:_()" else f"&#{ord(x)};" for x in plain)


def _row(text: str, colour: str = "#222222", fill: str = "#ffffff", size: int = 11, bold: bool = False) -> str:
    lines = textwrap.wrap(text, _WIDTH * 11 // size, max_lines=4, placeholder=" ...", subsequent_indent="  ") or [" "]
    body = "<br/>".join(f"<b>{_escaped(x)}</b>" if bold else _escaped(x) for x in lines)
    font = f'<font color="{colour}" point-size="{size}">{body}</font>'
    return f'<tr><td align="left" balign="left" bgcolor="{fill}">{font}</td></tr>'


def _box(name: str, rows: list[str], colour: str) -> str:
    table = f'<table border="1" color="{colour}" cellborder="0" cellspacing="0" cellpadding="3">'
    return f"{name} [label=<{table}{''.join(rows)}</table>>]"


def _sizes(arrays: list[Buffer]) -> str:
    """The label of an arrow: the shapes that it carries, without scalars or axes of one."""
    shapes = (str([n for n in x.shape if n != 1]) for x in arrays if x.nbytes > x.dtype.itemsize)
    return _escaped(shortened(list(dict.fromkeys(shapes)), 2))


class _Drawing:
    def __init__(self, outline: Outline, span: range) -> None:
        self._outline, self._span = outline, span
        instructions = outline.program.instructions
        everything = [x for x in outline.summaries if not isinstance(instructions[x.number], Jump)]
        self._preparations: dict[int, list[int]] = collections.defaultdict(list)
        everything = self._folded(everything)
        self._kernels = {x.number: x for x in everything if x.number in span}
        self._sides = self._placed(everything)
        self._notes: dict[int, list[str]] = collections.defaultdict(list)
        self._arrows = list(self._drawn(self._flows(everything)))

    def _folded(self, kernels: list[Summary]) -> list[Summary]:
        """The kernels, less those that only fill an array or copy one from outside: its first reader names them."""
        computed: set[Buffer] = set()
        prepared: dict[Buffer, list[Summary]] = collections.defaultdict(list)
        kept = []
        for x in kernels:
            reads, writes = self._arrays(x.reads), self._arrays(x.writes)
            earlier = [y for array in reads for y in prepared.pop(array, ())]
            x = x._replace(reads=[*x.reads, *(z for y in earlier for z in y.reads if z.kind != "temporary")])
            if x.moves and not x.enclosing and computed.isdisjoint(reads) and [y.kind for y in writes] == ["temporary"]:
                prepared[writes[0]] += [*earlier, x]
            else:
                self._preparations[x.number] = sorted({y.number for y in earlier})
                computed.update(y for y in writes if y.kind != "variable")
                kept.append(x)
        return sorted([*kept, *itertools.chain(*prepared.values())], key=lambda x: x.number)

    def _placed(self, kernels: list[Summary]) -> dict[int, bool]:
        """Whether each kernel is on the right. A loop stays whole, and a check goes with what it reads."""
        sides: dict[int, bool] = {}
        late: set[Buffer] = set()
        for x in kernels:
            if x.enclosing:
                right = self._outline.blocks[x.enclosing[0]].origin.phase != FORWARD
            else:
                right = not x.early if x.phase else not late.isdisjoint(self._arrays(x.reads))
            sides[x.number] = right
            late.update(self._arrays(x.writes) if right else ())
        return sides

    def _arrays(self, buffers: list[Buffer]) -> list[Buffer]:
        return list(map(self._outline.array_of, buffers))

    def _flows(self, kernels: list[Summary]) -> list[tuple[int, int, Buffer]]:
        """The writer, the reader and the array, for each value that a kernel of the picture reads from another."""
        writers: dict[Buffer, list[int]] = collections.defaultdict(list)
        readers: dict[Buffer, list[Summary]] = collections.defaultdict(list)
        flows = []
        for x in kernels:
            reads = [y for y in self._arrays(x.reads) if y.kind != "variable"]
            for array in reads if x.number in self._span else ():
                flows += [(i, x.number, array) for i in writers[array]]
                readers[array].append(x)
            loops = {i for i in x.enclosing if self._outline.blocks[i].repeats}
            for array in self._arrays(x.writes):
                again = (y for y in readers[array] if y is not x and not loops.isdisjoint(y.enclosing))
                flows += [(x.number, y.number, array) for y in again]  # what a loop carries to its next step
                writers[array] = [x.number] if array in reads else [*writers[array], x.number]
        return flows

    def _drawn(self, flows: list[tuple[int, int, Buffer]]) -> Iterator[str]:
        arrays: dict[tuple[int, int], list[Buffer]] = collections.defaultdict(list)
        for writer, reader, array in flows:
            arrays[writer, reader].append(array)
        outgoing, incoming = (collections.Counter(pair[i] for pair in arrays) for i in (0, 1))
        for (writer, reader), carried in arrays.items():
            scalars = not any(x.shape for x in carried)
            crowded = outgoing[writer] > _MOST_ARROWS * (1 if scalars else 2) or incoming[reader] > 3 * _MOST_ARROWS
            if writer not in self._kernels or (crowded and (scalars or abs(reader - writer) > _MOST_ARROWS)):
                self._notes[reader].append(f"#{writer}")
                continue
            label = _sizes(carried)
            if writer > reader:
                yield f"k{writer} -> k{reader} [style=dotted constraint=false]"
            elif self._sides[writer] != self._sides[reader]:
                yield f'k{writer} -> k{reader} [style=dashed color="#999999" minlen=0 weight=2]'
            elif self._sides[writer]:
                yield f"k{reader} -> k{writer} [dir=back label=< {label}>]"
            else:
                yield f"k{writer} -> k{reader} [label=< {label}>]"

    def _named(self, buffers: list[Buffer], kinds: tuple[str, ...]) -> list[str]:
        arrays = [x for x in self._arrays(buffers) if x.kind in kinds and not self._outline.is_optimizers(x)]
        return [f"{self._outline.name(x) or x} {list(x.shape)}".replace(", ", ",") for x in dict.fromkeys(arrays)]

    def _kernel(self, x: Summary) -> str:
        colour = _COLOURS.get(x.phase, _GREY)[0]
        check = isinstance(self._outline.program.instructions[x.number], Check)
        rows = [_row(f"#{x.number}  {'check' if check else x.title}", "#ffffff", colour, bold=True)]
        if not x.moves:
            rows += [_row(f"{phase}: {shortened(ops, 5)}", *_COLOURS[phase]) for phase, ops in x.work.items()]
        updated = [y for y in x.writes if y.kind == "variable"]
        results = [describe(y.shape, y.dtype) for y in self._arrays(x.writes) if y.kind == "result"]
        facts = {
            "takes": self._named(x.reads, ("argument",)),
            "reads": self._named([y for y in x.reads if y not in updated], ("variable", "captured")),
            "uses": self._notes[x.number],
            "prepared by": [f"#{number}" for number in self._preparations[x.number]],
            "updates": self._named(updated, ("variable",)),
            "returns": results,
        }
        rows += [
            _row(f"{verb} {shortened(names)}", size=10, bold=verb in ("takes", "returns"))
            for verb, names in facts.items()
            if names
        ]
        rows += [_row(brief(line), _GREY[0], size=9) for line in x.lines[: 0 if x.moves else 2]]
        return _box(f"k{x.number}", rows, colour)

    def _nested(self, kernels: list[Summary], depth: int) -> Iterator[str]:
        for inside, group in itertools.groupby(kernels, lambda x: x.enclosing[depth : depth + 1]):
            if inside:
                title = _escaped(self._outline.blocks[inside[0]].title)
                yield f"subgraph cluster_{inside[0]} {{ label=<<b>{title}</b>> fontsize=13"
                yield 'style="rounded,filled" fillcolor="#f4f4f4" color="#666666"'
                yield from self._nested(list(group), depth + 1)
                yield "}"
            else:
                yield from map(self._kernel, group)

    def statements(self) -> Iterator[str]:
        for right, title in enumerate(("forward", "backward and update")):
            kernels = [x for x in self._kernels.values() if self._sides[x.number] == right]
            yield f'subgraph cluster_side{right} {{ label="{title}" color="#cccccc" style=rounded fontsize=16'
            yield from self._nested(kernels, 0)
            yield "}"
        yield from self._arrows


class Picture:
    """It shows in a notebook, and `save` writes it to a file. `dot` is its source."""

    def __init__(self, outline: Outline, name: str, span: range) -> None:
        shown, count = span[:MOST_KERNELS], len(outline.summaries)
        title = name
        if len(shown) < count:
            part = f"instructions {shown.start} up to {shown.stop} of {count}"
            title = f"{name}: {part}; program.draw(start, stop) shows others"
        settings = [
            f"graph [fontname=Helvetica labelloc=t label=<<b>{_escaped(title)}</b>> fontsize=18]",
            "graph [ranksep=0.25 nodesep=0.3 newrank=true]",
            "node [fontname=Helvetica shape=plain]",
            'edge [fontname=Helvetica fontsize=9 color="#444444" fontcolor="#444444" arrowsize=0.7]',
        ]
        self.dot = "\n".join(["digraph {", *settings, *_Drawing(outline, shown).statements(), "}\n"])

    def _rendered(self, form: str) -> bytes:
        try:
            import graphviz
        except ImportError:
            message = 'a picture needs the `graph` extra, as in pip install ".[graph]"; a .dot file is saved without it'
            raise error(ImportError, message) from None
        if form not in graphviz.FORMATS:
            formats = ".svg, .png, .pdf or .dot"
            raise error(ValueError, f"the file's name must end in a format such as {formats}, not {form!r}")
        try:
            return graphviz.pipe("dot", form, self.dot.encode(), quiet=True)
        except graphviz.ExecutableNotFound:
            message = "a picture needs Graphviz's `dot` program on the PATH, as from apt install graphviz"
            raise error(RuntimeError, f"{message}; a .dot file is saved without it") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the picture in the format that the name ends in: .svg, .png, .pdf, .dot, or another of Graphviz's."""
        form = Path(path).suffix[1:].lower()
        data = self.dot.encode() if form in ("dot", "gv") else self._rendered(form)
        Path(os.path.expanduser(path)).write_bytes(data)

    def _repr_svg_(self) -> str:
        return self._rendered("svg").decode()

    def __repr__(self) -> str:
        return "<a picture of a program: it shows in a notebook, and .save('program.svg') writes it>"
