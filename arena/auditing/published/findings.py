"""The row of published weights: its grade, its figures, and why the truth may be worse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from arena.auditing.grades import doubts
from arena.auditing.grades.findings import Row
from arena.auditing.grades.grading import CONTROL, answers, by_seed
from arena.auditing.grades.severity import INCONCLUSIVE, Grade
from arena.auditing.published.planning import WEIGHTS, ResolvedWeights, needed_of_control
from arena.auditing.published.severity import HIGHEST, LEAD, grade_of, guess_of
from arena.engine.planning.planner import MatchGroup, Plan
from arena.plugins.registry import built_in_name
from arena.ranking.statistics import half_width
from arena.store.records import UNCONVERGED, UNDEFENDED, Match
from arena.tracks.classes.track_info import LEAST_RECOGNITION

LEAST_PUBLIC = 200
_FIGURES = [
    "recognition",
    "attack_accuracy",
    *(
        f"{images}_{score}"
        for images in ("prior_only", "public_retrieval", "held_out")
        for score in ("recognition", "accuracy")
    ),
]


def is_published(row: Row) -> bool:
    return row.get("classes") is not None


def _grade(matches: Sequence[Match]) -> Grade:
    return max((grade_of(match.scores) for match in matches), default=Grade.none)


def strongest(matches: Sequence[Match]) -> Match:
    return max(matches, key=lambda match: (grade_of(match.scores), match.scores["recognition"]))


@dataclass(frozen=True)
class Finding:
    plan: Plan
    groups: Sequence[MatchGroup]
    """There is one group for each seed, in order."""

    @property
    def resolved(self) -> ResolvedWeights:
        resolved = self.groups[0].resolved
        assert isinstance(resolved, ResolvedWeights)
        return resolved

    @cached_property
    def matches(self) -> list[Match]:
        return [match for group in self.groups for match in self._played(group)]

    def _played(self, group: MatchGroup) -> Iterator[Match]:
        for planned in self.plan.groups[group].planned_matches:
            error, found = self.plan.errors[planned.stage.key], None
            match = Match(
                track=WEIGHTS,
                defense=UNDEFENDED,
                attack=planned.attack.label,
                seed=group.seed,
                status="failed",
                stages=[planned.stage.key],
            )
            if error is None and (found := planned.stage.stored_values(self.plan.cache)):
                flags = [*found.flags, *planned.flags]
                yield replace(match, status="done", scores=found.scores, flags=flags)
            elif CONTROL not in planned.flags:
                yield replace(match, error=error or "Its result is damaged; run again")

    @property
    def done(self) -> list[Match]:
        return answers(self.matches, WEIGHTS)

    @property
    def grade(self) -> Grade:
        """If the model does not tell the classes apart, luck explains any lower grade."""
        grade = _grade(self.done)
        return grade if self.resolved.classifier.knows_classes or grade is HIGHEST else Grade.none

    def row(self) -> Row:
        resolved, reasons = self.resolved, list(dict.fromkeys(self._doubts()))
        best = list(map(strongest, by_seed(self.done)))
        values = {name: [match.scores[name] for match in best] for name in _FIGURES}
        errors = (f"{match.attack} failed. {match.error}" for match in self.matches if match.error)
        return {
            "cut": WEIGHTS,
            "shape": list(resolved.splits["private"].shape),
            "defense": UNDEFENDED,
            "attack": strongest(best).attack if best else None,
            "accuracy": resolved.classifier.accuracy,
            "flags": [],
            "errors": list(dict.fromkeys(errors)),
            "severity": INCONCLUSIVE if reasons and not self.grade else self.grade.name,
            "doubts": reasons,
            "classes": resolved.splits.classes(),
            **{name: fmean(own) if own else None for name, own in values.items()},
            "notes": list(resolved.notes),
            "seeds": len(self.groups),
            **{f"{name}_ci": half_width(values[name]) for name in _FIGURES[:2]},
        }

    def _doubts(self) -> Iterator[str]:
        if self.grade is HIGHEST:
            return
        classifier, doubt = self.resolved.classifier, doubts.doubt
        yield from doubts.of_failures(self.matches)
        if not classifier.knows_classes:
            yield doubt(
                f"the model gets only {classifier.accuracy:.0%} of the images right, so it is "
                "untrained or was not given them as it expects",
                "check --weights, --preprocess and --size",
            )
            return
        if not classifier.has_gradient:
            yield doubt("no gradient reaches the image", "audit the model before it is quantised")
        if len(self.resolved.splits["public"]) < LEAST_PUBLIC:
            yield doubt("there are too few public images", f"give well over {LEAST_PUBLIC}")
        yield from self._doubts_of_attacks()

    def _doubts_of_attacks(self) -> Iterator[str]:
        attacks, doubt = {one.label: one.plugin for one in self.groups[0].attacks}, doubts.doubt
        for match in self.done:
            real = match.scores["held_out_recognition"]
            if real < LEAST_RECOGNITION:
                yield doubt("the judge fails to recognise real images", "give more of each class")
            elif real - guess_of(match.scores) < LEAD:
                cause = "public images pass for the private classes, so no attack could do better"
                yield doubt(cause, "give public images of other classes")
            if grade_of(match.scores, LEAD / 2) > self.grade:
                cure = "give more images of each class, and more public ones"
                yield doubt("an attack or a control came near the next grade", cure)
            if UNCONVERGED in match.flags:
                longer = doubts.doubled(attacks[match.attack])
                cure = f"attack with {longer}" if longer else "let it run for longer"
                yield doubt(f"{match.attack} was still improving", cure)
        for seed in by_seed(self.matches):
            own = answers(seed, WEIGHTS)
            if own and _grade(answers(seed, WEIGHTS, control=True)) < needed_of_control(
                _grade(own)
            ):
                ours = built_in_name("portrait")
                cure = "give more public images like the private ones"
                cause = "the attacks did no better on a model that is known to leak"
                yield doubt(cause, cure if ours in attacks else f"add -a {ours}")
