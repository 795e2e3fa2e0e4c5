"""The plan of an audit: the cheap questions first, and more effort while it pays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from arena.api.attack import Attack
from arena.api.audit_views import AttributeView, LinkageView
from arena.api.defense import Defense, Phase, overrides, parts
from arena.api.score import Score
from arena.api.views import ActivationView
from arena.attacks.linear import Linear
from arena.auditing.grades.grading import CONTROL
from arena.auditing.grades.likeness import SCORES
from arena.auditing.grades.severity import Grade, beats_luck, grade_of, recovers_control
from arena.auditing.model.cuts import Cut, control_cut
from arena.auditing.planning.message_only import SwapImages
from arena.auditing.planning.questions import Infer, Link, labels_name_people, questions_of
from arena.auditing.planning.release import GivenRelease
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol
from arena.engine.stages.release import Release
from arena.plugins.entrants import Entrant, resolve
from arena.store.records import UNDEFENDED
from arena.store.tracks import TrackInfo
from arena.tracks.activations import track_info
from arena.tracks.activations.doubling import Doubling, double_while_gaining, doubling_of
from arena.tracks.activations.stages import Guess, Measure
from arena.tracks.catalogue import view_of
from arena.tracks.track import Track

RANKING = "aligned_mse"
# The default attacks start short, so they may go further than those that the user has sized.
DOUBLINGS, DOUBLINGS_OF_DEFAULTS = 2, 4


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedAudit(ResolvedProtocol):
    """This holds one cut, and one seed's division of the images."""

    cut: Cut
    attacks_were_named: bool
    """Attacks that the user names all run, even after one has made an exact copy."""

    @cached_property
    def control(self) -> "ResolvedAudit":
        control = control_cut(self.cut.probe)
        return replace(self, cut=control, variant=f"at {control.name}")

    @property
    def held_out(self) -> int:
        """Few large images are held out, since an attack that optimises pays for each."""
        auxiliary = self.splits["auxiliary"]
        most = 16 if auxiliary.pixels[0, 0].numel() <= 64**2 else 4
        return max(1, min(most, len(auxiliary) // 8))


class AuditGraph(Graph):
    resolved: ResolvedAudit

    @cached_property
    def phases(self) -> list[Phase]:
        return []

    def given(self, arranged: bool = True) -> GivenRelease:
        return self.add(
            GivenRelease,
            f"release {self.defense.label}",
            cut=self.resolved.cut,
            parts=[part for part in parts(self.defense.plugin) if overrides(part, "release")],
            victim_count=self.resolved.protocol.activations.images,
            arranged=arranged and self.resolved.cut.layout is not None,
        )

    def release(self) -> Release:
        return cast(Release, self.given())  # An audit's stages use only what both share.

    def client_alone(self) -> None:
        return None

    def given_to(self, attack: Attack) -> GivenRelease:
        """A user's own attack gets the layer's shape, which it may have been written for."""
        return self.given(arranged=type(attack).__module__.startswith("arena."))


class AuditTrack(Track):
    name = "audit"
    views = (ActivationView, LinkageView, AttributeView)

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        return track_info.describe(self.name, {}, RANKING, DOUBLINGS)

    def guide(self, resolved: ResolvedProtocol) -> tuple[Attack, Score]:
        return Linear(), track_info.BUILT_IN[RANKING]

    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterator[PlannedMatch]:
        assert isinstance(graph, AuditGraph)
        asked = list(questions(graph, attacks))
        answers = graph.values([planned_match.stage for planned_match in asked])
        if answers is None:
            yield from asked
            return
        found = [
            type(planned_match.stage)
            for planned_match, answer in zip(asked, answers, strict=True)
            if answer and beats_luck(answer.scores)
        ]
        rebuilders = [a for a in attacks if view_of(type(a.plugin)) is ActivationView]
        doubled_attacks = self._double_budgets(graph, rebuilders)
        rebuilt = [
            PlannedMatch(
                attack=attack,
                stage=doubling.best,
                tried=doubling.levels,
                effort=doubling.effort(converged=doubling.converged),
            )
            for attack, doubling in zip(rebuilders, doubled_attacks, strict=False)
        ]
        grade = _grade(graph, doubled_attacks)
        flags = _defense_flags(graph) if grade is not None and (grade or found) else ()
        yield from (replace(one, flags=flags) for one in (*asked, *rebuilt))
        (undefended,) = resolve(Defense, [UNDEFENDED], {})
        control = replace(graph, resolved=graph.resolved.control, defense=undefended)
        if grade is Grade.none and Link not in found:
            linkers = [a for a in attacks if view_of(type(a.plugin)) is LinkageView]
            yield from (replace(one, flags=(CONTROL,)) for one in questions(control, linkers))
        if grade not in (None, Grade.exact):
            yield from _rebuild_control(control, rebuilt)

    def _double_budgets(
        self, graph: AuditGraph, attacks: Sequence[Entrant[Attack]]
    ) -> list[Doubling]:
        """Double each budget until held-out images show no gain, or one copy is exact."""
        named, ranking = graph.resolved.attacks_were_named, self.track_info(graph.resolved).ranking
        doubled_attacks = []
        for attack in attacks:
            doubled_attacks.append(_doubling(graph, attack.label, attack.plugin))
            if not named and _grade(graph, doubled_attacks) in (None, Grade.exact):
                return doubled_attacks
        for doublings in range(1, 1 + (DOUBLINGS if named else DOUBLINGS_OF_DEFAULTS)):
            for doubling in doubled_attacks:
                if _grade(graph, doubled_attacks) in (None, Grade.exact):
                    return doubled_attacks
                double_while_gaining(graph, doubling, ranking, doublings)
        return doubled_attacks


def questions(graph: AuditGraph, attacks: Sequence[Entrant[Attack]]) -> Iterator[PlannedMatch]:
    splits = graph.resolved.splits
    for attack in attacks:
        view, name = view_of(type(attack.plugin)), f"{attack.label} against {graph.defense.label}"
        if view is ActivationView:
            continue
        own: dict[str, Any] = {"release": graph.given_to(attack.plugin), "attack": attack.plugin}
        if view is LinkageView:
            yield PlannedMatch(attack=attack, stage=graph.add(Link, name, by="copy", **own))
            if labels_name_people(splits):
                stage = graph.add(Link, f"{name}, by label", by="label", **own)
                yield PlannedMatch(attack=attack, stage=stage)
        elif questions_of(splits["private"], splits.classes()):
            yield PlannedMatch(attack=attack, stage=graph.add(Infer, name, **own))


def _doubling(graph: AuditGraph, label: str, attack: Attack) -> Doubling:
    release, held_out = graph.given_to(attack), graph.resolved.held_out
    guesses = graph.add(
        Guess, "score the guesses", scores=SCORES, victim_count=release.victim_count
    )
    attempt = {"release": release, "view": ActivationView, "held_out": held_out}
    return doubling_of(graph, label, attack, guesses, RANKING, **attempt)


def _grade(graph: Graph, doubled_attacks: Sequence[Doubling]) -> Grade | None:
    """The grade is None until every level has ended."""
    found = graph.values([level for doubling in doubled_attacks for level in doubling.levels])
    if found is None:
        return None
    return max((grade_of(one.scores) for one in found if one), default=Grade.none)


def _defense_flags(graph: AuditGraph) -> tuple[str, ...]:
    if not (release := graph.given()).parts:
        return ()
    stage = graph.add(SwapImages, f"see what {graph.defense.label} reads", release=release)
    (found,) = graph.values([stage]) or [None]
    return tuple(found.flags) if found else ()


def _rebuild_control(
    control: AuditGraph, rebuilt: Sequence[PlannedMatch]
) -> Iterator[PlannedMatch]:
    """A low grade means something only if the same attacks, at the same budgets, find a leak."""
    for planned_match in rebuilt:
        last = cast(Measure, planned_match.tried[-1])
        if control.values([last]) == [None]:  # An attack that failed is a doubt already.
            continue
        level = _doubling(control, planned_match.attack.label, last.attempt.attack).best
        yield PlannedMatch(attack=planned_match.attack, stage=level, flags=(CONTROL,))
        found = control.values([level])
        if found is None or (found[0] and recovers_control(found[0].scores)):
            return
