"""Tries a seed, and shrinks its script if that fails."""

import contextlib
import re
from dataclasses import replace

from fuzz import degenerate
from fuzz.judge import tuned, verdict
from fuzz.nesting import random_script
from fuzz.scripts import Input, Line
from fuzz.tally import PASSES, Tally

# Seeds take these in turn. Eager code has no backend, so it goes with the one that costs least.
_TUNINGS = {
    "numpy": ("cpu", "cpu", "cuda", "split", "eager", "eager"),
    "eager": ("eager",),
    "cpu": ("cpu", "cpu", "cpu", "split"),
    "cuda": ("cuda",),
}
_DEGENERATE_EVERY = 25
_NAME = r"\b(?:[acdfmpsv]\d+|like)\b"


def end_of(lines, i):
    """Of a line and the block that it opens."""
    return next((j for j in range(i + 1, len(lines)) if lines[j].depth <= lines[i].depth), len(lines))


def _pruned(script):
    """Without the lines and inputs that nothing reads."""
    lines = list(script.lines)
    for i in reversed(range(len(lines))):
        made = re.match(r"def \w+|(\w+|\[.*?\])(, \w+|, \[.*?\])? = ", lines[i].text)
        later = {*script.outputs, *(x for line in lines[end_of(lines, i) :] for x in re.findall(_NAME, line.text))}
        if made and later.isdisjoint(re.findall(_NAME, made[0])):
            del lines[i : end_of(lines, i)]
    needed = {*script.outputs, *(x for line in lines for x in re.findall(_NAME, line.text))}
    return replace(script, lines=lines, inputs=[x for x in script.inputs if x.name in needed])


def _smaller(script):
    """Scripts with fewer calls, outputs or lines. A value may also become another, or an argument."""
    lines, kind = script.lines, next((x.kind for x in script.inputs if x.kind != "weight" and x.name[0] != "p"), "real")
    yield script
    yield replace(script, calls=1)
    yield from (replace(script, outputs=[x]) for x in script.outputs)
    for i, (depth, text, _, pinned) in reversed(list(enumerate(lines))):
        if pinned:
            continue
        if re.match(r"[msv]\d+[.[]|np\.", text):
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
                if _kind(found := verdict(candidate, backend)) == _kind(message):
                    script, message = candidate, found
                    break
        else:
            return script, message


def tuning_of(seed, backend):
    return _TUNINGS[backend][seed % len(_TUNINGS[backend])]


def report(seed, backend, tally=None, tries=150):
    """Nothing if the seed's program is right, or else its fault and a script that shows it."""
    tuning = tuning_of(seed, backend)
    if seed % _DEGENERATE_EVERY == _DEGENERATE_EVERY - 1:
        case, where = degenerate.random_case(seed), "eager" if tuning == "eager" else backend
        message, source = degenerate.verdict(case, where), case.source(where)
    else:
        script = random_script(seed, tuning == "eager")
        with tuned(backend, tuning):
            if (message := verdict(script, backend)) not in PASSES:
                script, message = shrunk(script, backend, message, tries)
        source = script.source(backend, tuning)
    if tally is not None:
        tally[message if message in PASSES else "failed"] += 1
    if message in PASSES:
        return ""
    comment = f"Seed {seed} on {backend}, tuned as {tuning}\n{message}"
    return "".join(f"# {line}\n" for line in comment.splitlines()) + source


def assert_right(seeds, backend):
    """Names every seed that fails, and shows the first."""
    tally = Tally()
    failed = [seed for seed in seeds if report(seed, backend, tally, tries=0)]
    assert not failed, f"seeds {failed} fail\n{report(failed[0], backend)}"
    assert not tally.too_weak, str(tally)
