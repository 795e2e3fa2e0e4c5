"""This module writes tables and rows in every format, and escapes names so they stay text."""

import csv
import io
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from arena.leaderboards.tables.wording import Table, one_line

_PIPED_WIDTH = 400
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After a line break, these would be read as its options.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        "ε": r"$\varepsilon$",
        "δ": r"$\delta$",
        "×": r"$\times$",
        "²": "$^2$",
        "–": "--",
    }
)


def print_table(table: Table, console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading, numeric in zip(table.headings, table.numeric, strict=True):
        grid.add_column(Text(heading), justify="right" if numeric else "left", overflow="fold")
    for cells in table.cells:
        grid.add_row(*(Text(one_line(cell)) for cell in cells))
    console.print(Text(one_line(table.title), "bold"))
    if table.finding:
        console.print(Text(one_line(" ".join(table.finding))), soft_wrap=True)
    for warning in table.warnings:
        console.print(Text(f"Warning: {one_line(warning)}", "yellow"), soft_wrap=True)
    console.print(grid)
    for note in table.notes:
        console.print(Text(one_line(note), "dim"), soft_wrap=True)
    console.print()


def as_json(rows: Sequence[dict[str, Any]]) -> str:
    return json.dumps(rows, indent=2, allow_nan=False) + "\n"


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        text = " ".join(map(str, value)) if isinstance(value, list) else value
        text = json.dumps(text, ensure_ascii=False) if isinstance(text, dict) else text
        if not isinstance(text, str):
            return text
        text = one_line(text)
        # A leading apostrophe is how spreadsheets are told that a cell is text.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows([map(cell, rows[0]), *(map(cell, row.values()) for row in rows)])
    return buffer.getvalue()


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$!#])", r"\\\1", one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    return "\n".join(
        [
            *(f"**Warning:** {markdown_text(warning)}\n" for warning in table.warnings),
            line(list(map(markdown_text, table.headings))),
            line(["---:" if numeric else ":---" for numeric in table.numeric]),
            *(line(list(map(markdown_text, cells))) for cells in table.cells),
            "",
            *(f"- {markdown_text(note)}" for note in table.notes),
            "",
        ]
    )


def as_latex(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(one_line(cell).translate(_LATEX) for cell in cells) + r" \\"

    remarks = [table.title, *table.warnings, *table.notes]
    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    return "\n".join(
        [
            *(f"% {one_line(remark).translate(_LATEX)}" for remark in remarks),
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            line(table.headings),
            r"\midrule",
            *map(line, table.cells),
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def write(form: str, tables: Sequence[Table], rows: Sequence[dict[str, Any]]) -> None:
    """Print the rows if the format is json or csv, and otherwise the tables."""
    if form == "table":
        said: set[str] = set()
        for table in tables:  # Tracks share most of their notes, and once is enough.
            remarks = {name: getattr(table, name) for name in ("finding", "warnings", "notes")}
            new: dict[str, Any] = {
                k: [t for t in own if t not in said] for k, own in remarks.items()
            }
            print_table(replace(table, **new))
            said.update(*remarks.values())
    elif form in ("json", "csv"):
        sys.stdout.buffer.write((as_json if form == "json" else as_csv)(rows).encode())
    else:
        as_text = as_markdown if form == "markdown" else as_latex
        sys.stdout.buffer.write("\n".join(map(as_text, tables)).encode())
