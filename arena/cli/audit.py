"""`arena audit`."""

import sys
from contextlib import redirect_stdout
from typing import Literal

from arena.cli.options import (
    DEFAULT_OUT,
    Attacks,
    Defenses,
    Force,
    Format,
    Int,
    Out,
    Plugins,
    Several,
)
from arena.notices import notice

GATE_FAILED = 3


def main(
    *,
    model: str,
    cut: Several,
    images: str,
    public: str | None = None,
    weights: str | None = None,
    preprocess: str | None = None,
    size: Int | None = None,
    channels: Int | None = None,
    victims: Int = 16,
    seeds: Int = 1,
    agreement: float = 0.97,
    agreement_of: str | None = None,
    device: str | None = None,
    format: Format = "table",
    fail_on: Literal["linkable", "coarse", "recognisable", "exact"] | None = None,
    defense: Defenses = (),
    attack: Attacks = (),
    plugin: Plugins = (),
    out: Out = DEFAULT_OUT,
    share_pictures: bool = False,
    force: Force = False,
) -> int:
    """Find out whether a trained model's cut or weights give its images away.

    Args:
        model: The MODULE:FUNCTION that builds it, or timm/NAME.
        cut: One or more layers, output[.KEY], or weights.
        images: A folder or .npz file.
        public: With --cut weights, the attacker's images of other classes.
        weights: A safetensors file, or a saved state dict.
        preprocess: The MODULE:FUNCTION that maps images in [0, 1] to the model's input.
        size: Scale and crop the images to N×N.
        channels: 1 for grey, 3 for colour.
        victims: How many images to attack.
        seeds: How many seeds to play; more give intervals.
        agreement: The share of the model's answers that tune keeps.
        agreement_of: Whether the model's output is logits or an embedding.
        device: cpu or cuda; by default a GPU if there is one.
        fail_on: Exit with 3 at or above this severity, or if a doubt remains.
        defense: The SPEC of a defense to try; repeatable.
        attack: The same for an attack.
        share_pictures: Put the pictures of your images into audit.html itself.
    """
    from arena.auditing.grades.gate import failures
    from arena.auditing.grades.report import summary, tables
    from arena.auditing.model.loading import model_named
    from arena.auditing.model.utility import kind_named
    from arena.auditing.run import REPORT, rows_and_page
    from arena.leaderboards.tables.formats import write
    from arena.plugins.importing import function_named
    from arena.store.output import Output

    kind_named(agreement_of)  # It refuses an unknown word before the model is built.
    with redirect_stdout(sys.stderr):
        network, its_own = model_named(model, weights)
        rows, page = rows_and_page(
            network,
            cut,
            images,
            public=public,
            weights=weights,
            preprocess=function_named(preprocess) if preprocess else its_own,
            defenses=defense,
            attacks=attack,
            plugins=plugin,
            size=size,
            channels=channels,
            victims=victims,
            seeds=seeds,
            agreement=agreement,
            agreement_of=agreement_of,
            device=device,
            out=out,
            share_pictures=share_pictures,
            force=force,
        )
    folder = Output(out).folder
    if format == "html":
        sys.stdout.buffer.write(page)
    elif format == "csv":
        write(format, [], [row | {"shape": "×".join(map(str, row["shape"]))} for row in rows])
    else:
        write(format, tables(rows), rows)
    if format == "table":
        print(*summary(rows), f"Report: {folder / REPORT}", sep="\n\n")
    else:
        notice(f"Report: {folder / REPORT}")
    if fail_on and (failing := failures(rows, fail_on, defense)):
        notice(f"The gate at {fail_on} fails: {'; '.join(failing)}")
        return GATE_FAILED
    return 1 if any(row["errors"] for row in rows) else 0
