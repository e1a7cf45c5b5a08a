import re

import pytest

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.io.tables import STYLES, render_table


def test_text_table_aligns_wide_characters_and_removes_newlines():
    table = render_table(["System", "BLEU"], [["動的融合", "9.50"], ["a\nb", "10.25"]], notes=["n"])
    assert table.split("\n") == [
        "System     BLEU",
        "---------------",
        "動的融合   9.50",
        "a b       10.25",
        "",
        "n",
    ]


def test_markdown_cells_are_escaped():
    table = render_table(["System", "BLEU"], [["<b>a|_b_[c](d)&lt;`", "1*"]], "markdown")
    assert table.split("\n")[2] == r"| \<b\>a\|\_b\_\[c\](d)\&lt;\` |  1\* |"


def test_latex_cells_are_escaped():
    table = render_table(["S", "B"], [[r"[1]a_b&5%\x--y", "1†"]], "latex", ["one\n\\two"])
    lines = table.split("\n")
    assert lines[0] == r"\begin{tabular}{lr}"
    assert lines[4] == r"{[}1{]}a\_b\&5\%\textbackslash{}x-{}-y & 1\dag{} \\"
    assert lines[-2:] == [r"\end{tabular}", r"% one \two"]


@pytest.mark.parametrize("style", STYLES)
def test_numeric_cells_are_not_reformatted(style):
    cells = ["007", "1e5", "0.10", "1,000", "+1.50", "True", "nan"]
    table = render_table(list("abcdefg"), [cells], style)
    assert cells in [re.findall(r"[\w.,+]+", line) for line in table.split("\n")]


def test_markdown_table_has_alignment_row_and_notes():
    table = render_table(["System", "BLEU "], [["a", "9.50 "]], "markdown", ["*"])
    assert table == "| System | BLEU  |\n|:-------|------:|\n| a      | 9.50  |\n\n- \\*"


def test_unknown_format_lists_the_choices():
    with pytest.raises(InputError, match="text, markdown, latex"):
        render_table(["S"], [], "html")
