"""`arena ui`."""

import html
import os
import stat
import tempfile
import webbrowser
from contextlib import suppress
from pathlib import Path

from arena.cli.options import DEFAULT_OUT, Force, Int, Out
from arena.errors import StageError
from arena.notices import notice, without_passwords

_STDOUT = 1
_REDIRECT = '<meta http-equiv="refresh" content="0; url={0}"><a href="{0}">Open the board</a>'


def main(
    *,
    port: Int | None = None,
    no_browser: bool = False,
    out: Out = DEFAULT_OUT,
    force: Force = False,
) -> int:
    """Browse the board in MLflow.

    Args:
        port: The port to listen on from now on. A new port gets a new link.
        no_browser: Only print the link.
    """
    from arena.leaderboards.mlflow.address import claim
    from arena.leaderboards.mlflow.server import serving
    from arena.leaderboards.publishing import Publisher
    from arena.ranking.studies import described, differences
    from arena.store.output import last_run

    run = last_run(out, force=force)
    output, keys = run[0].output, differences([played.info for played in run])
    publisher = Publisher(output)

    def show(server: str) -> str:
        links = {key: server + link for key, link in publisher.links.items()}
        for (board, track), link in links.items():
            variant = f" with {described(keys[board])}" * bool(keys[board])
            print(f"{track} board{variant}: {link}", flush=True)
        return next(iter(links.values()))

    publisher.claim({played.info.id: () for played in run})
    address = claim(output.folder, port)
    with address.listener:
        publisher.finish(run)
        if not publisher.links:
            raise StageError("MLflow has no board to show")
        named = publisher.tracking.named_uri
        if named and named.startswith(("http://", "https://")):
            first = show(f"{without_passwords(named).rstrip('/')}/")
            if not no_browser:
                webbrowser.open(first)
            return 0
        _keep_output_private()
        notice("Starting MLflow")
        with (
            serving(publisher.tracking, address) as server,
            # Only its owner can read it. Some browsers are kept out of /tmp.
            tempfile.NamedTemporaryFile("w", suffix=".html", dir=output.folder) as page,
            suppress(KeyboardInterrupt),
        ):
            first = html.escape(show(address.link))
            notice("Press Ctrl-C to stop")
            if not no_browser:  # Everyone can read a command line, so it gets a file's name.
                print(_REDIRECT.format(first), file=page, flush=True)
                webbrowser.open(Path(page.name).as_uri())
            server.result()
    return 0


def _keep_output_private() -> None:
    """The links may be going to a log, as in a batch job, and they hold the token."""
    mode = os.fstat(_STDOUT).st_mode
    if stat.S_ISREG(mode) and mode & (stat.S_IRGRP | stat.S_IROTH):
        try:
            os.fchmod(_STDOUT, mode & stat.S_IRWXU)
        except OSError as error:
            raise StageError(
                "Others could read the link in this log; print it elsewhere"
            ) from error
        notice("The link is a secret, so only you can now read the file that it is written to")
