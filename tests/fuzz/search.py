"""Tries a seed, and shrinks its script if that fails."""

import contextlib
import re
from dataclasses import replace

from fuzz.judge import fault, tuned
from fuzz.nesting import random_script
from fuzz.scripts import Input, Line

_TUNINGS = {"numpy": ("cpu", "cpu", "cuda", "split"), "cpu": ("cpu", "cpu", "cpu", "split"), "cuda": ("cuda",)}
_NAME = r"\b[acdfsv]\d+\b"


def _end(lines, i):
    """Of a line and the block that it opens."""
    return next((j for j in range(i + 1, len(lines)) if lines[j].depth <= lines[i].depth), len(lines))


def _pruned(script):
    """Without the lines and inputs that nothing reads."""
    lines = list(script.lines)
    for i in reversed(range(len(lines))):
        made = re.match(r"def \w+|(\w+|\[.*?\])(, \w+|, \[.*?\])? = ", lines[i].text)
        later = {*script.outputs, *(x for line in lines[_end(lines, i) :] for x in re.findall(_NAME, line.text))}
        if made and later.isdisjoint(re.findall(_NAME, made[0])):
            del lines[i : _end(lines, i)]
    needed = {*script.outputs, *(x for line in lines for x in re.findall(_NAME, line.text))}
    return replace(script, lines=lines, inputs=[x for x in script.inputs if x.name in needed])


def _smaller(script):
    """Scripts with fewer calls, outputs or lines. A value may also become another, or an argument."""
    lines, kind = script.lines, next((x.kind for x in script.inputs if x.kind != "weight"), "real")
    yield script
    yield replace(script, calls=1)
    yield from (replace(script, outputs=[x]) for x in script.outputs)
    for i, (depth, text, _) in reversed(list(enumerate(lines))):
        if re.match(r"[sv]\d+[.[]|np\.", text):
            yield replace(script, lines=lines[:i] + lines[i + 1 :])
        if not (made := re.match(r"(v\d+) = (.{6,})", text)):
            continue
        name, (shape, dtype) = made[1], script.types[made[1]]
        if not depth:
            yield replace(script, outputs=[name])
        new = Input(f"a{name[1:]}", i, shape, str(dtype), kind)
        inputs, types = list(dict.fromkeys([*script.inputs, new])), script.types | {new.name: (shape, dtype)}
        for other in [*re.findall(_NAME, made[2]), new.name]:
            if types.get(other) == (shape, dtype):
                changed = [*lines[:i], Line(depth, f"{name} = {other}"), *lines[i + 1 :]]
                yield replace(script, lines=changed, inputs=inputs, types=types)


def _kind(message):
    return message[:5] if message.startswith("Value:") else re.sub(r"\d+", "", message)[:40]


def shrunk(script, backend, message, tries):
    """A shorter script with the same kind of fault, and that fault."""
    refused = set()
    while True:
        for candidate in map(_pruned, _smaller(script)):
            source = candidate.function() + "." * candidate.calls
            if source in refused or len(source) >= len(script.function()) + script.calls:
                continue
            if (tries := tries - 1) < 0:
                return script, message
            refused.add(source)
            with contextlib.suppress(Exception):  # the reference refuses a script that has lost its sense
                if (found := fault(candidate, backend)) and _kind(found) == _kind(message):
                    script, message = candidate, found
                    break
        else:
            return script, message


def report(seed, backend, counts=None, tries=150):
    """Nothing if the seed's program is right, or else its fault and a script that shows it."""
    script, tuning = random_script(seed), _TUNINGS[backend][seed % len(_TUNINGS[backend])]
    with tuned(backend, tuning):
        if not (message := fault(script, backend, counts)):
            return ""
        script, message = shrunk(script, backend, message, tries)
    comment = f"Seed {seed} on {backend}, tuned as {tuning}\n{message}"
    return "".join(f"# {line}\n" for line in comment.splitlines()) + script.source(backend, tuning)


def assert_right(seeds, backend):
    for seed in seeds:
        assert not (failure := report(seed, backend)), failure
