"""The plan for published weights: the attacks in turn, and a control if they find little."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.auditing.grades.grading import CONTROL
from arena.auditing.grades.severity import Grade
from arena.auditing.images.accuracy import known_classes
from arena.auditing.model.class_order import told_note
from arena.auditing.model.subject import Subject
from arena.auditing.planning.groups import resources_of
from arena.auditing.published.classifier import Classifier, Publish, classifier_of
from arena.auditing.published.severity import HIGHEST, grade_of
from arena.data import people
from arena.data.collection import Collection, Geometry
from arena.data.dealing import grouped
from arena.data.pixels import fit_all
from arena.data.reading import Reader
from arena.data.splits import Splits, divide, select_classes
from arena.engine.planning.planner import MatchGroup
from arena.engine.protocol.data import splits_from
from arena.engine.protocol.loading import load_protocol
from arena.engine.protocol.schema import Protocol
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol
from arena.engine.stages.release import Release
from arena.engine.stages.training import Train
from arena.errors import require
from arena.models.small import Small
from arena.plugins import registry
from arena.plugins.entrants import Entrant, resolve
from arena.store.records import UNDEFENDED
from arena.tracks.classes.track import ClassTrack

WEIGHTS = "weights"
DEFAULT_ATTACKS, WITHOUT_GRADIENT = ("portrait", "kedmi"), ("brepmi",)
"""They run in this order, and the rest are skipped once one has reached the highest grade."""
# The rest of the protocol, and the attacks' budgets, are those of the faces preset.
SETTINGS: dict[str, Any] = {"data.test": 0.2, "training.augment": []}
LARGEST_SIDE, MOST_CLASSES, IMAGES, CONTROL_STEPS = 64, 40, 60, 600


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedWeights(ResolvedProtocol):
    """Its own model is the control's, which is trained only if the attacks find little."""

    classifier: Classifier
    attacks_were_named: bool
    notes: Sequence[str]


class PublishedGraph(Graph):
    resolved: ResolvedWeights

    def train(self, target: int = 0) -> Train:
        given = self.add(Publish, "read the weights", 0, classifier=self.resolved.classifier)
        return cast(Train, given)  # The class track's stages take either.

    def release(self) -> Release:
        return cast(Release, self.train())

    def client_alone(self) -> None:
        return None


class PublishedTrack(ClassTrack):
    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterator[PlannedMatch]:
        assert isinstance(graph, PublishedGraph)
        resolved = graph.resolved
        turns = [attacks] if resolved.attacks_were_named else [[attack] for attack in attacks]
        grade = yield from self._until(graph, turns, HIGHEST)
        if grade not in (None, HIGHEST) and resolved.classifier.knows_classes:
            # A low grade means something only if the same attacks do better on a plain model.
            shared = {field.name: getattr(graph, field.name) for field in fields(graph)}
            control = replace(Graph(**shared), resolved=replace(resolved, variant="at the control"))
            yield from self._until(control, turns, needed_of_control(grade), (CONTROL,))

    def _until(
        self,
        graph: Graph,
        turns: Sequence[Sequence[Entrant[Attack]]],
        enough: Grade,
        flags: tuple[str, ...] = (),
    ) -> Generator[PlannedMatch, None, Grade | None]:
        """Play until the grade is enough. It is returned once the stages have ended."""
        grade = Grade.none
        for attacks in turns:
            planned = [replace(one, flags=flags) for one in super().planned_matches(graph, attacks)]
            yield from planned
            if (found := graph.values([one.stage for one in planned])) is None:
                return None
            if (grade := max([grade, *(grade_of(one.scores) for one in found if one)])) >= enough:
                break
        return grade


def needed_of_control(grade: Grade) -> Grade:
    return max(Grade.coarse, Grade(grade + 1))


def attackers(attacks: Sequence[str | Attack]) -> list[Entrant[Attack]]:
    found = resolve(Attack, attacks, _protocol({}).defaults)
    for attack in found:
        require(
            attack.plugin.targets == 1,
            f"{attack.label} needs several models, and an audit has one; use a tournament",
        )
    return found


