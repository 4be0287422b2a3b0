"""Rewrites the API page, and the lists of functions, from the package. Run `python docs/generate.py`."""

import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from scipy import stats

import jitgrad as jg
from jitgrad.compiled import Compiled
from jitgrad.follow import calls
from jitgrad.inspection.listing import Listing
from jitgrad.inspection.picture import Picture
from jitgrad.inspection.profiling import Profile
from jitgrad.libraries import _FORMS
from jitgrad.libraries.special.table import VALUE_ONLY
from jitgrad.trace.advice import ABSENT, DATA_DEPENDENT, name_of
from jitgrad.trace.libraries import load_forms
from jitgrad.trace.operand import FUNCTIONS, Operand

MARKER = "<!-- What follows is written by docs/generate.py. -->\n"
MODULES = jg, jg.nn, jg.nn.init, jg.optim, jg.random, jg.linalg, jg.distributed
RETURNED = Compiled, Listing, Picture, Profile


def _paragraph(title: str, names: Iterable[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda name: (name.lower(), name)))
    return f"\n### {title}\n\n{textwrap.fill(listed, 120)}\n"


def _has_form(x: Any) -> bool:
    if isinstance(x, np.ufunc | type(np.sum)):
        return x in FUNCTIONS and x not in VALUE_ONLY
    return calls.has_form(x) or bool(calls._special_forms(x if inspect.isclass(x) else type(x)))


def _library_functions(library: str) -> dict[str, list[str]]:
    """The public names that have forms, in each of a library's packages."""
    found = {}
    for package in _FORMS:  # one may export another's function, as `scipy.fftpack` does NumPy's `fftshift`
        load_forms(package)
    for package in sorted(x for x in _FORMS if x.startswith(library)):
        module = importlib.import_module(package)
        found[package] = [name for name in module.__all__ if _has_form(getattr(module, name))]
    return {package: names for package, names in found.items() if names}


def _scipy_functions() -> str:
    """The page says in words that every distribution of one variable is supported."""
    found = _library_functions("scipy")
    kinds = stats.rv_continuous | stats.rv_discrete
    found["scipy.stats"] = [name for name in found["scipy.stats"] if not isinstance(getattr(stats, name), kinds)]
    return "".join(_paragraph(*group) for group in found.items())


def _numpy_functions() -> str:
    outlying = {package.replace("numpy", "np"): names for package, names in _library_functions("numpy").items()}
    names = {name_of(f): f for f in FUNCTIONS if getattr(f, "__module__", "scipy.special") not in _FORMS}
    names = {name: f for name, f in names.items() if hasattr(np, name.partition(".")[0])}
    groups = {
        "Methods of ufuncs": [name for name in names if "." in name and not name.startswith(("linalg.", "lib."))],
        "Functions": [name for name, f in names.items() if "." not in name and not isinstance(f, np.ufunc)],
        "np.lib": [name.removeprefix("lib.") for name in names if name.startswith("lib.")],
        **outlying,
        "Methods and attributes of arrays": [
            x for x in dir(Operand) if x[0] != "_" and x not in {*DATA_DEPENDENT, *ABSENT, "weak"}
        ],
    }
    return "".join(_paragraph(*group) for group in groups.items())


def _public_names(module: ModuleType) -> list[str]:
    defined = [name for name, x in vars(module).items() if getattr(x, "__module__", None) == module.__name__]
    names = getattr(module, "__all__", [name for name in defined if not name.startswith("_")])
    return sorted((name for name in names if not inspect.ismodule(getattr(module, name))), key=str.lower)


def _members(kind: type, listed: set[Any]) -> Iterator[tuple[str, Any]]:
    """A class's methods and properties, less those that are listed under a base or are the same as a NumPy array's."""
    bases = [base for base in kind.__mro__[1:] if base in listed]
    if kind is jg.Variable:
        bases.append(np.ndarray)
    for name in dir(kind):
        if name.startswith("_") or any(hasattr(base, name) for base in bases):
            continue
        member = inspect.getattr_static(kind, name)
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if inspect.isfunction(function) and function.__module__.split(".")[:2] == kind.__module__.split(".")[:2]:
            yield name, getattr(kind, name)


def sections() -> dict[str, list[tuple[str, Any]]]:
    """Each public name with its object, by section."""
    found = {module.__name__: [(name, getattr(module, name)) for name in _public_names(module)] for module in MODULES}
    found["Returned objects"] = [(kind.__name__, kind) for kind in RETURNED]
    listed = {x for entries in found.values() for _, x in entries}

    def with_members(name: str, x: Any) -> list[tuple[str, Any]]:
        members = _members(x, listed) if inspect.isclass(x) else ()
        return [(name, x), *((f"{name}.{key}", member) for key, member in members)]

    return {title: [row for entry in entries for row in with_members(*entry)] for title, entries in found.items()}


def docstring(x: Any) -> str:
    """A class needs its own, while a method may have that of the one that it overrides."""
    return inspect.cleandoc(x.__doc__ or "") if inspect.isclass(x) else inspect.getdoc(x) or ""


def _signature(x: Any) -> str:
    """The parameters and their defaults. The annotations, mostly `Any` for an array, would only hide them."""
    function = x.__init__ if inspect.isclass(x) else x
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return re.sub(r"<class '([\w.]+)'>|<function (\w+) at \w+>", r"\1\2", text).replace("numpy.", "np.")


def _summary(x: Any) -> str:
    return " ".join(docstring(x).partition("\n\n")[0].split())


def _api() -> str:
    """Names that have one summary share a line, and so does a layer with the function that it only wraps."""
    lines = []
    for title, entries in sections().items():
        objects, calls = dict(entries), defaultdict(list)
        for name, x in entries:
            wrapped = re.fullmatch(r"`(?:nn\.)?(\w+)` as a (?:layer|Module)\.", _summary(x))
            summary = _summary(objects[wrapped[1]] if wrapped else x)
            if not name.endswith(".reset_parameters"):  # the page's introduction has it
                calls[summary].append(f"`{name}{'' if x in RETURNED else _signature(x)}`")
        lines += ["", f"## {title}", "", *(f"- {', '.join(names)}: {summary}" for summary, names in calls.items())]
    return "\n".join(lines) + "\n"


def page(name: str) -> str:
    """The page as it should be."""
    return Path(__file__).with_name(name).read_text("utf-8").partition(MARKER)[0] + MARKER + PAGES[name]()


PAGES = {"api.md": _api, "numpy.md": _numpy_functions, "scipy.md": _scipy_functions}

if __name__ == "__main__":
    for name in PAGES:
        Path(__file__).with_name(name).write_text(page(name), "utf-8", newline="\n")
