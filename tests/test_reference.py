"""The reference boards: their records, joining one, verifying, and the site."""

import json
import math
import re
import shlex
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from arena import Attack, Defense, InputError, results
from arena.cli.main import main
from arena.data.splits import Splits
from arena.engine.planning import resolution
from arena.engine.planning.board_ids import board_id
from arena.engine.planning.resolution import Choices
from arena.engine.protocol.loading import load_protocol
from arena.engine.protocol.studies import read_variants
from arena.engine.stages.graph import ResolvedProtocol
from arena.leaderboards.reference.address import project_address
from arena.leaderboards.reference.board import load_reference, load_references
from arena.leaderboards.reference.records import as_bytes, read_record
from arena.leaderboards.reference.site import table_of
from arena.plugins import registry
from arena.plugins.entrants import resolve
from support import (
    HOSTILE_NAMES,
    SilentPublisher,
    program,
    tiny_reference,
    write_plugin,
)

TUNED = "laplace(scale=tune)"
OURS = pytest.mark.parametrize("reference", load_references(), ids=lambda reference: reference.name)
SHARP = """
from dataclasses import dataclass
from arena import register
from arena.attacks.linear import Linear

@register("sharp")
@dataclass
class Sharp(Linear):
    pass
"""


def command(*words, status=0):
    with registry.setting_aside():  # As in a process of its own.
        assert main(["reference", *map(str, words), "--records", "records"]) == status


def play(*words, status=0):
    command("play", "tiny", "--serial", *words, status=status)


def board():
    return load_reference("tiny", "records").boards[0]


def rows():
    return {row["defense"]: row for row in board().rows}


def files():
    return {path: path.read_bytes() for path in Path("records").rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("maintainer")), pytest.MonkeyPatch.context() as m:
        m.setattr("arena.engine.tournament.Publisher", SilentPublisher)
        tiny_reference()
        play("-d", TUNED, "-d", "topk", "--track", "activations", "--publish")
        play("-d", "topk", "--track", "watched", "--publish")
    return folder


@pytest.fixture
def tiny(published, monkeypatch, without_plots):
    """The records alone, as a clone has them."""
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    return shutil.copytree(published / "records", "records")


def submit(name="hers", body="return z + torch.randn_like(z)", status=0):
    write_plugin("hers.py", body, name)
    words = ["--plugin", "hers.py", "-d", name, "--by", "A submitter", "--track", "activations"]
    play(*words, status=status)
    return next(Path("submission").glob("*.json"), None)


def edit(path, change):
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))


def first(record):
    return record["runs"][0]["matches"][0]


def inflate(record):
    for result in record["runs"][0]["matches"]:
        result["scores"]["aligned_mse"] *= 2


def test_records_rank_as_the_store_does_and_their_commands_give_them(tiny, published, capsys):
    def stored():
        capsys.readouterr()
        assert main(["board", "--track", "activations", "--format", "json"]) == 0
        return json.loads(capsys.readouterr().out)

    recorded = rows()
    with chdir(published):
        assert [(r["defense"], r["rank"], r["parameters"]) for r in stored()] == [
            (r["defense"], r["rank"], r["parameters"]) for r in recorded.values()
        ]
    text = "".join(p.read_text() for p in Path("records").rglob("*.json"))
    assert str(published) not in text
    record = read_record(next(Path("records/tiny").glob("topk*.json")))
    assert [(run.track, len(run.matches)) for run in record.runs] == [
        ("activations", 2),
        ("watched", 1),
    ]
    with chdir("records/tiny"):
        assert main([*shlex.split(record.runs[0].command)[1:], "--serial"]) == 0
        (again,) = (row for row in stored() if row["defense"] == "topk")
    assert again["aligned_mse"] == pytest.approx(recorded["topk"]["aligned_mse"], rel=1e-4)


