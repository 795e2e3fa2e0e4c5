"""`arena audit`."""

import importlib
import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from arena.auditing.advice import place, summary
from arena.auditing.findings import Row
from arena.auditing.report import table
from arena.auditing.run import REPORT, ROWS, audit
from arena.auditing.severity import fails
from arena.errors import InputError, explain, require, unknown
from arena.leaderboards.formats import write
from arena.models.pretrained import whole_network
from arena.notices import notice
from arena.plugins.importing import load_file
from arena.plugins.registry import PRETRAINED_PREFIX
from arena.store.output import Output
from arena.store.records import UNDEFENDED

GATE_FAILED = 3


def _function(reference: str) -> Any:
    """`MODULE:FUNCTION`, where the module is importable from the current folder or is a file."""
    location, _, name = reference.rpartition(":")
    require(
        bool(location and name), f"Write MODULE:FUNCTION, as in my_model:build, not {reference!r}"
    )
    if location.endswith(".py"):
        module = load_file(Path(location))
    else:
        try:
            module = importlib.import_module(location)
        except Exception as error:
            raise InputError(f"Cannot import {location}: {explain(error)}") from error
    if not callable(getattr(module, name, None)):
        choices = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"function in {location}:", name, choices)
    return getattr(module, name)


def _model(arguments: Namespace) -> tuple[Any, Any]:
    """The model, and the preprocessing that comes with it, if any."""
    name = arguments.model
    if name.startswith(PRETRAINED_PREFIX) and ":" not in name:
        try:
            return whole_network(name, download=arguments.weights is None)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    build = _function(name)
    try:
        return build(), None
    except Exception as error:
        raise InputError(f"Cannot build the model: {explain(error)}") from error


def main(arguments: Namespace) -> int:
    sys.path.insert(0, str(Path.cwd()))
    with redirect_stdout(sys.stderr):
        model, preprocess = _model(arguments)
        audit(
            model,
            arguments.cut,
            arguments.images,
            weights=arguments.weights,
            preprocess=_function(arguments.preprocess) if arguments.preprocess else preprocess,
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
    if arguments.fail_on and (failing := _failing(rows, arguments)):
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


def _failing(rows: list[Row], arguments: Namespace) -> list[str]:
    """Beside a defense, an undefended row is only there to compare with, unless it was named."""
    compared = bool(arguments.defense) and UNDEFENDED not in arguments.defense
    judged = [row for row in rows if not (compared and row["defense"] == UNDEFENDED)] or rows
    failing = [row for row in judged if fails(row["severity"], arguments.fail_on)]
    return [f"{place(row)} is {row['severity']}" for row in failing]
