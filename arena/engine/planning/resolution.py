"""Resolving a protocol into plugins, data and groups. Bad input stops here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.api.model import Model
from arena.api.score import Score
from arena.data.splits import Splits
from arena.engine.planning.board_ids import board_id
from arena.engine.planning.fitting import check_fit
from arena.engine.planning.planner import MatchGroup
from arena.engine.protocol.data import load_splits
from arena.engine.protocol.schema import Protocol
from arena.engine.protocol.studies import Variant
from arena.engine.stages.graph import ResolvedProtocol
from arena.errors import InputError, require, unknown
from arena.hashing import digest
from arena.notices import examples, notice
from arena.plugins import registry
from arena.plugins.entrants import Entrant, configurable, instantiate, resolve
from arena.plugins.identity import label
from arena.plugins.models import check_cut, model_from
from arena.plugins.trained import trained_part
from arena.store.output import Output
from arena.store.records import UNDEFENDED, Search
from arena.store.tracks import ROW_FIELDS
from arena.tracks.catalogue import GUIDE, TRACKS, attacks_by_track, track_of
from arena.tracks.track import Track

MAX_MATCHES = 20_000


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What replaces the protocol's own entries. Each may be a SPEC or an object."""

    defenses: Sequence[str | Defense] | None = None
    attacks: Sequence[str | Attack] | None = None
    scores: Sequence[str | Score] | None = None
    plugins: Sequence[str | Path] = ()
    data: Any = None
    model: Model | None = None
    tune: bool = False
    track: str | None = None
    """If it is set, the attacks play no other track."""
    settled: Mapping[tuple[str, int], Search] = field(default_factory=dict)
    """Searches that need not be made again, by the defense's version and the seed."""
    has_unknown_rivals: bool = False
    """It is set if the results will join another board."""


def resolve_variants(
    variants: Sequence[Variant], choices: Choices, output: Output | None
) -> list[MatchGroup]:
    """The groups of every board. Each has its board's `ResolvedProtocol`."""
    loaded: dict[str, Splits] = {}

    def load(protocol: Protocol) -> Splits:
        source = protocol.data.name if choices.data is None else choices.data
        key = digest(protocol.model_dump(include={"data", "classes"}))
        if key not in loaded:
            loaded[key] = load_splits(protocol, source, output.cache if output else None)
        return loaded[key]

    groups: list[MatchGroup] = []
    boards: dict[str, str] = {}
    for variant in variants:
        own = _resolve(variant, choices, load, len(variants), output)
        board, name = board_id(own[0].resolved), own[0].resolved.variant
        require(
            board not in boards,
            f"{boards.get(board)} and {name} are one and the same board. A study varies the data, "
            "the model, the training or an attack; sweep a defense, as in laplace(scale=[1, 2])",
        )
        boards[board] = name
        groups += own
    return groups


def _resolve(
    variant: Variant,
    choices: Choices,
    load: Callable[[Protocol], Splits],
    boards: int,
    output: Output | None,
) -> list[MatchGroup]:
    protocol = variant.protocol
    _check_defaults(protocol)
    listed = _playable_defenses(protocol) if choices.defenses is None else choices.defenses
    defenses = resolve(Defense, [UNDEFENDED, *listed], protocol.defaults, choices.tune)
    _check_tuning(protocol, defenses, choices.tune)
    attacks = resolve(Attack, choices.attacks or protocol.attacks, protocol.defaults)
    require(bool(attacks), "The tournament has no attack; list some in the protocol or with -a")
    unplayable = [a.label for a in attacks if track_of(type(a.plugin)) not in TRACKS]
    require(not unplayable, f"No tournament plays {examples(unplayable)}; use arena audit")
    by_track = attacks_by_track(attacks, protocol)
    by_track = {t: own for t, own in by_track.items() if choices.track in (None, t.name)}
    epochs = protocol.activations.epochs or ()
    per_seed = sum(map(len, by_track.values())) + len(attacks) * max(0, len(epochs) - 1)
    matches = len(defenses) * per_seed * protocol.seeds * boards
    require(matches <= MAX_MATCHES, f"That is {matches:,} matches; the limit is {MAX_MATCHES:,}")
    scores = resolve(Score, protocol.scores if choices.scores is None else choices.scores, {})
    models = _models(protocol, choices)
    splits = load(protocol)
    _check_shards(protocol, splits)
    protocol = _with_enough_epochs(protocol, len(splits["private"]))
    training, late = protocol.training, max(epochs, default=0)
    require(late <= training.epochs, f"Epoch {late} is attacked, but {training.epochs} are trained")
    for model, cut in models:
        check_cut(model, cut, splits["private"].shape, splits.classes())
    added = {s.label: s for s in scores if s.label not in registry.built_in(Score)}
    name = ", ".join(f"{key}={value}" for key, value in variant.varied.items())
    resolved = ResolvedProtocol(
        protocol=protocol, splits=splits, models=models, scores=added, variant=name
    )
    for track in TRACKS:
        names = [*ROW_FIELDS, *(column.name for column in track.track_info(resolved).columns)]
        twins = sorted({name for name in names if names.count(name) > 1})
        require(not twins, f"A board has a field called {''.join(twins[:1])}; rename that score")
    for track, own in by_track.items():
        track.check(resolved, own)
    absent = _absences(resolved, defenses, list(by_track))
    several = [defense.label for defense in defenses if len(defense.ranges) > 1]
    if several and any(track.views != GUIDE.views for track in by_track):
        notice(f"The {GUIDE.name} track alone chooses among the settings of {examples(several)}")
    seeds = protocol.seeds
    if output and "seeds" not in variant.settings:
        played = output.boards.roster(board_id(resolved))[0].matches
        seeds = max([seeds, *(match.seed + 1 for match in played)])
    return [
        MatchGroup(
            resolved,
            track,
            defense,
            own,
            seed,
            settled=choices.settled.get((defense.version, seed)),
            has_unknown_rivals=choices.has_unknown_rivals,
        )
        for seed in range(seeds)
        for defense in defenses
        for track, own in by_track.items()
        if (defense.version, track) not in absent
    ]