@pytest.mark.slow
def test_a_submission_is_ranked_without_the_others_and_then_verified(tiny, capsys):
    before, record = files(), submit(HOSTILE_NAMES[0])
    printed = capsys.readouterr()
    assert TUNED in printed.out and HOSTILE_NAMES[0] in printed.out
    assert "laplace" not in printed.err and "scores as its record does" in printed.err
    assert files() == before

    genuine = record.read_bytes()
    edit(record, inflate)
    command("verify", record, "--serial", "--out", "checked", status=3)
    assert "Mismatch" in capsys.readouterr().err and files() == before

    record = shutil.copytree(record.parent, Path("mailed")) / record.name
    record.write_bytes(b"\xef\xbb\xbf" + genuine.replace(b"\n", b"\r\n"))
    edit_command = record.read_text().replace('"command": "', '"command": "touch pwned; ')
    record.write_text(edit_command)
    command("verify", record, "--serial", "--out", "checked")
    assert rows()[HOSTILE_NAMES[0]]["rank"] and not Path("pwned").exists()
    changed = {path for path, content in before.items() if files()[path] != content}
    assert changed == {Path("records/tiny/.arena/files.json")}
    command("site")
    page = "".join(path.read_text() for path in Path("site").glob("*.html"))
    assert "entered by A submitter" in page and "pwned" not in page and "<script" not in page

    record = shutil.copytree(record.parent, Path("stolen")) / record.name
    edit(record, lambda record: record.update(by="Someone else"))
    command("verify", record, "--serial", status=2)
    assert "rename it" in capsys.readouterr().err


@pytest.mark.slow
def test_a_forger_brings_a_watcher_and_plays_as_many_seeds(monkeypatch, without_plots):
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    protocol = tiny_reference() / "tiny.toml"
    protocol.write_text(protocol.read_text().replace('"l0", "sdar"', '"fsha"'))
    play("-d", "topk", "--track", "forged", "--publish")
    watched, forged = load_reference("tiny", "records").boards
    assert [entry.label for entry in forged.attacks] == ["fsha", "pcat"]
    for one, other in zip(watched.undefended_first, forged.undefended_first, strict=True):
        assert (other.seeds, other.privacy <= one.privacy) == ([0, 1], True)
    assert len(forged.undefended_first) == 2


def test_a_plugin_that_was_swapped_or_fails_gets_no_record(tiny, capsys):
    assert submit(body="raise ValueError('mine')", status=1) is None
    assert "No record is written" in capsys.readouterr().err
    before, record = files(), submit()
    write_plugin(record.with_suffix(".py"), "return 0 * z + 1")
    command("verify", record, "--serial", "--out", "arena-out", status=1)
    assert "not the one" in capsys.readouterr().err and files() == before


def test_a_machine_on_which_the_undefended_model_differs_is_told(tiny, published, capsys):
    shutil.copytree(published / "arena-out", "arena-out")  # The undefended model is cached.
    edit(next(Path("records/tiny").glob("none*.json")), inflate)
    assert submit(status=3)
    assert "Mismatch. none on the activations track: Aligned MSE" in capsys.readouterr().err


def test_a_bypassed_entry_ties_with_no_defense_whichever_processor_played_it(tiny):
    def on_another_processor(record):
        for run in record["runs"]:
            run["hardware"] = "another"
            for match in run["matches"]:
                match["scores"]["aligned_mse"] *= 0.9

    def scores():
        boards = load_reference("tiny", "records").boards
        return [{row["defense"]: row["aligned_mse"] for row in one.rows} for one in boards]

    acted, _ = scores()
    edit(next(Path("records/tiny").glob("topk*.json")), on_another_processor)
    activations, watched = scores()
    assert activations["topk"] == pytest.approx(0.9 * acted["topk"])
    assert watched["topk"] == watched["none"]
    notes = table_of(load_reference("tiny", "records"), board()).notes
    assert any("2 kinds of processor" in note and "10%" in note for note in notes)


