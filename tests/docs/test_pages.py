"""The manual's code runs, and its links and names lead somewhere.

A page's Python blocks run in order, in one namespace. So does each `<!-- setup ... -->` comment, which makes what a
fragment takes for granted. A block must raise if the output shown after it is an error.
"""

import builtins
import functools
import os
import re
from pathlib import Path

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import backends

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
CODE = re.compile(
    r"^(?:```python|<!-- setup)\n(?P<code>.*?)^(?:```|-->)\n(?:\n```\n(?P<error>\w+Error): (?P<message>[^\n]*))?",
    re.DOTALL | re.MULTILINE,
)
OPTIONAL = {"onnxruntime", "scipy", "torch"}
STANDALONE = {"README.md", "docs/getting-started.md"}  # these show their imports
NATIVE = {"README.md", "docs/compiling.md"}  # to save compiling, the others run on NumPy unless a GPU is under test


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def prose_of(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if CODE.search(text_of(page))])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page not in NATIVE and "cuda" not in os.environ.get("JITGRAD_TEST_BACKENDS", ""):
        reference = backends.load("numpy")
        monkeypatch.setattr(backends, "load", lambda name: reference)
    text, names = text_of(page), {} if page in STANDALONE else {"np": np, "jg": jg, "nn": jg.nn, "optim": jg.optim}
    for block in CODE.finditer(text):
        line = text.count("\n", 0, block.start("code"))
        file = tmp_path / f"line_{line + 1}.py"  # code is followed through its source
        file.write_text(block["code"], "utf-8")
        code = compile(block["code"], file, "exec")
        if block["error"]:
            with pytest.raises(getattr(builtins, block["error"]), match=re.escape(block["message"])):
                exec(code, names)
            continue
        try:
            exec(code, names)
        except ModuleNotFoundError as missing:
            if missing.name not in OPTIONAL:
                raise
            pytest.skip(f"the rest of the page needs {missing.name}")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


@pytest.mark.parametrize("page", PAGES)
def test_the_names_on_a_page_exist(page):
    for name in re.findall(r"`(?:jg\.|(?=nn\.|optim\.|distributed\.))([\w.]*\w)", prose_of(page)):
        functools.reduce(getattr, name.split("."), jg)


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []
