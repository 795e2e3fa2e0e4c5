"""`arena audit`."""

import importlib
import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from arena.auditing.findings import table
from arena.auditing.run import REPORT, audit
from arena.errors import InputError, explain, require, unknown
from arena.leaderboards.formats import print_table
from arena.models.pretrained import whole_network
from arena.plugins.importing import load_file
from arena.plugins.registry import PRETRAINED_PREFIX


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
        frame = audit(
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
            out=arguments.out,
        )
    rows = json.loads(frame.to_json(orient="records"))
    print_table(table(rows))
    print(f"Report: {Path(arguments.out).absolute() / REPORT}")
    return 1 if any(row["errors"] for row in rows) else 0
