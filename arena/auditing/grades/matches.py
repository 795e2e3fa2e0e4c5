"""Reading an audit's finished stages into matches, which name defenses and attacks by label."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from arena.auditing.grades.grading import CONTROL, INFER, LINK, REBUILD, found_by
from arena.auditing.grades.severity import Grade, error_of, grade_of
from arena.auditing.planning.questions import Infer, Link
from arena.auditing.planning.release import Utility
from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.stages.graph import PlannedMatch
from arena.engine.stages.stage import AnyStage
from arena.store.records import UNCONVERGED, Match
from arena.tracks.activations.track_info import CONVERGED_GAIN

_QUESTIONS: dict[type, str] = {Link: LINK, Infer: INFER}


def matches_of(group: MatchGroup, plan: Plan) -> Iterator[Match]:
    """If nothing was sent, one failed match names the model or the defense as the cause."""
    planned_group, errors = plan.groups[group], plan.errors
    release: AnyStage = planned_group.release
    failed = Match(
        track="",
        defense=group.defense.label,
        attack="The defense",
        seed=group.seed,
        status="failed",
        search=planned_group.search,
    )
    if planned_group.refusal or planned_group.is_provisional:
        tried = filter(None, (errors.get(stage.key) for stage in planned_group.tuning_trials))
        yield replace(failed, error=planned_group.refusal or next(tried, "It has no setting"))
    elif error := errors[release.key]:
        yield replace(failed, attack=failed.attack if release.plugins else "The model", error=error)
    else:
        failed = replace(failed, scores=vars(release.stored_values(plan.cache) or Utility()))
        for planned_match in planned_group.planned_matches:
            yield from _played(planned_match, failed, plan)


def _played(planned_match: PlannedMatch, failed: Match, plan: Plan) -> Iterator[Match]:
    question, done = _QUESTIONS.get(type(planned_match.stage), REBUILD), []
    failed = replace(
        failed, track=question, attack=planned_match.attack.label, effort=planned_match.effort
    )
    for stage in dict.fromkeys([*planned_match.tried, planned_match.stage]):
        error = plan.errors[stage.key]
        if error is None and (found := stage.stored_values(plan.cache)):
            scores, flags = failed.scores | found.scores, [*found.flags, *planned_match.flags]
            flags = planned_match.effort.settle(flags) if planned_match.effort else flags
            done += [replace(failed, status="done", scores=scores, flags=flags, stages=[stage.key])]
        elif CONTROL not in planned_match.flags:
            yield replace(failed, error=error or "Its result is damaged; run again")
    if done:  # Held-out images choose among budgets, but the highest grade of any budget stands.
        chosen = max(
            done, key=lambda one: (found_by(one), one.stages[0] == planned_match.stage.key)
        )
        late = [UNCONVERGED] * (_gained_at_last(done) and UNCONVERGED not in chosen.flags)
        yield replace(chosen, flags=[*chosen.flags, *late])


def _gained_at_last(by_budget: Sequence[Match]) -> bool:
    """A few held-out images can miss a gain that the attacked ones show, and that is a doubt."""
    # Behind pure noise, the error on a few images moves by luck alone.
    if len(by_budget) < 2 or grade_of(by_budget[-1].scores) is Grade.none:
        return False
    *earlier, last = (error_of(match.scores) for match in by_budget)
    return last < (1 - CONVERGED_GAIN) * min(1.0, *earlier)
