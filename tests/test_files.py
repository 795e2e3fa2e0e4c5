"""A user's files are never lost, and her images are shown to nobody."""

import errno
import json
import os
import re
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arena import InputError, audit, tournament
from arena.cli.main import main
from arena.hashing import digest
from arena.leaderboards.publishing import Publisher
from arena.notices import without_passwords, without_paths
from arena.store.folder import Folder
from arena.store.output import Output
from support import write_plugin

RUN = ["run", "smoke", "--serial", "-a", "linear", "-d", "none"]


@pytest.fixture(autouse=True)
def without_mlflow_or_plots(monkeypatch):
    monkeypatch.setattr(Publisher, "_attempt", lambda *_: False)
    plot = dict.fromkeys(("svg", "phone", "pdf"), b"plot")
    monkeypatch.setattr("arena.leaderboards.pages.drawing.rendered", lambda draw: plot)


def hers(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("hers")
    return Path(path)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in files if ".arena" not in p.parts}


def readable_by_others(folder):
    """The files that another user can reach and read, once she is at the folder's door."""
    if not Path(folder).stat().st_mode & 0o011:
        return []
    inside = list(Path(folder).iterdir())
    files = [path for path in inside if path.is_file() and path.stat().st_mode & 0o044]
    return files + [one for path in inside if path.is_dir() for one in readable_by_others(path)]


@pytest.mark.parametrize(
    "name",
    [
        *("report.html", "tables/activations.csv", "plots/activations-curves.pdf", "plots"),
        *("reports/report.html", "last.json", "mlflow.db", "store/format.json", "store"),
    ],
)
def test_a_file_in_the_way_of_a_run_is_refused_by_name_before_any_work(name, capsys):
    path = hers(f"out/{name}")
    assert main([*RUN, "--out", "out"]) == 2
    assert name in capsys.readouterr().err
    assert path.read_text() == "hers"
    assert not list(Path("out").glob("store/stages/*"))


def test_her_other_files_stay_and_force_replaces_only_what_is_in_the_way():
    others = ["plots/gan-curves.pdf", "tables/classes.csv", "store/notes.txt", ".gitignore"]
    kept, report = [hers(f"arena-out/{name}") for name in others], hers("arena-out/report.html")
    Path("arena-out").chmod(0o755)
    assert main([*RUN, "--force"]) == 0
    assert "<html" in report.read_text()
    assert main([*RUN, "--set", "activations.epochs=[1]"]) == 0
    assert Path("arena-out/plots/training-epochs.pdf").exists()
    assert main(["board", "--all", "--format", "csv"]) == 0
    assert main([*RUN, "--set", "activations.epochs=[]"]) == 0
    assert not Path("arena-out/plots/training-epochs.pdf").exists()
    assert {path.read_text() for path in kept} == {"hers"}
    assert stat.S_IMODE(Path("arena-out").stat().st_mode) == 0o755
    assert {p.name for p in readable_by_others("arena-out")} <= {Path(n).name for n in others}

    edited = hers("arena-out/tables/activations.csv")
    for command in (RUN, ["drop", "-a", "linear"], ["ui", "--no-browser"]):
        assert main(command) == 2
    with pytest.raises(InputError, match=r"activations\.csv"):
        tournament("smoke", defenses=[], attacks=["linear"], serial=True)
    assert edited.read_text() == "hers"


def test_figures_a_site_and_an_export_refuse_her_files_too(arena, monkeypatch):
    monkeypatch.setattr("arena.exporting.bundle._program", lambda *_: b"program")
    arena.play([], ["linear", "gmi"])
    out = ["--out", str(arena.out)]
    export = ["export", "-d", "none", *out, "--to"]
    for command, name in (
        (["board", *out, "--figures"], "activations-trade-off.pdf"),
        (["reference", "site", "--to"], "index.html"),
        (export, "model.safetensors"),
        (export, "protocol.toml"),
    ):
        path = hers(f"{name}.d/{name}")
        assert main([*command, str(path.parent)]) == 2
        assert contents(path.parent) == {name: b"hers"}
        assert main([*command, str(path.parent), "--force"]) == 0
        assert main([*command, str(path.parent)]) == 0
        assert path.read_bytes() != b"hers"
    assert readable_by_others("protocol.toml.d") == []

    scores = hers("class/scores.csv")
    assert main([*export, "class", "--track", "classes"]) == 2
    assert scores.read_text() == "hers"