def _absences(
    resolved: ResolvedProtocol, defenses: Sequence[Entrant[Defense]], tracks: Sequence[Track]
) -> set[tuple[str, Track]]:
    """Check each model that came trained, and return its entries with the tracks that they skip."""
    given = [(defense, part) for defense in defenses if (part := trained_part(defense.plugin))]
    for part in {part.halves.digest: part for _, part in given}.values():
        try:
            check_fit(part, resolved.splits)
        except InputError as error:
            raise InputError(f"{label(part)}: {error}") from error
    skipped = [track for track in tracks if track.track_info(resolved).needs_training]
    if given and skipped == tracks:
        labels = examples([defense.label for defense, _ in given])
        notice(f"Left out, as trained elsewhere while all these attacks need a training: {labels}")
    return {(defense.version, track) for defense, _ in given for track in skipped}


def _with_enough_epochs(protocol: Protocol, images: int) -> Protocol:
    """Turn `min_steps` into epochs, so that equal trainings share a board."""
    training = protocol.training
    rounds = math.ceil(math.ceil(images / training.clients) / training.batch_size)
    steps = rounds * max(1, round(training.clients * training.participation))
    epochs = max(training.epochs, math.ceil(training.min_steps / steps))
    if epochs > training.epochs:
        notice(
            f"Training for {epochs} epochs, to take {training.min_steps:,} steps on so few images"
        )
    enough = training.model_copy(update={"epochs": epochs, "min_steps": 0})
    return protocol.model_copy(update={"training": enough})


def _models(protocol: Protocol, choices: Choices) -> list[tuple[Model, int]]:
    first = protocol.model
    if choices.model is not None:
        require(
            isinstance(choices.model, Model),
            "model must be an instance of an arena.Model. Name a built-in one in settings, as "
            '{"model.name": "vgg11"}. Enter a trained model as defenses=[(client, server)], or '
            "give it to arena.audit",
        )
        registry.kind_of(type(choices.model))
    return [
        (choices.model or model_from(first.name, first.model_extra), first.cut),
        *((model_from(m.name, m.model_extra), m.cut) for m in protocol.classes.extra_models),
    ]


def _playable_defenses(protocol: Protocol) -> Iterator[str]:
    for spec in protocol.defenses:
        try:
            resolve(Defense, [spec], protocol.defaults)
        except InputError as error:
            if not (protocol.skip_uninstalled and isinstance(error.__cause__, ImportError)):
                raise
            notice(f"Skipping {error}")
        else:
            yield spec


def _check_tuning(protocol: Protocol, defenses: Sequence[Entrant[Defense]], all_: bool) -> None:
    tuned = [defense.label for defense in defenses if defense.ranges]
    require(
        bool(protocol.data.validation) or not tuned,
        f"Tuning {examples(tuned)} needs images that neither test nor are attacked; "
        "set data.validation above 0",
    )
    fixed = [d.label for d in defenses if not d.ranges and d.label != UNDEFENDED]
    if all_ and fixed:
        notice(f"Played as typed, since they declare no `tunable` strength: {examples(fixed)}")


def _check_defaults(protocol: Protocol) -> None:
    plugins = configurable()
    for name, values in protocol.defaults.items():
        if name not in plugins:
            raise unknown("plugin in [defaults]:", name, plugins)
        instantiate(plugins[name], values)


def _check_shards(protocol: Protocol, splits: Splits) -> None:
    training, images = protocol.training, len(splits["private"])
    pieces = max(1, round((training.class_share or 0) * splits.classes()))
    require(
        images >= training.clients * max(2, pieces),
        f"{images} private images are too few for {training.clients} clients",
    )
