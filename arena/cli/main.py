"""The `arena` command and its exit statuses.

Each command is the `main` of its module. It imports what is slow inside, so that help is instant.
"""

import importlib
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from arena import __version__
from arena.cli.streams import discard, forgiving_streams
from arena.errors import InputError, StageError, require
from arena.notices import notice
from arena.store.atomic import FULL_DISK, full_disk

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
COMMANDS = "run board export ui list new check audit reference drop store doctor"


def application() -> App:
    app = App(
        name="arena",
        help="Test defenses against model inversion with strong, adaptive attacks.",
        help_format="plaintext",
        version=f"inversion-arena {__version__}",
        default_parameter=Parameter(negative=(), allow_repeating=True),
    )
    for name in COMMANDS.split():
        app.command(importlib.import_module(f"arena.cli.{name}").main, name=name)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    with forgiving_streams():
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))


def _dispatch(words: list[str]) -> int:
    # Schedulers and `kill` send SIGTERM; it deserves the same orderly stop as Ctrl-C.
    # SIGINT is named too because a shell starts background jobs with it ignored.
    stops = (signal.SIGINT, signal.SIGTERM)
    before = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        command, bound, _ = application().parse_args(words, print_error=False, exit_on_error=False)
        is_group = words in ([], ["reference"])  # cyclopts would show its help and succeed.
        require(not is_group, f"Name a command; see {' '.join(['arena', *words])} --help")
        status: int = command(*bound.args, **bound.kwargs) or 0
        sys.stdout.flush()
        return status
    except (InputError, CycloptsError) as error:
        notice(f"arena: {error}")
        return BAD_INPUT
    except BrokenPipeError:  # Bytes bypass the forgiving stream, as in `--format html | head`.
        discard(sys.stdout)
        return FAILED
    except (StageError, OSError) as error:
        is_full = getattr(error, "errno", None) in FULL_DISK
        notice(f"arena: {full_disk('the output') if is_full else error}")
        return FAILED
    except KeyboardInterrupt:
        resume = " Run the same command again to resume." * (words[:1] in (["run"], ["audit"]))
        notice(f"Interrupted.{resume}")
        return INTERRUPTED
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