@pytest.mark.parametrize("moves", range(9))
def test_an_interrupted_write_leaves_the_old_files_or_the_new(moves, monkeypatch):
    old, new = {"a": b"1", "b": b"1", "c": b"1"}, {"a": b"2", "b": b"2", "d": b"2"}
    folder, replace, done = Folder(Path("to")), Path.replace, []
    folder.write(old)

    def interrupted(source, target):
        result = replace(source, target)
        done.append(target)
        if len(done) == moves + 1:
            raise KeyboardInterrupt
        assert len(set(contents("to").values())) <= 1  # So a kill mixes nothing either.
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        folder.write(new, ["*"])
        raise KeyboardInterrupt
    assert contents("to") in (old, new)
    folder.write(new, ["*"])
    assert contents("to") == new


def test_links_and_a_forged_list_lead_to_no_file_of_hers():
    outside, folder = hers("thesis.tex"), Folder(Path("to"))
    folder.write({"a": b"ours"})
    listed = {"files": {"../thesis.tex": ["any content"], str(outside.absolute()): ["any content"]}}
    Path("to/.arena/files.json").write_text(json.dumps([digest(listed), listed]))
    Path("to/link").symlink_to(outside.absolute())
    with pytest.raises(InputError, match="link"):
        folder.write({"link": b"ours"})
    Folder(Path("to"), force=True).write({"link": b"ours"}, ["*", "*/*"])
    assert outside.read_text() == "hers"
    hers("to/folder/inside")
    with pytest.raises(InputError, match="is a folder"):
        Folder(Path("to"), force=True).write({"folder": b"ours"})


def test_a_full_disk_is_explained_and_changes_nothing(monkeypatch, capsys):
    assert main(["reference", "site"]) == 0
    before = contents("site")

    def fill(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert main(["reference", "site"]) == 1
    assert "The disk that holds site is full" in capsys.readouterr().err
    assert contents("site") == before


def test_a_page_of_her_images_holds_no_picture_and_no_path(digits, tmp_path, monkeypatch, capsys):
    (secret := tmp_path / "jane doe" / "patients").mkdir(parents=True)
    np.savez(secret / "scans.npz", images=digits.pixels[::10], labels=digits.labels[::10])
    plugin = write_plugin(secret / "hers.py", "raise ValueError(__file__)")
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    subprocess.run(["git", "init", "-q"], check=True)
    own = ["--data", str(secret / "scans.npz"), "--plugin", str(plugin), "-d", "hers"]
    assert main([*RUN, *own]) == 1
    capsys.readouterr()
    assert main(["board", "--format", "html"]) == 0
    pages = {Path("arena-out/x"): capsys.readouterr().out}
    pages |= {path: path.read_text() for path in Path("arena-out").rglob("*.html")}
    for path, page in pages.items():
        assert "image/png" not in page and "jane" not in page and str(tmp_path) not in page
        links = re.findall(r'="(private-pictures/[^"]+)"', page)
        assert all((path.parent / unquote(link)).is_file() for link in links)
        assert (bool(links) and "left out" in page) or path.parent.name == "reports"
    assert "…/scans.npz" in pages[Path("arena-out/report.html")]
    assert not list(Path("arena-out").rglob("plots/*-pictures.pdf"))
    assert readable_by_others("arena-out") == []
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""

    assert main([*RUN, *own, "--set", "share_pictures=true"]) == 1
    assert "data:image/png" in Path("arena-out/report.html").read_text()
    assert not list(Path("arena-out").rglob("*.png"))


AUDIT = ["audit", "--cut", "0", "--images", "own.npz", "--victims", "4", "-a", "linear"]


@pytest.fixture
def models(digits):
    np.savez("own.npz", images=digits.pixels[::70, :, 4:12, 4:12])
    Path("hers.py").write_text(
        "from torch import nn\ndef wide(): return nn.Sequential(nn.Conv2d(1, 9, 3, padding=1))\n"
    )


def test_an_audit_keeps_her_files_its_pictures_private_and_its_stages(models, capsys):
    wide = [*AUDIT, "--model", "hers.py:wide"]
    torch.save(torch.nn.Sequential(torch.nn.Conv2d(1, 9, 3, padding=1)).state_dict(), "w.pt")
    wide += ["--weights", "w.pt"]
    notes = hers("arena-out/audit.json")
    assert main(wide) == 2
    assert contents("arena-out") == {notes.name: b"hers"}
    assert main([*wide, "--force"]) == 0
    page = Path("arena-out/audit.html").read_text()
    assert "image/png" not in page and 'src="private-pictures/audit/' in page
    assert readable_by_others("arena-out") == []
    assert main(["store", "--prune"]) == 0
    assert main([*wide, "--share-pictures"]) == 0
    assert "Every stage is cached" in capsys.readouterr().err
    assert "image/png" in Path("arena-out/audit.html").read_text()
    assert not list(Path("arena-out").rglob("*.png"))


def test_an_audit_gates_on_its_own_rows_when_another_ends_at_once(models, monkeypatch, capsys):
    write, rivals = Folder.write, []

    def overtaken(folder, files, **options):
        write(folder, files, **options)
        if files and not rivals:
            rivals.append(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1)))
            audit(rivals[0], "0", "own.npz", victims=4, attacks=["linkage"])

    monkeypatch.setattr(Folder, "write", overtaken)
    assert main([*AUDIT, "--model", "hers.py:wide", "--fail-on", "exact", "--format", "json"]) == 3
    assert [row["severity"] for row in json.loads(capsys.readouterr().out)] == ["exact"]
    assert json.loads(Path("arena-out/audit.json").read_text())[0]["severity"] != "exact"


