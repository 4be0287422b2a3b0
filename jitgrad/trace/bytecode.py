"""What a function's code can read from outside, as far as its bytecode tells."""

import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

_REFLECTION = {"vars", "__dict__", "asdict", "astuple"}  # these read attributes without naming them


@dataclass
class Mentions:
    """Globals are told from attributes, since a script often rebinds `loss` while its function reads `x.loss`."""

    globals: list[str] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # and the strings that could name one
    imports: list[str] = field(default_factory=list)
    # What is loaded, as ("ATTR", "GLOBAL" or "DEREF", name); and those that are loaded other than to add to them.
    loaded: set[tuple[str, str]] = field(default_factory=set)
    used: set[tuple[str, str]] = field(default_factory=set)
    reflects: bool = False
    calls_getattr: bool = False
    prefixes: set[str] = field(default_factory=set)  # the strings beside a call of `getattr`, as in f"layer{i}"


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def _adds_to(name: str, following: list[dis.Instruction]) -> bool:
    """Whether the instructions after a load of `name` make it `name.append(...)`, `name += 1` or `name[0] += 1`."""
    if [step.opname for step in following[1:3]] == ["COPY", "COPY"]:
        rest = [step.opname for step in following[4:] if step.opname != "SWAP"]
        return rest[:1] in (["LOAD_CONST"], ["LOAD_SMALL_INT"]) and rest[1:3] == ["BINARY_OP", "STORE_SUBSCR"]
    steps = [step for step in following if step.opname != "SWAP"]
    if steps[0].opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return steps[0].argval == "append"
    constant = len(steps) > 2 and steps[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and steps[1].opname == "BINARY_OP"
    return constant and steps[2].opname.startswith("STORE") and steps[2].argval == name


def _note(found: Mentions, code: types.CodeType) -> None:
    texts = [text for text in code.co_consts if isinstance(text, str) and text]
    found.attributes.update(filter(str.isidentifier, texts))
    found.reflects |= not _REFLECTION.isdisjoint(code.co_names)
    if "getattr" in code.co_names:
        found.calls_getattr = True
        found.prefixes.update(texts)
    instructions = list(dis.get_instructions(code))
    for i, instruction in enumerate(instructions):
        op, name = instruction.opname, instruction.argval
        action, _, place = op.partition("_")
        if action == "LOAD" and place in ("ATTR", "GLOBAL", "DEREF"):
            found.loaded.add((place, name))
            if not _adds_to(name, instructions[i + 1 : i + 10]):
                found.used.add((place, name))
        if op in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.append(name)
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            found.attributes.add(name)
        elif op == "IMPORT_NAME":
            found.imports.append(name)


@functools.lru_cache(maxsize=1024)
def mentions(code: types.CodeType) -> Mentions:
    """Of the code and all that is nested in it. The result is shared, so it must not be changed."""
    found = Mentions()
    for each in nested(code):
        _note(found, each)
    return found
