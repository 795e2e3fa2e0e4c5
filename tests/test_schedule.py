from arena.engine.runners.schedule import Schedule


def order(stages, failing=None):
    schedule, started = Schedule(stages, lambda stage, error: ()), []
    while stage := schedule.take():
        started.append(stage.label)
        schedule.settle(stage, "it broke" if stage.label == failing else None)
    return started, schedule


def test_the_longest_chain_starts_first_and_parents_precede_children(arena):
    stages = list(arena.prepare(["nopeek", "ressfl"]).plan.stages.values())
    started, _ = order(stages)
    assert started[0] == "pre-train ressfl"
    assert all(started.index(p.label) < started.index(s.label) for s in stages for p in s.parents)


def test_a_failure_takes_only_its_descendants(arena):
    stages = list(arena.prepare(["nopeek", "ressfl"]).plan.stages.values())
    started, schedule = order(stages, failing="pre-train ressfl")
    assert [label for label in started if "ressfl" in label] == ["pre-train ressfl"]
    assert (len(started), len(schedule.errors), schedule.open) == (10, 5, {})
