import errno
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arena import Defense, InputError, results
from arena.cli.main import main
from arena.store import codec
from arena.store.cache import StageCache
from arena.store.volume import FORMAT, StoreError, Volume
from arena.training.federated import Federation
from support import SilentPublisher, cli, matches_of, rows


def scores(summary):
    """All but the time taken, which no seed decides."""
    return {
        (m.defense, m.attack, m.seed): m.scores | {"training_seconds": None}
        for m in matches_of(summary)
    }


def test_a_second_run_does_nothing_and_a_release_only_defense_trains_nothing(arena):
    first = arena.play(["nopeek"])
    second = arena.play(["nopeek"])
    assert (second.run, second.cached, scores(second)) == (0, first.run, scores(first))
    assert arena.to_run(["topk", "nopeek+advnoise"]) == [
        *("release topk", "linear against topk", "score linear against topk"),
        *("release nopeek+advnoise", "linear against nopeek+advnoise"),
        "score linear against nopeek+advnoise",
    ]


@pytest.mark.slow
def test_a_new_process_with_reordered_keys_trains_nothing(arena):
    base = 'extends = "smoke"\nattacks = ["linear"]\n'
    Path("a.toml").write_text(
        base + 'defenses = ["ressfl(weight=1, stride=2)"]\n[training]\nlr = 0.01\nepochs = 1'
    )
    Path("b.toml").write_text(
        base + 'defenses = ["ressfl(stride=2, weight=1.0)"]\n[training]\nepochs = 1\nlr = 0.01'
    )
    assert main(["run", "a.toml", "--serial"]) == 0
    assert cli("run", "b.toml", "--dry-run").stdout.endswith("21 stages: 0 to run, 21 cached\n")


@pytest.mark.parametrize(
    "change", [{"training__epochs": 3}, {"data__split_seed": 1}, {"data__auxiliary": 0.25}, "pixel"]
)
def test_any_change_of_substance_misses_the_cache_and_starts_a_board(arena, change):
    whole = {"data__limit": None, "data__size": None}
    before = arena.play(**whole)
    if change == "pixel":
        arena.data["images"][0, 0, 0, 0] += 1
        change = {}
    after = arena.play(**whole, **change)
    assert after.cached == (change == {"training__epochs": 3})  # Guesses need no model.
    assert after.played.info.id != before.played.info.id


def test_another_seed_is_trained_and_joins_the_board(arena):
    arena.play()
    summary = arena.play(seeds=2)
    assert (summary.run, summary.cached) == (6, 7)
    assert rows(summary)["none"]["mse_ci"] > 0


def test_where_and_how_fast_changes_no_key(arena):
    board = arena.play().played.info.id
    again = arena.play(resources__train__cpu=2, accuracy_budget=9, name="renamed")
    assert (again.run, again.played.info.id) == (0, board)


