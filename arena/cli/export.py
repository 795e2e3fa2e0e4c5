"""`arena export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from arena.cli.options import DEFAULT_OUT, Force, Int, Out, Plugins, Repeated
from arena.errors import require
from arena.notices import examples, notice

if TYPE_CHECKING:
    from arena.data.splits import Splits
    from arena.store.folder import Folder


def main(
    protocol: str | None = None,
    /,
    *,
    to: str,
    defense: Annotated[str | None, Parameter(alias="-d")] = None,
    roles: bool = False,
    board: str | None = None,
    track: str | None = None,
    seed: Int = 0,
    data: str | None = None,
    set: Repeated = (),
    plugin: Plugins = (),
    out: Out = DEFAULT_OUT,
    force: Force = False,
) -> int:
    """Write a row's model, reconstructions and scores, or the images to train your own model on.

    Args:
        protocol: With --roles, a preset or a .toml file, if not the one last run.
        to: The folder to write to.
        defense: The row's label.
        roles: Write the private, source and validation images, in place of a row.
        board: The id of the board, if not the one last run.
        track: The track whose attack to take the images from.
        seed: The seed whose model to take.
        data: With a protocol, its data, as in arena run.
        set: With a protocol, KEY=VALUE, as in arena run; repeatable.
    """
    from arena.engine.protocol.values import parse_override
    from arena.exporting.bundle import export
    from arena.exporting.rebuilding import reloaded
    from arena.exporting.stored_row import find, one_board
    from arena.plugins.importing import load_file
    from arena.store.folder import Folder
    from arena.store.output import last_run

    require(roles == (defense is None), "Give either -d LABEL for a row, or --roles for the images")
    require(protocol is None or (roles and not board), "A protocol needs --roles, and no --board")
    require(protocol is not None or not (data or set), "--data and --set need a protocol")
    folder = Folder(Path(to).expanduser(), force)
    if protocol is not None:
        settings = dict(map(parse_override, set)) | ({"data.name": data} if data else {})
        return _write_roles(_splits_of(protocol, settings, plugin, out), folder)
    played = one_board(last_run(out, board), None)
    for path in plugin:
        load_file(Path(path).expanduser())
    if defense is None:
        return _write_roles(reloaded(played), folder)
    stored = find([played], defense, track, None)
    missing: dict[str, list[str]] = {}
    for name, reason in export(stored, seed, folder).items():
        if reason:
            missing.setdefault(reason, []).append(name)
        else:
            print(f"Wrote {folder.path / name}")
    for reason, names in missing.items():
        notice(f"{stored.standing.name} has no {', '.join(names)}. {reason}")
    return 1 if missing else 0


def _splits_of(source: str, settings: dict[str, Any], plugins: Plugins, out: str) -> "Splits":
    from arena.engine.protocol.data import load_splits
    from arena.engine.protocol.studies import read_variants
    from arena.store.output import Output

    first, *others = (variant.protocol for variant in read_variants(source, settings, plugins))
    require(
        all((other.data, other.classes) == (first.data, first.classes) for other in others),
        "The boards of this study have different images; choose one with --set",
    )
    return load_splits(first, first.data.name, Output(out, first.store).cache)


def _write_roles(splits: "Splits", folder: "Folder") -> int:
    from arena.exporting.bundle import npz
    from arena.exporting.roles import OPEN_ROLES, open_roles

    found, names = open_roles(splits), [f"{role}.npz" for role in OPEN_ROLES]
    folder.write({f"{role}.npz": npz(arrays) for role, arrays in found.items()}, replacing=names)
    for role, name in zip(OPEN_ROLES, names, strict=True):
        if role in found:
            count, shape = len(splits[role]), "×".join(map(str, splits[role].shape))
            print(f"Wrote {folder.path / name}: {count:,} images of {shape}")
        else:
            notice(f"This board has no {role} images, so there is no {name}")
    labels = [f"{label} is {name}" for label, name in enumerate(splits.class_names)]
    notice(f"Labels: {examples(labels, 10)}")
    return 0
