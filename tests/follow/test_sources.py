"""A twin is made from the source of the code that runs, and shows that source to Python's tools."""

import ast
import io
import linecache
import pdb
import runpy
import sys
import traceback

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.follow.twins import twin

SOURCE = """import numpy as np

def helper(y):
    return 1 / y

def f(x, n=3):
    total = 0
    for i in range(n):
        if i == 1:
            continue
        elif i > 5:
            total = None
        total += (
            np.sum(x)
            * helper(n - 4)
        )
    while total > 100:
        total /= 2
    if n > 50:
        return 0
    return total
"""


def defined(path, source=SOURCE):
    path.write_text(source)
    return runpy.run_path(str(path))["f"]


EDITS = [
    ("n - 4", "n - 5"),
    ("n - 4", "n - 4.0"),
    ("+=", "-="),
    ("x, n=3", "x, *, n=3"),
    ("import", "\nimport"),
    (":", ""),
]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_a_file_that_was_edited_after_its_import_is_not_used(old, new, tmp_path):
    f = defined(tmp_path / "model.py")
    (tmp_path / "model.py").write_text(SOURCE.replace(old, new))
    assert twin(f) is None
    assert jg.jit(f, backend="numpy")(np.ones(2)) == -4


def test_a_file_that_is_imported_again_is_read_again(tmp_path):
    assert twin(defined(tmp_path / "model.py"))(np.ones(2)) == -4
    assert twin(defined(tmp_path / "model.py", SOURCE.replace("n - 4", "n - 2.5")))(np.ones(2)) == 8


def test_text_that_looks_like_a_definition_or_an_import_misleads_nothing(tmp_path):
    source = '"""\nimport text\ndef f():\n"""\nif True:\n    import math\ntext = "a"\n'
    source += "f = lambda: (text.upper(), math.sqrt(4))"
    assert twin(defined(tmp_path / "model.py", source))() == ("A", 2)


def test_only_the_functions_own_part_of_a_long_file_is_parsed(tmp_path, monkeypatch):
    others = "".join(f"def other{i}(x):\n    return np.sin(x) + {i}\n" for i in range(500))
    f, parse, lengths = defined(tmp_path / "model.py", others + SOURCE + others), ast.parse, []
    monkeypatch.setattr(ast, "parse", lambda text: lengths.append(len(text.strip())) or parse(text))
    assert twin(f) and max(lengths) < len(SOURCE)


def test_a_notebook_cell_is_followed(monkeypatch):
    """IPython keeps a cell's text in `linecache`, and compiles each of its statements by itself."""
    name, space = "<cell 1>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(keepends=True), name))
    for statement in ast.parse(SOURCE).body:
        exec(compile(ast.Module([statement], []), name, "exec"), space)
    assert twin(space["f"])(np.ones(2)) == -4


def test_a_function_whose_asserts_pytest_has_rewritten_is_followed():
    def f(x):
        assert x[0] > 0
        y = np.array([x[0], x[1]])
        assert isinstance(y, np.ndarray), "a message"
        return y[0] if y[1] > 0 else y[1]

    compiled = jg.jit(f, backend="numpy")
    assert [compiled(np.array([1.0, y])) for y in (2, -2, 3)] == [1, -2, 1]
    with pytest.raises(AssertionError):
        compiled(-np.ones(2))


def test_a_traceback_has_the_users_frames_and_lines(tmp_path):
    f = defined(tmp_path / "model.py")

    def frames(function):
        with pytest.raises(ZeroDivisionError) as caught:
            function(np.ones(2), 4)
        assert not hasattr(caught.value, "__notes__") and caught.value.__context__ is None
        return [(x.filename, x.lineno, x.name, x.colno, x.end_colno) for x in traceback.extract_tb(caught.tb)[1:]]

    def users(found):
        return [x for x in found if x[0] == str(tmp_path / "model.py")]

    for transformed in (jg.jit(f, backend="numpy"), jg.grad(f)):
        found = frames(transformed)
        assert users(found) == frames(f) == found[-2:] and len(found) <= 3


def test_coverage_sees_the_lines_that_python_runs(tmp_path):
    f = defined(tmp_path / "model.py")

    def lines(function):
        seen, before = set(), sys.gettrace()

        def note(frame, event, argument):
            if frame.f_code.co_filename == f.__code__.co_filename:
                seen.add((frame.f_code.co_name, frame.f_lineno))
                return note

        sys.settrace(note)
        try:
            function(np.ones(2))
        finally:
            sys.settrace(before)
        return seen

    assert lines(jg.grad(f)) == lines(f)


def test_pdb_stops_in_the_users_source_and_shows_its_variables(tmp_path):
    f, shown = defined(tmp_path / "model.py"), io.StringIO()
    commands = io.StringIO(f"tbreak {tmp_path / 'model.py'}:10\ncontinue\np i, n\ncontinue\n")
    debugger, before = pdb.Pdb(stdin=commands, stdout=shown, nosigint=True, readrc=False), sys.gettrace()
    debugger.runcall(jg.grad(f), np.ones(2))
    sys.settrace(before)
    assert "model.py(10)f()\n-> continue" in shown.getvalue() and "(1, 3)" in shown.getvalue()
