"""What one seed's stages found at one cut behind one defense, and what they leave in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from arena.auditing.questions import Infer, Link
from arena.auditing.release import Utility
from arena.auditing.severity import (
    SUSPICION,
    Grade,
    beats_luck,
    error_of,
    grade_of,
    recovers_control,
    shows_leak,
)
from arena.auditing.track import CONTROL
from arena.engine.planning.planner import Contest, Plan
from arena.engine.stages.graph import Pairing
from arena.engine.stages.stage import AnyStage, Verdict
from arena.tracks.activations.stages import Measure

LEAST_PRIVATE, LEAST_AUXILIARY, LEAST_VICTIMS = 16, 48, 4


@dataclass(frozen=True)
class Result:
    pairing: Pairing
    stage: AnyStage
    found: Verdict

    @property
    def attack(self) -> str:
        return self.pairing.attack.label

    @property
    def is_improving(self) -> bool:
        """A doubling that was tried tells more than the look of a curve."""
        effort, curve_falls = self.pairing.effort, "unconverged" in self.found.flags
        if effort is None or effort.converged is None:
            return curve_falls
        # Behind a blind guess, what looks like a gain is the noise of a few held-out images.
        return not effort.converged and (curve_falls or error_of(self.found.scores) < 1)


@dataclass
class Outcome:
    contest: Contest
    plan: Plan
    utility: Utility = field(default_factory=Utility)
    rebuilt: list[Result] = field(default_factory=list)
    links: list[Result] = field(default_factory=list)
    inferred: list[Result] = field(default_factory=list)
    controls: list[Result] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.lineup, errors = self.plan.contests[self.contest], self.plan.errors
        if self.lineup.refusal or self.lineup.is_provisional:
            tried = filter(None, (errors.get(stage.key) for stage in self.lineup.tryouts))
            self.errors["The defense"] = self.lineup.refusal or next(tried, "It has no setting")
        elif error := errors[self.lineup.release.key]:
            self.errors["The defense" if self.lineup.release.parts else "The model"] = error
        else:
            release: AnyStage = self.lineup.release
            self.utility = release.stored_values(self.plan.cache) or Utility()
            for pairing in self.lineup.pairings:
                self._read(pairing)

    def _read(self, pairing: Pairing) -> None:
        results, is_control = [], CONTROL in pairing.flags
        for stage in (pairing.stage, *pairing.tried):
            error = self.plan.errors[stage.key]
            if error is None and (found := stage.stored_values(self.plan.cache)):
                results.append(Result(pairing, stage, found))
            elif not is_control:
                self.errors[pairing.attack.label] = error or "Its result is damaged; run again"
        if is_control:
            self.controls += results
        elif isinstance(pairing.stage, Measure) and results:
            # Held-out images choose among budgets, but no budget's finding is thrown away.
            self.rebuilt.append(max(results, key=lambda one: grade_of(one.found.scores)))
        else:
            (self.inferred if isinstance(pairing.stage, Infer) else self.links).extend(results)

    @property
    def strongest(self) -> Result | None:
        """By the plain scores."""
        return min(
            self.rebuilt,
            key=lambda one: (not shows_leak(one.found.scores), one.found.scores["mse"]),
            default=None,
        )

    @property
    def clearest(self) -> Result | None:
        """The reconstruction with the highest grade."""
        return max(
            self.rebuilt,
            key=lambda one: (grade_of(s := one.found.scores), s["detail"] - s["unexplained"]),
            default=None,
        )

    @property
    def link(self) -> Result | None:
        return max(self.links, key=_merit, default=None)

    @property
    def inference(self) -> Result | None:
        return max(self.inferred, key=_merit, default=None)

    @property
    def grade(self) -> Grade:
        linked = Grade(any(beats_luck(one.found.scores) for one in self.links))
        return max([linked, *(grade_of(one.found.scores) for one in self.rebuilt)])

    def doubts(self) -> Iterator[str]:
        """Why the cut may give away more than was found."""
        if self.grade is Grade.exact:
            return
        yield from (f"{name.replace('The ', 'the ')} failed" for name in self.errors)
        yield from (f"{one.attack} was still improving" for one in self.rebuilt if one.is_improving)
        if not self.rebuilt and not self.errors:
            yield "no attack tried to rebuild the images"
        setting = self.contest.setting
        private, auxiliary = (len(setting.splits[role]) for role in ("private", "auxiliary"))
        if private < LEAST_PRIVATE or auxiliary < LEAST_AUXILIARY:
            yield f"there are too few images (give {LEAST_PRIVATE + LEAST_AUXILIARY} or more)"
        elif setting.protocol.activations.images < LEAST_VICTIMS:
            yield f"too few images were attacked (ask for {LEAST_VICTIMS} victims or more)"
        if self.grade is Grade.none:
            yield from self._doubts_of_nothing()

    def _doubts_of_nothing(self) -> Iterator[str]:
        if any(beats_luck(one.found.scores, SUSPICION) for one in self.links):
            yield "linkage beat chance, but on too few images to rule out luck"
        links = [one for one in self.controls if isinstance(one.stage, Link)]
        pictures = [one for one in self.controls if isinstance(one.stage, Measure)]
        if self.links and not any(beats_luck(one.found.scores) for one in links):
            yield "linkage could not match a control that is known to leak"
        if self.rebuilt and not any(recovers_control(one.found.scores) for one in pictures):
            yield "no attack could rebuild a control that is known to leak"


def _merit(result: Result) -> tuple[bool, float]:
    scores = result.found.scores
    return beats_luck(scores), scores["rate"] - scores["chance"]
