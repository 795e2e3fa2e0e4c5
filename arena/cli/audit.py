"""`arena audit`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from arena.auditing.advice import summary
from arena.auditing.findings import Row
from arena.auditing.gate import failures
from arena.auditing.loading import function_named, model_named
from arena.auditing.report import table
from arena.auditing.run import REPORT, ROWS, audit
from arena.leaderboards.tables.formats import write
from arena.notices import notice
from arena.store.output import Output

GATE_FAILED = 3


def main(arguments: Namespace) -> int:
    sys.path.insert(0, str(Path.cwd()))
    with redirect_stdout(sys.stderr):
        model, preprocess = model_named(arguments.model, arguments.weights)
        audit(
            model,
            arguments.cut,
            arguments.images,
            weights=arguments.weights,
            preprocess=function_named(arguments.preprocess) if arguments.preprocess else preprocess,
            defenses=arguments.defense,
            attacks=arguments.attack,
            plugins=arguments.plugin,
            size=arguments.size,
            channels=arguments.channels,
            victims=arguments.victims,
            seeds=arguments.seeds,
            agreement=arguments.agreement,
            device=arguments.device,
            out=arguments.out,
        )
    folder = Output(arguments.out).folder
    rows = json.loads((folder / ROWS).read_bytes())
    _show(arguments.format, rows, folder)
    if arguments.fail_on and (failing := failures(rows, arguments.fail_on, arguments.defense)):
        notice(f"The gate at {arguments.fail_on} fails: {'; '.join(failing)}")
        return GATE_FAILED
    return 1 if any(row["errors"] for row in rows) else 0


def _show(form: str, rows: list[Row], folder: Path) -> None:
    if form == "html":
        sys.stdout.buffer.write((folder / REPORT).read_bytes())
    elif form == "csv":
        write(form, [], [row | {"shape": "×".join(map(str, row["shape"]))} for row in rows])
    else:
        write(form, [table(rows)], rows)
    if form == "table":
        print(*summary(rows), f"Report: {folder / REPORT}", sep="\n\n")
    else:
        notice(f"Report: {folder / REPORT}")
