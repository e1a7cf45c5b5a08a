"""Render tables as plain text, Markdown or LaTeX. Cells are escaped, never parsed."""

import re
from collections.abc import Sequence

from ..errors import InputError

_TABULATE_FORMATS = {"text": "simple", "markdown": "pipe", "latex": "latex_raw"}
STYLES = tuple(_TABULATE_FORMATS)

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: "{" + character + "}" for character in "[]*"},  # else an argument of \\
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "§": r"\S{}",
    }
)


def render_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    style: str = "text",
    notes: Sequence[str] = (),
) -> str:
    """Render ``rows`` in ``style``, then ``notes``. Only the first column is left-aligned."""
    from tabulate import tabulate

    if style not in STYLES:
        raise InputError(f"unknown table format {style!r}; choose from {', '.join(STYLES)}.")
    # ``header`` is passed as a row, because tabulate widens each column that has a header.
    top_line, *lines = tabulate(
        [[_escape(cell, style) for cell in row] for row in (header, *rows)],
        tablefmt=_TABULATE_FORMATS[style],
        colglobalalign="right",
        colalign=["left"],
        disable_numparse=True,
        preserve_whitespace=True,  # trailing spaces align scores that lack a significance marker
    ).split("\n")
    if style == "latex":
        rule, header_line, *body = (line.removeprefix(" ") for line in lines)
        comments = [f"% {_escape(note, 'text')}" for note in notes]
        return "\n".join([top_line, rule, header_line, rule, *body, *comments])
    if style == "markdown":
        lines.insert(1, top_line)
    else:
        lines = [lines[0], top_line.replace(" ", "-"), *lines[1:-1]]
    bullet = "- " if style == "markdown" else ""
    footer = ["", *(bullet + _escape(note, style) for note in notes)] if notes else []
    return "\n".join([*lines, *footer])


def _escape(text: str, style: str) -> str:
    """Replace control characters in ``text`` with spaces, and escape the markup of ``style``."""
    text = "".join(character if character.isprintable() else " " for character in text)
    if style == "markdown":
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)
    if style == "latex":
        return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))  # "--" would be an en dash
    return text
