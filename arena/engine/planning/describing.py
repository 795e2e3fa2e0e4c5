"""The record of a board: its protocol, and what it takes to play it again."""

import platform
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from arena import __version__
from arena.data.reading import is_public
from arena.engine.planning.board_ids import board_id
from arena.engine.planning.resolution import Choices
from arena.engine.protocol.studies import Variant
from arena.engine.protocol.values import as_toml
from arena.engine.stages.graph import ResolvedProtocol
from arena.plugins.identity import label
from arena.store.output import Output
from arena.store.records import BoardInfo
from arena.tracks.catalogue import TRACKS

# These say who plays or where, not what the protocol is. `store` may hold a password.
_NOT_THE_PROTOCOL = {"defenses", "attacks", "plugins", "seeds", "store", "resources"}


def describe(
    source: str | Path,
    variant: Variant,
    resolved: ResolvedProtocol,
    choices: Choices,
    output: Output,
) -> BoardInfo:
    protocol, data, test = variant.protocol, choices.data, resolved.splits["test"]
    sizes = test.labels.unique(return_counts=True)[1].double()
    earlier = output.boards.info(board := board_id(resolved))
    sources = [protocol.data.name if data is None else data]
    sources += filter(None, [protocol.data.source_data, protocol.classes.public_data])
    arguments = [str(source)]
    for key, value in variant.settings.items():
        if key.split(".")[0] not in _NOT_THE_PROTOCOL:
            arguments += ["--set", f"{key}={as_toml(value)}"]
    described = protocol.model_dump(exclude=_NOT_THE_PROTOCOL)
    if data is not None:
        described["data"]["name"] = f"({type(data).__name__} passed from Python)"
    if choices.model is not None:
        described["model"] = {"name": label(choices.model), "cut": protocol.model.cut}
    files = [str(Path(f).expanduser().absolute()) for f in (*protocol.plugins, *choices.plugins)]
    return BoardInfo(
        id=board,
        name=protocol.name,
        variant=resolved.variant or (earlier.variant if earlier else ""),
        note=protocol.note,
        accuracy_budget=protocol.accuracy_budget,
        compute_budget=protocol.compute_budget,
        tracks=[track.track_info(resolved) for track in TRACKS],
        protocol=described,
        image_counts={
            role: len(images)
            for role, images in resolved.splits.roles.items()
            if len(images) and not role.startswith("evaluator_")
        },
        test_images=len(test),
        evenness=float(len(sizes) ** 2 / (1 / sizes).sum() / len(test)),
        majority=1 / len(sizes),
        epochs=resolved.protocol.training.epochs,
        class_names=list(resolved.splits.class_names),
        pictures_may_leave=protocol.share_pictures or all(map(is_public, sources)),
        versions=versions(),
        arguments=arguments,
        from_python=data is not None or choices.model is not None,
        plugins=sorted({*map(str, choices.plugins), *(earlier.plugins if earlier else ())}),
        folder=str(Path.cwd()),
        plugin_files=sorted({*files, *(earlier.plugin_files if earlier else ())}),
        fingerprint=resolved.splits.fingerprint,
        played=time.time(),
    )


def versions() -> dict[str, str]:
    found = {"arena": __version__, "python": platform.python_version()}
    for package in ("torch", "ray", "mlflow"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
