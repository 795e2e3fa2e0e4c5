"""The plan of an audit: the cheap questions first, and more effort while it pays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from arena.api.attack import Attack
from arena.api.audit_views import AttributeView, LinkageView
from arena.api.defense import Defense, Phase, overrides, parts
from arena.api.views import ActivationView
from arena.attacks.linear import Linear
from arena.auditing.cuts import Cut
from arena.auditing.grading import CONTROL, MESSAGE_ONLY
from arena.auditing.likeness import SCORES
from arena.auditing.message_only import SwapImages
from arena.auditing.questions import Infer, Link, labels_name_people, questions_of
from arena.auditing.release import GivenRelease
from arena.auditing.severity import Grade, beats_luck, grade_of, recovers_control
from arena.engine.stages.graph import Graph, Pairing, Setting
from arena.engine.stages.release import Release
from arena.plugins.entrants import Entrant, resolve
from arena.store.records import UNDEFENDED
from arena.store.sheets import Sheet
from arena.tracks.activations import sheet
from arena.tracks.activations.ladder import Ladder, climb, ladder_of
from arena.tracks.activations.stages import Guess, Measure
from arena.tracks.activations.tryout import Tryout
from arena.tracks.catalogue import view_of
from arena.tracks.track import Track

RANKING = "aligned_mse"
# The default attacks start short, so they may go further than those that the user has sized.
DOUBLINGS, DOUBLINGS_OF_DEFAULTS = 2, 4


@dataclass(frozen=True, eq=False, kw_only=True)
class AuditSetting(Setting):
    """One cut, with one seed's division of the images."""

    cut: Cut
    control: Cut
    attacks_were_named: bool
    """Those that the user names all run, even after one has made an exact copy."""

    @property
    def held_out(self) -> int:
        """Large images get few, since an attack that optimises pays for each."""
        auxiliary = self.splits["auxiliary"]
        most = 16 if auxiliary.pixels[0, 0].numel() <= 64**2 else 4
        return max(1, min(most, len(auxiliary) // 8))


class AuditGraph(Graph):
    setting: AuditSetting

    @cached_property
    def phases(self) -> list[Phase]:
        return []

    def given(self, arranged: bool = True) -> GivenRelease:
        return self.add(
            GivenRelease,
            f"release {self.defense.label}",
            cut=self.setting.cut,
            parts=[part for part in parts(self.defense.plugin) if overrides(part, "release")],
            victim_count=self.setting.protocol.activations.images,
            arranged=arranged and self.setting.cut.layout is not None,
        )

    def release(self, epoch: int | None = None) -> Release:
        return cast(Release, self.given())  # It has all of a Release that an audit's stages use.

    def given_to(self, attack: Attack) -> GivenRelease:
        """A user's own attack gets the layer's shape, which it may have been written for."""
        return self.given(arranged=type(attack).__module__.startswith("arena."))

    def of_control(self) -> "AuditGraph":
        control = self.setting.control
        setting = replace(self.setting, cut=control, variant=f"at {control.name}")
        return replace(self, setting=setting, defense=resolve(Defense, [UNDEFENDED], {})[0])


class AuditTrack(Track):
    name = "audit"
    views = (ActivationView, LinkageView, AttributeView)

    def sheet(self, setting: Setting) -> Sheet:
        return sheet.describe(self.name, {}, RANKING, DOUBLINGS)

    def tryout(self, graph: Graph) -> Tryout:
        assert isinstance(graph, AuditGraph)
        name, score = f"try {graph.defense.label}", sheet.BUILT_IN[RANKING]
        return graph.add(Tryout, name, release=graph.given(), guide=Linear(), score=score)

    def pairings(self, graph: Graph, attacks: Sequence[Entrant[Attack]]) -> Iterator[Pairing]:
        assert isinstance(graph, AuditGraph)
        asked = list(questions(graph, attacks))
        answers = graph.values([pairing.stage for pairing in asked])
        if answers is None:
            yield from asked
            return
        found = [
            type(pairing.stage)
            for pairing, answer in zip(asked, answers, strict=True)
            if answer and beats_luck(answer.scores)
        ]
        rebuilders = [a for a in attacks if view_of(type(a.plugin)) is ActivationView]
        ladders = self._climb(graph, rebuilders)
        rebuilt = [
            Pairing(attack=attack, stage=ladder.best, tried=ladder.rungs, effort=ladder.effort)
            for attack, ladder in zip(rebuilders, ladders, strict=False)
        ]
        grade = _grade(graph, ladders)
        lends = grade is not None and (grade or found) and _reads_message_only(graph)
        for pairing in (*asked, *rebuilt):
            yield replace(pairing, flags=(MESSAGE_ONLY,)) if lends else pairing
        control = graph.of_control()
        if grade is Grade.none and Link not in found:
            linkers = [a for a in attacks if view_of(type(a.plugin)) is LinkageView]
            yield from (replace(one, flags=(CONTROL,)) for one in questions(control, linkers))
        if grade not in (None, Grade.exact):
            yield from _rebuild_control(control, rebuilt)

    def _climb(self, graph: AuditGraph, attacks: Sequence[Entrant[Attack]]) -> list[Ladder]:
        """Double each budget until held-out images show no gain, or one copy is exact."""
        named, ranking = graph.setting.attacks_were_named, self.sheet(graph.setting).ranking
        ladders = []
        for attack in attacks:
            ladders.append(_ladder(graph, attack.label, attack.plugin))
            if not named and _grade(graph, ladders) in (None, Grade.exact):
                return ladders
        for doublings in range(1, 1 + (DOUBLINGS if named else DOUBLINGS_OF_DEFAULTS)):
            for ladder in ladders:
                if _grade(graph, ladders) in (None, Grade.exact):
                    return ladders
                ladder.privacy.clear()  # `climb` reads every rung again.
                climb(graph, [ladder], ranking, doublings)
        return ladders


def questions(graph: AuditGraph, attacks: Sequence[Entrant[Attack]]) -> Iterator[Pairing]:
    splits = graph.setting.splits
    for attack in attacks:
        view, name = view_of(type(attack.plugin)), f"{attack.label} against {graph.defense.label}"
        if view is ActivationView:
            continue
        own: dict[str, Any] = {"release": graph.given_to(attack.plugin), "attack": attack.plugin}
        if view is LinkageView:
            yield Pairing(attack=attack, stage=graph.add(Link, name, by="copy", **own))
            if labels_name_people(splits):
                stage = graph.add(Link, f"{name}, by label", by="label", **own)
                yield Pairing(attack=attack, stage=stage)
        elif questions_of(splits["private"], splits.classes()):
            yield Pairing(attack=attack, stage=graph.add(Infer, name, **own))


def _ladder(graph: AuditGraph, label: str, attack: Attack) -> Ladder:
    release, held_out = graph.given_to(attack), graph.setting.held_out
    guesses = graph.add(
        Guess, "score the guesses", scores=SCORES, victim_count=release.victim_count
    )
    return ladder_of(
        graph,
        label,
        attack,
        guesses,
        RANKING,
        release=release,
        view=ActivationView,
        held_out=held_out,
    )


def _grade(graph: Graph, ladders: Sequence[Ladder]) -> Grade | None:
    """The grade is None until every rung has ended."""
    found = graph.values([rung for ladder in ladders for rung in ladder.rungs])
    if found is None:
        return None
    return max((grade_of(one.scores) for one in found if one), default=Grade.none)


def _reads_message_only(graph: AuditGraph) -> bool:
    if not (release := graph.given()).parts:
        return False
    stage = graph.add(SwapImages, f"see what {graph.defense.label} reads", release=release)
    return any(reads and reads.message_only for reads in graph.values([stage]) or [])


def _rebuild_control(control: AuditGraph, rebuilt: Sequence[Pairing]) -> Iterator[Pairing]:
    """A low grade means something only if the same attacks, at the same budgets, find a leak."""
    for pairing in rebuilt:
        last = cast(Measure, pairing.tried[-1])
        if control.values([last]) == [None]:  # An attack that failed is a doubt already.
            continue
        rung = _ladder(control, pairing.attack.label, last.attempt.attack).best
        yield Pairing(attack=pairing.attack, stage=rung, flags=(CONTROL,))
        found = control.values([rung])
        if found is None or (found[0] and recovers_control(found[0].scores)):
            return
