"""Other people's files, folders and terminals."""

import errno
import io
import os
import shutil
import sys
from pathlib import Path

import pytest

from arena import results
from arena.cli.main import main
from arena.store import upkeep
from arena.store.names import is_ours
from support import ROOT, rows, write_plugin

RUN = ["run", "smoke", "--serial", "-a", "linear", "-d", "none"]


def files(folder):
    return {path for path in folder.rglob("*") if not path.is_dir()}


def test_a_tilde_is_the_home_folder(arena, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    write_plugin(home / "hers.py", "return z")
    assert main([*RUN, "--set", "store=~/x", "--out=~/out", "--plugin=~/hers.py"]) == 0
    assert main(["board", "--out=~/out"]) == main(["list", "--plugin=~/hers.py"]) == 0
    assert {path.name for path in home.iterdir()} == {"x", "out", "hers.py"}
    assert list(tmp_path.iterdir()) == [home]


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_a_read_only_folder_says_what_to_do_and_still_shows_its_board(
    arena, monkeypatch, capsys, code
):
    def refuse(path, *arguments, **options):
        raise OSError(code, os.strerror(code), str(path))

    assert main(RUN) == 0
    for way in ("touch", "write_bytes"):  # Permissions do not bind root.
        monkeypatch.setattr(Path, way, refuse)
    for out in ("arena-out", "new"):
        assert main([*RUN, "--out", out]) == 1
        assert "Make it writable, or name another folder with --out" in capsys.readouterr().err
    assert main(["board"]) == 0


def test_foreign_files_are_neither_read_nor_pruned(arena, monkeypatch):
    store, out = arena.out / "store", ["--out", str(arena.out)]
    # A sync tool may keep a copy of each match from before it was played.
    tournament = arena.prepare(["topk"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("arena.engine.runners.serial.execute", interrupt)
        tournament.play(serial=True)
    early = {path: path.read_bytes() for path in files(store)}
    expected, sizes = rows(arena.play(["topk"])), upkeep.sizes(tournament.output)
    ours = files(store)
    for path in ours:
        for name in (f"{path.stem} 2{path.suffix}", f"~{path.name}", f"{path.name}.draft"):
            path.with_name(name).write_bytes(early.get(path, b"?"))
    for folder in [path for path in store.rglob("*") if path.is_dir()]:
        (folder / ".DS_Store").write_bytes(b"\0")
        (folder / ".#lock.json").symlink_to("nowhere")
    (board,) = (path for path in store.glob("boards/*") if path.is_dir())
    shutil.copytree(board, f"{board} 2", symlinks=True)
    everything = files(store)

    monkeypatch.setattr(upkeep, "ORPHAN_SECONDS", -1)
    assert upkeep.sizes(tournament.output) == sizes
    assert main(["board", "--all", *out]) == main(["store", "--prune", *out]) == 0
    assert files(store) == everything
    assert tournament.output.boards.ids() == [board.name]
    assert rows(arena.play(["topk"])) == expected


def interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf_8_is_foreign_too(arena):
    arena.play()
    (arena.out / "store" / "boards" / os.fsdecode(b"caf\xe9")).touch()
    assert main(["board", "--all", "--out", str(arena.out)]) == 0


def test_all_that_any_release_wrote_is_ours(arena):
    output = arena.prepare().output
    output.results.save_checkpoint("a" * 24, b"")
    output.results.note_divergence("a" * 24, "")
    stores = [arena.out / "store", *ROOT.glob("tests/fixtures/*/store")]
    names = {path.relative_to(store).as_posix() for store in stores for path in files(store)}
    assert {name for name in names if not is_ours(name)} == {"format.json"}


def test_a_garbled_last_json_is_reported_and_mended(arena, tmp_path, capsys):
    arena.play()
    elsewhere = {"store": str(tmp_path / "elsewhere"), "training__epochs": 1}
    arena.play(["topk"], **elsewhere)
    (arena.out / "last.json").write_text("{")
    assert main(["board", "--out", str(arena.out)]) == 0
    assert "last.json is damaged" in capsys.readouterr().err
    arena.play(["topk"], **elsewhere)
    assert "topk" in set(results(arena.out).board().defense)
    assert "damaged" not in capsys.readouterr().err


def test_a_terminal_that_is_not_utf_8_gets_lookalikes(arena, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    assert main([*RUN, "--set", "name=é"]) == 0
    assert main(["audit", "--help"]) == 0
    shown = terminal.buffer.getvalue().decode()
    assert all(text in shown for text in ("MSE ^", "SSIM v", r"\xe9", "NxN"))
