import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "how-gradients-work.md"


def test_the_graph_in_the_docs_is_what_their_script_prints(capsys):
    script, graph, _ = re.findall(r"```\w*\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(script, {})
    assert capsys.readouterr().out.startswith(graph)