@pytest.mark.parametrize("damage", ["truncate", "flip", "empty"])
def test_every_damaged_file_is_noticed_and_rebuilt(arena, damage):
    expected = scores(arena.play())
    files = [path for path in arena.out.rglob("*") if path.is_file()]
    files = [path for path in files if path.name not in (".gitignore", "lock")]
    assert len(files) == 21
    for path in files:
        content = bytearray(path.read_bytes())
        if damage == "flip":
            # A letter, since a float's last digit can change and still name the same number.
            content[re.compile(b"[a-z]").search(content, len(content) // 2).start()] ^= 1
        harmed = {"truncate": content[: len(content) // 2], "flip": content, "empty": b""}[damage]
        path.write_bytes(harmed)
        summary = arena.play()
        assert summary.run == (path.parent.name == "stages"), path
        assert scores(summary) == expected
        assert path.read_bytes() != harmed or path.name == "format.json"


def test_no_flipped_bit_changes_what_a_record_says(tmp_path):
    files = Volume(tmp_path)
    value = {"mse": 0.19245910600011484, "label": "\u00e9", "flags": [None, True, -0.0, 1e-07, 10]}
    files.write_json("record", value)
    clean, accepted = files.read("record"), {}
    for bit in range(8 * len(clean)):
        harmed = bytearray(clean)
        harmed[bit // 8] ^= 1 << bit % 8
        files.write("record", harmed)
        if (found := files.read_json("record")) is not None:
            accepted[bytes(harmed)] = repr(found)
    assert set(accepted.values()) == {repr(value)}
    assert clean.replace(b"11484", b"11485") in accepted


def test_a_full_disk_is_a_clear_error_and_leaves_no_partial_file(tmp_path, monkeypatch):
    files = Volume(tmp_path / "store")
    files.write("a", b"old")

    def fill(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(StoreError, match="is full"):
        files.write("a", b"new")
    assert [(p.name, p.read_bytes()) for p in (tmp_path / "store").iterdir()] == [("a", b"old")]


@dataclass
class Drifting(Defense):
    """Has every sort of private state, and uses it both in training and afterwards."""

    in_training = True

    def setup(self, ctx):
        self.offset = torch.nn.Parameter(torch.randn(ctx.model.cut_shape))
        self.optimizer = torch.optim.Adam([self.offset], 0.01)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        self.history = {"turns": 0}

    def update(self, x, z):
        self.optimizer.zero_grad()
        (self.offset - z.mean(0)).square().mean().backward()
        self.optimizer.step()
        self.schedule.step()
        self.history["turns"] += 1

    def release(self, z, x):
        return z + self.offset.detach() * torch.rand_like(z) / (1 + self.history["turns"])


@pytest.mark.parametrize(
    "defense", [Drifting(), "attacker_aware(hinge=none)+mid"], ids=["own", "built-in"]
)
def test_interrupted_training_resumes_to_the_same_scores(arena, tmp_path, monkeypatch, defense):
    settings = {
        "training__epochs": 4,
        "activations__epochs": [1],
        "resources__checkpoint_seconds": 0,
    }
    expected = scores(arena.play([defense], **settings))
    arena.out = tmp_path / "interrupted"
    arena.play(**settings)
    train_epoch, trained = Federation._train_epoch, []

    def fall_once(self, epoch):
        trained.append(epoch)
        if trained == [0, 1, 2]:
            raise KeyboardInterrupt
        train_epoch(self, epoch)

    monkeypatch.setattr(Federation, "_train_epoch", fall_once)
    with pytest.raises(KeyboardInterrupt):
        arena.play([defense], **settings)
    assert list(results(arena.out).board().status) == ["ranked", "incomplete"]
    assert scores(arena.play([defense], **settings)) == expected
    assert trained == [0, 1, 2, 2, 3]
    assert list(arena.out.glob("store/checkpoints/*")) == []


def test_a_damaged_checkpoint_is_ignored(tmp_path):
    stages = StageCache(Volume(tmp_path))
    stages.save_checkpoint("key", b"state")
    assert stages.load_checkpoint("key") == b"state"
    path = tmp_path / "checkpoints" / "key.bin"
    path.write_bytes(b"S" + path.read_bytes()[1:])
    assert stages.load_checkpoint("key") is None


leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=8,
)


@given(trees)
def test_the_codec_round_trips(tree):
    shared = torch.arange(6).view(2, 3)
    back = codec.unpack(codec.pack({"tree": tree, 1: shared.T, "1": shared}))
    assert back["tree"] == tree
    assert torch.equal(back[1], shared.T)
    assert torch.equal(back["1"], shared)


def test_pruning_removes_only_what_no_board_needs(arena, monkeypatch, capsys):
    monkeypatch.setattr("arena.leaderboards.publishing.Publisher", SilentPublisher)
    arena.play(training__epochs=1)
    arena.play(["nopeek", "laplace"])
    out = ["--out", str(arena.out)]
    assert main(["drop", "-d", "nopeek", *out]) == 0
    assert set(results(arena.out).board().defense) == {"none", "laplace"}
    assert main(["store", *out]) == 0
    assert "No board needs 8 files" in capsys.readouterr().out
    assert arena.to_run(["nopeek"]) == []
    assert main(["store", "--prune", *out]) == 0
    assert len(arena.to_run(["nopeek"])) == 4
    assert arena.to_run(["laplace"]) == arena.to_run(training__epochs=1) == []
    assert rows(arena.play(["nopeek"]))["nopeek"]["rank"]


def test_a_newer_format_is_refused_by_name(arena):
    arena.play()
    (arena.out / "store" / "format.json").write_text(json.dumps({"format": FORMAT + 1}))
    for attempt in (arena.play, lambda: results(arena.out)):
        with pytest.raises(InputError, match=f"has format {FORMAT + 1}"):
            attempt()