def test_writers_at_once_refuse_nothing_and_mix_nothing():
    def write(number):
        for _ in range(10):
            Folder(Path("to")).claim("ab")
            Folder(Path("to")).write(dict.fromkeys("ab", bytes([number])), ["*"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert len(set(contents("to").values())) == 1


def test_a_folder_that_is_set_up_for_a_team_stays_open_to_it(arena, tmp_path):
    (team := tmp_path / "team").mkdir()
    team.chmod(0o2770)
    before = os.umask(0o077)
    try:
        arena.play(store=str(team))
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(p.stat().st_mode) for p in team.rglob("[!.]*")}
    assert modes == {0o2770, 0o660}
    arena.out = team / "mine"  # What the arena creates there is not shared on purpose.
    arena.play()
    assert readable_by_others(arena.out) == []


def test_the_last_run_is_noted_without_credentials(monkeypatch, capsys):
    output = Output("out")
    output.store = "s3://key:se/cr@et@bucket/jane@lab?region=x&secret_key=abc&scheme=http"
    output.remember(["0"])
    noted = json.loads(Path("out/last.json").read_text())["value"]["store"]
    assert noted == without_passwords(noted) == "s3://bucket/jane@lab?region=x&scheme=http"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    assert main(["board", "--out", "out"]) == 2
    assert "AWS_ACCESS_KEY_ID" in capsys.readouterr().err


FOLDERS = st.lists(st.from_regex(r"[a-zé][a-z_. -]{0,5}", fullmatch=True), min_size=1, max_size=4)


@given(FOLDERS, st.sampled_from(["{}", "--data '{}' -d a", "data.name={}", "({}:11: Error)"]))
def test_any_absolute_path_is_cut_to_its_name(folders, sentence):
    path = "/".join(["", "home", *folders, "x.py"])
    assert without_paths(sentence.format(path)) == sentence.format("…/x.py")
    assert without_paths(sentence.format(path), "/home") == sentence.format(path[len("/home/") :])


@pytest.mark.parametrize("text", ["n/a", "timm/resnet18", "s3://b/a", "../a/b", "1 / 2", "</b>"])
def test_what_is_no_absolute_path_stays(text):
    assert without_paths(text) == text
