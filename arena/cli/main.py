"""The command line's grammar and exit statuses. Each command's module is imported when used."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from arena import __version__
from arena.cli.streams import discard, forgiving_streams
from arena.errors import InputError, StageError
from arena.notices import notice

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="arena",
        description="Test defenses against model inversion with strong, adaptive attacks.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"inversion-arena {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, out: str | None = "arena-out") -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if out:
            sub.add_argument("--out", default=out, metavar="DIR", help=f"output folder ({out})")
        return sub

    def repeated(sub: argparse.ArgumentParser, *flags: str, metavar: str, help: str) -> None:
        sub.add_argument(*flags, action="append", default=[], metavar=metavar, help=help)

    def entrants(sub: argparse.ArgumentParser, effect: str) -> None:
        repeated(sub, "-d", "--defense", metavar="SPEC", help=f"a defense {effect}; repeatable")
        repeated(sub, "-a", "--attack", metavar="SPEC", help=f"an attack {effect}; repeatable")

    def plugins(sub: argparse.ArgumentParser) -> None:
        repeated(sub, "--plugin", metavar="FILE", help="a Python file of your own plugins")

    run = command("run", "Play a tournament, or resume one.")
    run.epilog = "A SPEC is name, name(key=value), a+b, a sweep as in 'laplace(scale=[0.5, 1])', "
    run.epilog += "or a search as in 'laplace(scale=tune)'."
    run.add_argument("protocol", nargs="?", default="quickstart", metavar="PRESET|FILE.toml")
    entrants(run, "to play in place of the protocol's")
    plugins(run)
    run.add_argument("--tune", action="store_true", help="search every listed defense's strength")
    run.add_argument("--data", metavar="NAME|PATH", help="a data set, image folder or .npz file")
    run.add_argument("--seeds", type=int, metavar="N", help="how many seeds to play")
    repeated(run, "--set", metavar="KEY=VALUE", help="as training.epochs=5; a list is a study")
    run.add_argument("--address", metavar="RAY_ADDRESS", help="join this Ray cluster")
    run.add_argument("--serial", action="store_true", help="run in this process, without Ray")
    run.add_argument("--board", metavar="ID", help="refuse unless the protocol gives this board")
    run.add_argument("--dry-run", action="store_true", help="list the stages and what is cached")

    board = command("board", "Show the board, or the study, that was last run.")
    which = board.add_mutually_exclusive_group()
    which.add_argument("--board", metavar="ID", help="show this board instead")
    which.add_argument("--all", action="store_true", help="one table over every board")
    board.add_argument("--threats", action="store_true", help="every defense against every track")
    repeated(board, "-d", "--defense", metavar="FILTER", help="a label, a plugin or 'lap*'")
    repeated(board, "-a", "--attack", metavar="FILTER", help="the same, with --matches")
    board.add_argument(
        "--columns", nargs="+", action="extend", default=[], metavar="A,B", help="only these"
    )
    board.add_argument("--figures", metavar="DIR", help="also write its figures there, as PDF")
    board.add_argument("--track", metavar="NAME", help="one track, such as activations or classes")
    board.add_argument("--matches", action="store_true", help="a row per defense, attack and seed")
    formats = ["table", "json", "csv", "markdown", "latex", "html"]
    board.add_argument("--format", choices=formats, default="table")

    export = command("export", "Write a row's model, reconstructions, scores and protocol.")
    export.add_argument("-d", "--defense", required=True, metavar="LABEL", help="the row")
    export.add_argument("--to", required=True, metavar="DIR", help="the folder to write to")
    export.add_argument("--board", metavar="ID", help="its board, if not the one last run")
    export.add_argument("--track", metavar="NAME", help="whose attack to take the images from")
    export.add_argument("--seed", type=int, default=0, metavar="N", help="whose model to take (0)")
    plugins(export)

    ui = command("ui", "Browse the board in MLflow.")
    ui.add_argument("--port", type=int, help="the port to listen on (any free one)")
    ui.add_argument("--no-browser", action="store_true", help="only print the link")

    listing = command("list", "List the plugins of every kind, and the presets.", None)
    listing.add_argument("--markdown", action="store_true", help="write a full reference page")
    plugins(listing)

    new = command("new", "Write a working plugin file, NAME.py, to start from.", None)
    new.add_argument("kind", choices=["defense", "attack", "watcher", "forger", "score"])
    new.add_argument("name", metavar="NAME")

    check = command("check", "Try the plugins of a file in seconds, and say what to fix.", None)
    check.add_argument("file", metavar="FILE")
    entrants(check, "to check in place of the file's defaults")

    audit = command("audit", "Find out whether a trained model's cut gives its images away.")
    audit.add_argument(
        "--model", required=True, metavar="MODULE:FUNCTION", help="builds it; or timm/NAME"
    )
    audit.add_argument("--weights", metavar="FILE", help="safetensors, or a saved state dict")
    audit.add_argument(
        "--cut", required=True, nargs="+", action="extend", metavar="LAYER", help="or output[.KEY]"
    )
    audit.add_argument("--images", required=True, metavar="PATH", help="a folder or .npz file")
    audit.add_argument(
        "--preprocess", metavar="MODULE:FUNCTION", help="maps images in [0, 1] to the model's input"
    )
    audit.add_argument("--size", type=int, metavar="N", help="scale and crop the images to N×N")
    audit.add_argument("--channels", type=int, metavar="N", help="1 for grey, 3 for colour")
    audit.add_argument("--victims", type=int, default=16, metavar="N", help="images to attack (16)")
    audit.add_argument("--seeds", type=int, default=1, metavar="N", help="more give intervals (1)")
    audit.add_argument(
        "--agreement", type=float, default=0.97, metavar="SHARE", help="what tune keeps (0.97)"
    )
    audit.add_argument("--device", metavar="NAME", help="cpu or cuda (a GPU if there is one)")
    audit.add_argument("--format", choices=formats, default="table")
    audit.add_argument(
        "--fail-on",
        choices=["linkable", "coarse", "recognisable", "exact"],
        metavar="SEVERITY",
        help="exit with 3 at or above linkable, coarse, recognisable or exact, or if inconclusive",
    )
    entrants(audit, "to try")
    plugins(audit)

    reference = command("reference", "Show the reference boards, or join one.", None)
    actions = reference.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        sub = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--records", metavar="DIR", help="a folder of boards other than ours")
        return sub

    show = action("show", "Print a reference board, or list them.")
    show.add_argument("name", nargs="?", metavar="BOARD")
    show.add_argument("--track", metavar="NAME", help="one track, such as activations")
    show.add_argument(
        "--columns", nargs="+", action="extend", default=[], metavar="A,B", help="only these"
    )
    show.add_argument("--format", choices=formats[:-1], default="table")
    site = action("site", "Build the boards' pages from their records.")
    site.add_argument("--to", default="site", metavar="DIR", help="the folder to write to (site)")
    join = action("play", "Rank your defense or attack against the records, and write its own.")
    join.add_argument("name", metavar="BOARD")
    repeated(join, "-d", "--defense", metavar="SPEC", help="yours; with -a, an entry to attack")
    join.add_argument("-a", "--attack", metavar="SPEC", help="a new attack on the entries")
    join.add_argument("--plugin", metavar="FILE", help="the one file that holds it")
    join.add_argument("--by", metavar="NAME", help="whom the board should credit")
    repeated(join, "--track", metavar="NAME", help="only this track; repeatable")
    join.add_argument("--to", default="submission", metavar="DIR", help="for it (submission)")
    join.add_argument("--out", default="arena-out", metavar="DIR", help="output folder (arena-out)")
    join.add_argument("--data", metavar="PATH", help="a copy of the board's images")
    join.add_argument("--publish", action="store_true", help="for maintainers: put it on the board")
    verify = action("verify", "Replay a submitted record, and add it if it holds. Runs its plugin.")
    verify.add_argument("record", metavar="FILE.json")
    verify.add_argument("--out", metavar="DIR", help="an output folder, to resume (a fresh one)")
    for sub in (join, verify):
        sub.add_argument("--serial", action="store_true", help="run in this process, without Ray")

    drop = command("drop", "Take entries off the board. Their results stay cached.")
    entrants(drop, "to drop")
    drop.add_argument("--board", metavar="ID", help="this board, and not those last run")

    store = command("store", "Show the store's size.")
    store.add_argument("--prune", action="store_true", help="remove what no board needs")

    doctor = command("doctor", "Try every kind of stage on this machine's devices.", None)
    doctor.add_argument("--serial", action="store_true", help="do not try Ray")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    with forgiving_streams():
        return _dispatch(_parser().parse_args(arguments))


def _dispatch(parsed: argparse.Namespace) -> int:
    # Schedulers and `kill` send SIGTERM; it deserves the same orderly stop as Ctrl-C.
    # SIGINT is named too because a shell starts background jobs with it ignored.
    stops = (signal.SIGINT, signal.SIGTERM)
    before = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        status: int = importlib.import_module(f"arena.cli.{parsed.command}").main(parsed)
        sys.stdout.flush()
        return status
    except InputError as error:
        notice(f"arena: {error}")
        return BAD_INPUT
    except BrokenPipeError:  # Bytes bypass the forgiving stream, as in `--format html | head`.
        discard(sys.stdout)
        return FAILED
    except (StageError, OSError) as error:
        notice(f"arena: {error}")
        return FAILED
    except KeyboardInterrupt:
        resume = " Run the same command again to resume." * (parsed.command in ("run", "audit"))
        notice(f"Interrupted.{resume}")
        return INTERRUPTED
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
