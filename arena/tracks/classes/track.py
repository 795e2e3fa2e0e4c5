"""The class track."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.api.model import Model
from arena.api.views import ClassView, LabelView
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol
from arena.engine.stages.training import Train
from arena.errors import require
from arena.models.pretrained import architecture_of
from arena.plugins.annotations import view_among
from arena.plugins.entrants import Entrant
from arena.plugins.identity import identify, label
from arena.plugins.models import check_cut, model_from
from arena.store.tracks import TrackInfo
from arena.tracks.classes.attack_stages import Invert, Prepare, Query
from arena.tracks.classes.judge_stages import Assess, Calibrate, Controls
from arena.tracks.classes.track_info import describe
from arena.tracks.track import Track, require_no_preparation, require_public_images
from arena.training.recipe import Blueprint, plan_phases


class ClassTrack(Track):
    name = "classes"
    views = (ClassView, LabelView)

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        return describe(self.name, resolved.protocol.classes.evaluator.name, _division(resolved))

    def rules(self, resolved: ResolvedProtocol) -> dict[str, Any]:
        # The fingerprint covers which images these name, wherever they are kept.
        elsewhere = {"people", "private", "public", "public_data", "extra_models", "evaluator"}
        rules = resolved.protocol.classes.model_dump(exclude=elsewhere)
        return rules | {"evaluator": identify(_evaluator(resolved))}

    def check(self, resolved: ResolvedProtocol, attacks: Sequence[Entrant[Attack]]) -> None:
        evaluator, models = _evaluator(resolved), [model for model, _ in resolved.models]
        for attack in attacks:
            require_public_images(resolved, attack)
            if view_among(type(attack.plugin), self.views) is LabelView:
                require_no_preparation(attack)
            wanted = attack.plugin.targets
            require(
                wanted <= len(models),
                f"{attack.label} needs {wanted} targets, and the protocol defines {len(models)}; "
                "add to classes.extra_models",
            )
            require(
                architecture_of(evaluator) not in map(architecture_of, models[:wanted]),
                f"The evaluator {label(evaluator)} has a target's architecture, and would share "
                "its blind spots; choose another classes.evaluator",
            )
        check_cut(evaluator, 1, resolved.splits["private"].shape, resolved.splits.classes())
        classes = resolved.splits.classes()
        attacked = resolved.protocol.classes.attacked or classes
        require(attacked <= classes, f"Only {classes} classes can be attacked")

    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterator[PlannedMatch]:
        section, defense = graph.resolved.protocol.classes, graph.defense.label
        view: dict[str, Any] = {
            "gan": graph.public_gan(),
            "attacked_classes": section.attacked or graph.resolved.splits.classes(),
            "images_per_class": section.images_per_class,
        }
        controls = graph.add(
            Controls,
            f"controls for {defense}",
            calibration=_calibration(graph, view["attacked_classes"]),
            targets=[graph.train()],
            **view,
        )
        for attack in attacks:
            name = f"{attack.label} against {defense}"
            fields = view | {"targets": list(map(graph.train, range(attack.plugin.targets)))}
            prepared = {
                need: graph.add(Prepare, f"{need} for {name}", preparation=preparation, **fields)
                for need, preparation in attack.plugin.needs().items()
            }
            fields |= {"attack": attack.plugin, "prepared": prepared}
            asks = view_among(type(attack.plugin), self.views) is LabelView
            attempt = (
                graph.add(Query, name, release=graph.release(), **fields)
                if asks
                else graph.add(Invert, name, **fields)
            )
            yield PlannedMatch(
                attack=attack,
                stage=graph.add(Assess, f"score {name}", attempt=attempt, controls=controls),
                flags=("bypassed",) if graph.acts_after_training and not asks else (),
            )


def _division(resolved: ResolvedProtocol) -> str:
    section, splits = resolved.protocol.classes, resolved.splits
    if not (section.people and splits.has("public")):
        return ""
    which = "named" if isinstance(section.private, list) else "with the most images"
    return (
        f"The {splits.classes():,} people {which} are private, and the model was trained on "
        f"{len(splits['private']):,} of their images. The attacker has "
        f"{len(splits['public']):,} images of other people."
    )


def _evaluator(resolved: ResolvedProtocol) -> Model:
    section = resolved.protocol.classes.evaluator
    return model_from(section.name, section.model_extra)


def _calibration(graph: Graph, attacked: int) -> Calibrate:
    """One evaluator judges every seed: feature distances mean nothing across evaluators."""
    resolved, protocol = graph.resolved, graph.resolved.protocol
    lr = protocol.classes.evaluator_lr or protocol.training.lr
    (phase,) = plan_phases(Defense(), protocol.classes.evaluator_epochs, 1, lr)
    evaluator = graph.add(
        Train,
        "train the evaluator",
        0,
        blueprint=Blueprint(_evaluator(resolved), 1, 0),
        phase=phase,
        # A judge should be as good as its epochs allow, whatever a paper did with its targets.
        recipe=replace(resolved.solo_recipe, schedule="linear"),
        role="evaluator_training",
    )
    return graph.add(
        Calibrate, "measure the judge", 0, evaluator=evaluator, attacked_classes=attacked
    )