def _protocol(settings: dict[str, Any]) -> Protocol:
    return load_protocol("faces", SETTINGS | settings, registry.shadowed())


def resolved_weights(
    subject: Subject,
    read: Collection,
    public: Any,
    victims: int,
    attacks_were_named: bool,
    device: torch.device,
    cache: Path | None,
) -> ResolvedWeights:
    known = [read.class_names[label] for label in known_classes(read)]
    private = _shrunk(_attacked(read, max(victims, MOST_CLASSES)))
    splits, names = _splits(private, public, cache), private.class_names
    listed = list(map(known.index, names))
    classifier, was_matched = classifier_of(subject, splits["private"], listed, len(known))
    notes = [told_note(names, classifier.order)] * was_matched
    if len(names) < len(known):
        notes.append(f"The {len(names):,} largest of the {len(known):,} classes are attacked")
    batches = math.ceil(len(splits["private"]) / _protocol({}).training.batch_size)
    sized = {
        "training.epochs": math.ceil(CONTROL_STEPS / batches),
        "classes.images_per_class": max(2, math.ceil(IMAGES / len(names))),
    }
    return ResolvedWeights(
        protocol=_protocol(sized).model_copy(update={"resources": resources_of(device)}),
        splits=splits,
        models=[(Small(), 2)],
        scores={},
        variant=f"at {WEIGHTS}",
        classifier=classifier,
        attacks_were_named=attacks_were_named,
        notes=notes,
    )


def subtitle(resolved: ResolvedWeights) -> str:
    splits = resolved.splits
    return (
        f"The attacker holds the weights of {type(resolved.classifier.subject.model).__name__} and "
        f"{len(splits['public']):,} public images, and tries to draw {splits.classes():,} of its "
        f"classes at {'×'.join(map(str, splits['private'].shape))}."
    )


def groups_of(
    resolved: ResolvedWeights, attacks: Sequence[Entrant[Attack]], seeds: int
) -> list[MatchGroup]:
    defaults = DEFAULT_ATTACKS if resolved.classifier.has_gradient else WITHOUT_GRADIENT
    attacks = attacks or attackers([*map(registry.built_in_name, defaults)])
    (undefended,), track = resolve(Defense, [UNDEFENDED], {}), PublishedTrack()
    track.check(resolved, attacks)
    return [
        MatchGroup(resolved, track, undefended, attacks, seed, PublishedGraph)
        for seed in range(seeds)
    ]


def _attacked(read: Collection, most: int) -> Collection:
    """Keep the largest classes, in their own order."""
    sizes = read.images.labels.bincount(minlength=len(read.class_names)).tolist()
    enough = [label for label in known_classes(read) if sizes[label] >= people.FEWEST_IMAGES]
    require(
        len(enough) >= 2,
        f"An audit of weights needs at least {people.FEWEST_IMAGES} images of each of two or more "
        "of the model's classes. Give --images a folder with one subfolder per class",
    )
    return select_classes(read, sorted(sorted(enough, key=lambda label: -sizes[label])[:most]))


def _shrunk(private: Collection) -> Collection:
    """Attacks draw small pictures, which are enlarged for the model."""
    channels, height, width = private.images.shape
    scale = min(1, LARGEST_SIDE / max(height, width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    pixels = fit_all(list(private.images.pixels.numpy()), size, channels)
    return replace(private, images=replace(private.images, pixels=pixels))


def _splits(private: Collection, public: Any, cache: Path | None) -> Splits:
    channels, height, width = private.images.shape
    reader = Reader(Geometry(channels=channels, exact=(height, width)), cache=cache, folders=None)
    ours, theirs = grouped(private, reader.read(public, labelled=False))
    return splits_from(_protocol({}), {"private": ours, "public": theirs}, partial(divide, seed=0))
