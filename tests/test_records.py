"""A board's id, and the one record that its entries and matches have."""

import json
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from arena import Defense, register
from arena.engine.planning.board_ids import board_id
from arena.engine.protocol import schema
from arena.plugins.entrants import resolve, revived
from arena.plugins.literals import parse_value, written
from arena.store.records import Entry, from_json, to_json

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(["none", "True", "1", "l0", "a, b=2)", "é'\\"]),
    lambda inner: st.tuples(inner) | st.tuples(inner, inner),
    max_leaves=4,
)


def test_a_changed_default_starts_a_board_and_its_old_value_keeps_the_old_one(arena, monkeypatch):
    def board(**settings):
        return board_id(arena.prepare(**settings).plan.resolved)

    before, momentum = board(), schema.TrainingSection.model_fields["momentum"]
    assert board(training__momentum=0.9) == before
    with monkeypatch.context() as patch:
        patch.setattr(momentum, "default", 0.5)
        for model in (schema.TrainingSection, schema.Protocol):
            model.model_rebuild(force=True)
        changed, pinned = board(), board(training__momentum=0.9)
    for model in (schema.TrainingSection, schema.Protocol):
        model.model_rebuild(force=True)
    assert (pinned, changed) == (before, board(training__momentum=0.5))
    assert changed != before


def test_a_built_ins_name_on_a_plugin_of_either_kind_changes_no_board(arena):
    before = board_id(arena.prepare().plan.resolved)

    @register("l1")
    @dataclass
    class Hers(Defense):
        def release(self, z, x):
            return z

    assert board_id(arena.prepare(["l1"]).plan.resolved) == before


@given(VALUES)
def test_a_value_is_read_as_it_was_written(value):
    assert repr(parse_value(written(value))) == repr(value)


@dataclass
class Anything(Defense):
    value: object = None


@given(VALUES, VALUES)
def test_a_stored_entry_gives_the_same_entrant_again(first, second):
    register("anything")(Anything)
    spec = f"anything(value={written(first)})+anything(value={written(second)})+topk(keep=tune)"
    (entrant,) = resolve(Defense, [spec], {})
    stored = from_json(Entry, json.loads(json.dumps(to_json(entrant.entry("defense")))))
    assert revived(Defense, stored).version == entrant.version
    assert resolve(Defense, [stored.spec], {})[0].version == entrant.version
