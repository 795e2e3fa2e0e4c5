from arena.engine.runners.schedule import Outlook, Schedule


def order(tournament, failing=None, slots=1):
    schedule = Schedule(tournament.plan.open, lambda stage, error: (), Outlook(tournament.plan))
    schedule.slots, started = slots, []
    while stage := schedule.take():
        started.append(stage.label)
        schedule.settle(stage, "it broke" if stage.label == failing else None)
    return started, schedule


def test_cheap_entries_end_first_and_parents_precede_children(arena):
    tournament = arena.prepare(["ressfl", "nopeek(alpha=tune)", "laplace"], ["linear", "l0"])
    started, _ = order(tournament)
    stages = tournament.plan.open
    assert all(started.index(p.label) < started.index(s.label) for s in stages for p in s.parents)
    costly = [i for i, label in enumerate(started) if "ressfl" in label or "nopeek" in label]
    assert costly == list(range(len(started) - len(costly), len(started)))


def test_a_long_search_starts_in_time_where_several_stages_run_at_once(arena):
    defenses = ["laplace(scale=[1, 2, 3, 4, 5, 6])", "nopeek(alpha=tune)"]
    tournament = arena.prepare(defenses, ["l0(steps=[1, 2, 3, 4, 5, 6])"])
    alone, few, many = (
        next(i for i, label in enumerate(order(tournament, slots=slots)[0]) if "nopeek" in label)
        for slots in (1, 2, 8)
    )
    assert alone > few > many


def test_a_failure_takes_only_its_descendants(arena):
    tournament = arena.prepare(["nopeek", "ressfl"], activations__epochs=[])
    total = len(tournament.plan.open)
    started, schedule = order(tournament, failing="pre-train ressfl")
    assert [label for label in started if "ressfl" in label] == ["pre-train ressfl"]
    assert (len(started), len(schedule.errors), schedule.open) == (total - 4, 5, {})