def test_a_new_attack_lowers_only_the_entries_that_it_met_and_is_credited(tiny, capsys):
    before = rows()
    Path("sharp.py").write_text(SHARP)
    play("--plugin", "sharp.py", "-a", "sharp", "-d", TUNED, "--by", "A challenger")
    assert "try laplace" not in capsys.readouterr().err  # It meets the recorded settings.
    (record,) = Path("submission").glob("*.json")
    command("verify", record, "--serial", "--out", "arena-out")
    after = rows()
    assert (
        after["none"]["attack"] == "sharp"
        and after["none"]["aligned_mse"] < before["none"]["aligned_mse"]
    )
    assert after[TUNED]["aligned_mse"] <= before[TUNED]["aligned_mse"]
    assert after[TUNED]["parameters"] == before[TUNED]["parameters"]
    assert (after["topk"]["status"], after["topk"]["aligned_mse"]) == (
        "ranked",
        before["topk"]["aligned_mse"],
    )
    table = table_of(load_reference("tiny", "records"), board())
    holders = {cells[1]: cells[table.headings.index("Attack by")] for cells in table.cells}
    assert (holders["none"], holders["topk"]) == ("A challenger", "inversion-arena")


@pytest.mark.slow
def test_an_entry_keeps_its_holder_and_a_tie_takes_no_credit(tiny, capsys):
    for spec, message in (("topk", "rename it"), ("topk(keep=0.15)", "already, as topk")):
        play("-d", spec, "--by", "Bob", status=2)
        assert message in capsys.readouterr().err
    play("-d", "dropout", status=2)
    assert "--by NAME" in capsys.readouterr().err

    Path("sharp.py").write_text(SHARP)
    control = next(Path("records/tiny").glob("none*.json"))
    play("--plugin", "sharp.py", "-a", "sharp", "-d", "none", "--by", "Carol", "--publish")
    (first,) = Path("records/tiny").glob("sharp*.json")
    twin = json.loads(first.read_text().replace(read_record(first).entry.version, "twin"))
    twin["entry"]["label"], twin["runs"][0]["date"] = "aaa", "2999-01-01"
    Path("records/tiny/twin.json").write_text(json.dumps(twin))
    assert rows()["none"]["attack"] == "sharp"

    edit(control, inflate)  # With -a, naming the undefended model does not renew its record.
    shutil.copy("sharp.py", "again.py")
    play(
        "--plugin", "again.py", "-a", "sharp", "-d", "none", "--by", "Carol", "--publish", status=3
    )


@pytest.mark.slow
def test_a_sweep_is_attacked_and_every_edit_of_it_keeps_its_rows(tiny, capsys):
    def publish(number):
        plugin = write_plugin(f"v{number}.py", f"return z + self.strength + {number}")
        words = ["-d", "hers(strength=[1, 2])", "--track", "activations", "--by", "Her"]
        play("--plugin", plugin, *words, "--publish")
        assert (
            sum(name.startswith("hers") and bool(row["rank"]) for name, row in rows().items()) == 2
        )

    publish(0)
    Path("sharp.py").write_text(SHARP)
    play("--plugin", "sharp.py", "-a", "sharp", "--by", "Carol", "--publish")
    assert len(read_record(next(Path("records/tiny").glob("sharp*.json"))).runs) == 5
    for number in (1, 2):
        publish(number)
    assert "play them again: sharp against hers(strength=1.0)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_submission_gathers_its_tracks_and_is_one_file(tiny, capsys):
    for track in ("activations", "watched"):
        play("-d", "dropout", "--by", "Her", "--track", track)
    assert len(read_record(next(Path("submission").glob("*.json"))).runs) == 2
    Path("helper.py").write_text("K = 2")
    write_plugin("hers.py", "from helper import K; return K * z")
    play("--plugin", "hers.py", "-d", "hers", "--by", "Her", status=2)
    assert "must be one file" in capsys.readouterr().err


