"""Rewrites the list of functions in numpy.md from the registry. Run `python docs/list_functions.py`."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import jitgrad  # noqa: F401
from jitgrad.trace.advice import DATA_DEPENDENT, HABITS, name_of
from jitgrad.trace.operand import FUNCTIONS, SPECIAL_UFUNCS, Operand

PAGE = Path(__file__).with_name("numpy.md")
MARKER = "<!-- What follows is written by docs/list_functions.py. -->\n"


def _paragraph(title: str, names: Iterable[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda name: (name.lower(), name)))
    return f"\n### {title}\n\n{textwrap.fill(listed, 120)}\n"


def page() -> str:
    """The page as it should be."""
    names = {name_of(f): f for f in FUNCTIONS}
    names = {name: f for name, f in names.items() if hasattr(np, name.partition(".")[0])}
    groups = {
        "Ufuncs": [name for name, f in names.items() if isinstance(f, np.ufunc)],
        "Methods of ufuncs": [name for name in names if "." in name and not name.startswith(("linalg.", "lib."))],
        "Functions": [name for name, f in names.items() if "." not in name and not isinstance(f, np.ufunc)],
        "np.linalg": [name.removeprefix("linalg.") for name in names if name.startswith("linalg.")],
        "np.lib": [name.removeprefix("lib.") for name in names if name.startswith("lib.")],
        "scipy.special": list(SPECIAL_UFUNCS),
        "Methods and attributes of arrays": [
            x for x in dir(Operand) if x[0] != "_" and x not in {*DATA_DEPENDENT, *HABITS}
        ],
    }
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(_paragraph(*group) for group in groups.items())


if __name__ == "__main__":
    PAGE.write_text(page())
