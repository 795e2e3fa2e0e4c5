"""Reading an audit's finished stages into matches, which name defenses and attacks by label."""

from collections.abc import Iterator
from dataclasses import replace

from arena.auditing.grading import CONTROL, INFER, LINK, REBUILD, found_by
from arena.auditing.questions import Infer, Link
from arena.auditing.release import Utility
from arena.engine.planning.planner import Contest, Plan
from arena.engine.stages.graph import Pairing
from arena.engine.stages.stage import AnyStage
from arena.store.records import Match

_QUESTIONS: dict[type, str] = {Link: LINK, Infer: INFER}


def matches_of(contest: Contest, plan: Plan) -> Iterator[Match]:
    """If nothing was sent, one failed match stands for all, and names what failed as its attack."""
    lineup, errors = plan.contests[contest], plan.errors
    release: AnyStage = lineup.release
    failed = Match(
        track="",
        defense=contest.defense.label,
        attack="The defense",
        seed=contest.seed,
        status="failed",
        search=lineup.search,
    )
    if lineup.refusal or lineup.is_provisional:
        tried = filter(None, (errors.get(stage.key) for stage in lineup.tryouts))
        yield replace(failed, error=lineup.refusal or next(tried, "It has no setting"))
    elif error := errors[release.key]:
        yield replace(failed, attack=failed.attack if release.plugins else "The model", error=error)
    else:
        failed = replace(failed, scores=vars(release.stored_values(plan.cache) or Utility()))
        for pairing in lineup.pairings:
            yield from _played(pairing, failed, plan)


def _played(pairing: Pairing, failed: Match, plan: Plan) -> Iterator[Match]:
    question, done = _QUESTIONS.get(type(pairing.stage), REBUILD), []
    failed = replace(failed, track=question, attack=pairing.attack.label, effort=pairing.effort)
    for stage in dict.fromkeys([pairing.stage, *pairing.tried]):
        error = plan.errors[stage.key]
        if error is None and (found := stage.stored_values(plan.cache)):
            scores, flags = failed.scores | found.scores, [*found.flags, *pairing.flags]
            flags = pairing.effort.settle(flags) if pairing.effort else flags
            done += [replace(failed, status="done", scores=scores, flags=flags, stages=[stage.key])]
        elif CONTROL not in pairing.flags:
            yield replace(failed, error=error or "Its result is damaged; run again")
    if done:  # Held-out images choose among budgets, but the highest grade of any budget stands.
        yield max(done, key=found_by)