def test_the_site_says_what_was_not_played_and_its_links_lead_to_files(tiny, capsys):
    command("site")
    assert "will lack one" in capsys.readouterr().err
    pages = {path.name: path.read_text() for path in Path("site").glob("*.html")}
    page, reference = pages["tiny.html"], load_reference("tiny", "records")
    assert "Not played on this track: dropout." in page
    assert f"Not played on this track: {TUNED}, dropout." in page
    links = re.findall(r'href="(?!data:|#)([^"#]+)#?([^"]*)"', "".join(pages.values()))
    assert len(links) > 6 and all(Path("site", link).is_file() for link, _ in links)
    assert all(f'id="{anchor}"' in pages[link] for link, anchor in links if anchor)
    pictured = sum(len(b.rows) + len(b.track.galleries[0].once) for b in reference.boards)
    assert page.count("data:image/png") == pictured
    order = ['class="finding"', '<table class="board"', "Plot: trade-off", "image/png", "@misc"]
    assert sorted(order, key=page.index) == order
    assert "https:" not in pages["index.html"]
    assert f"recovers {rows()['none']['recovered']:.0%} with no defense" in pages["index.html"]
    low = min(search.chosen["scale"] for s in board().standings for search in s.searches)
    for words in (f"scale = {low:g}", "The mean size of the noise", "Titcombe", "Not played."):
        assert words in pages["defense-laplace.html"]
    assert "topk" in pages["attack-l0.html"]

    next(Path("records/tiny").glob("laplace*.json")).unlink()
    command("site", "--address", "https://me:secret@example.org/lab/arena.git")
    assert not Path("site/defense-laplace.html").exists()
    page = Path("site/index.html").read_text()
    assert "url    = {https://example.org/lab/arena}" in page and "secret" not in page
    assert "git clone https://example.org/lab/arena " in page


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("git@example.org:lab/arena.git", "https://example.org/lab/arena"),
        ("ssh://git@example.org:22/lab/arena", "https://example.org/lab/arena"),
        ("https://token@example.org:8443/lab/arena.git/", "https://example.org:8443/lab/arena"),
        ("/srv/git/arena.git", None),
        ("https://example.org/a; rm -r b", None),
    ],
)
def test_the_address_is_that_of_the_repository_which_tracks_the_records(remote, address):
    folder = tiny_reference()
    for words in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run([program("git"), *words], check=True)
    assert project_address(folder) is None
    subprocess.run([program("git"), "add", folder], check=True)
    assert project_address(folder) == address


def test_an_entry_may_have_other_seeds_and_an_attack_meets_them_all(tiny, published):
    shutil.copytree(published / "arena-out", "arena-out")
    play("-d", "dropout", "--track", "activations", "--seeds", 1, "--publish")
    play("-d", "topk", "--track", "activations", "--seeds", 3, "--publish")
    Path("sharp.py").write_text(SHARP)
    play("--plugin", "sharp.py", "-a", "sharp", "--by", "Carol", "--publish")
    assert {name: (row["seeds"], row["attack"]) for name, row in rows().items()} == {
        name: (seeds, "sharp")
        for name, seeds in {"none": 3, "topk": 3, TUNED: 2, "dropout": 1}.items()
    }
    before = files()  # A further seed must not shake off an attack that lacks it.
    play("-d", "dropout", "--track", "activations", "--seeds", 2, "--publish", status=2)
    assert files() == before


def test_a_folder_in_any_order_gives_the_archives_board_and_is_never_named(monkeypatch, digits):
    names = [f"Person {letter}" for letter in "abcdefghij"]
    images = digits.pixels[::12].expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    labels = digits.labels[::12].tolist()
    parts = {"train": [i for i in range(len(labels)) if i % 5], "test": range(0, len(labels), 5)}
    for part, members in parts.items():
        for place, i in enumerate(np.random.default_rng(0).permutation(members)):
            (folder := Path("my copy", part, names[labels[i]])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[i]).save(folder / f"{place}.png")

    def archive(root, train, download):
        own = list(parts["train" if train else "test"])
        return SimpleNamespace(data=images[own], targets=[labels[i] for i in own], classes=names)

    monkeypatch.setattr("torchvision.datasets.CIFAR10", archive)
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    home = tiny_reference()
    (home / "tiny.toml").write_text(
        'extends = "smoke"\nattacks = ["linear"]\ndefenses = []\n[data]\nname = "cifar10"\n'
    )
    (home / "about.toml").write_text('title = "T"\nprotocol = "tiny.toml"\npictures = false')
    play("-d", "none", "--data", "my copy", "--track", "activations", "--publish")
    kept = b"".join(files().values())
    assert b"my copy" not in kept and b"Person" not in kept and b"PNG" not in kept
    (record,) = load_reference("tiny", "records").records
    with chdir(home):
        assert main([*shlex.split(record.runs[0].command)[1:], "--serial"]) == 0
        again = results().board("activations")["aligned_mse"]
    assert again.tolist() == pytest.approx([rows()["none"]["aligned_mse"]], rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(source="../x.py"), "source String should match"),
        (lambda record: record.update(format=3), "format"),
        (lambda record: record.update(opponents=[]), "names an entry that it lacks"),
        (lambda record: first(record)["scores"].update(mse=math.nan), "mse is no finite"),
        (lambda record: first(record)["scores"].update(mse="1"), "mse is no finite"),
        (lambda record: record["entry"].update(played=math.nan), "entry.played"),
        (lambda record: record["entry"]["parts"][0]["parameters"].update(k=math.inf), "finite"),
        (lambda record: first(record).update(effort={"budget": [-math.inf]}), "budget.0 is no"),
        (lambda record: first(record)["scores"].pop("aligned_mse"), "without the score"),
        (lambda record: first(record).update(track="watched"), "in the wrong run"),
        (lambda record: record.update(board="0"), "is not that of tiny"),
        (lambda record: record.update(reference="tony"), "Did you mean 'tiny'"),
        (lambda record: record.update(by="x" * 2**22), "the limit"),
    ],
)
def test_a_bad_record_is_refused_before_anything_runs(tiny, capsys, change, message):
    path = Path(shutil.copy(next(Path("records/tiny").glob("topk*.json")), "bad.json"))
    edit(path, change)
    command("verify", path, status=2)
    assert message in capsys.readouterr().err


def test_other_images_and_closed_boards_are_refused(tiny, capsys):
    with Path("records/tiny/tiny.toml").open("a") as file:
        file.write("[data]\nsplit_seed = 1\n")
    play("-d", "dropout", "--by", "Her", status=2)
    assert "the images or the arena's version differ" in capsys.readouterr().err
    assert main(["reference", "play", "cifar100-v1", "-d", "laplace"]) == 2
    assert "waits for a GPU" in capsys.readouterr().err
    Path("records/tiny/about.toml").write_text('title = "T"\nprotocol = "smoke"\ntolerence = 1')
    with pytest.raises(InputError, match="tolerence"):
        load_references("records")
    with pytest.raises(InputError, match="holds no reference board"):
        load_references("nowhere")


@OURS
def test_our_records_are_of_todays_code_and_all_ranked(reference, monkeypatch):
    """If this fails after an edit to a built-in, play its records again with --publish."""
    protocol = load_protocol(reference.protocol)
    listed = resolve(Defense, protocol.defenses, protocol.defaults)
    assert [entrant.label for entrant in listed] == protocol.defenses
    attacks = {attack.version for attack in resolve(Attack, protocol.attacks, protocol.defaults)}
    for record in reference.of_role("defense"):
        assert {entry.version for entry in record.opponents} <= attacks
        if not record.source:
            (today,) = resolve(Defense, [record.entry.label], protocol.defaults)
            assert today.version == record.entry.version
    assert all(row["rank"] for board in reference.boards for row in board.rows)
    assert all(as_bytes(record) == reference.file(record.file) for record in reference.records)
    if reference.info:
        # The record of the images stands in for them, so that nothing is downloaded.
        monkeypatch.setattr(Splits, "fingerprint", reference.info.fingerprint)
        (variant,) = read_variants(reference.protocol, {})
        models = resolution._models(variant.protocol, Choices())
        training = variant.protocol.training
        trained = training.model_copy(update={"epochs": reference.info.epochs, "min_steps": 0})
        resolved = ResolvedProtocol(
            protocol=variant.protocol.model_copy(update={"training": trained}),
            splits=Splits.__new__(Splits),
            models=models,
            scores={},
            variant="",
        )
        assert board_id(resolved) == reference.info.id
        tracks = {board.track.name for board in reference.boards}
        assert {"accuracy", *tracks} <= reference.about.tolerance.keys()
    assert not any("--set" in run.command for one in reference.records for run in one.runs)
