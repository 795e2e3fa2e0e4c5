"""`arena ui`."""

import webbrowser
from contextlib import suppress

from arena.cli.options import DEFAULT_OUT, Int, Out
from arena.errors import StageError
from arena.notices import notice, without_passwords


def main(*, port: Int | None = None, no_browser: bool = False, out: Out = DEFAULT_OUT) -> int:
    """Browse the board in MLflow.

    Args:
        port: The port to listen on, if not any free one.
        no_browser: Only print the link.
    """
    from arena.leaderboards.mlflow.server import HOST, claim_port, serving
    from arena.leaderboards.publishing import Publisher
    from arena.ranking.studies import described, differences
    from arena.store.output import last_run

    run, port = last_run(out), claim_port(port)
    output, keys = run[0].output, differences([played.info for played in run])
    publisher = Publisher(output)
    publisher.finish(run)
    if not publisher.links:
        raise StageError("MLflow has no board to show")

    def show(server: str) -> None:
        links = {key: f"{server.rstrip('/')}/{link}" for key, link in publisher.links.items()}
        for (board, track), link in links.items():
            variant = f" with {described(keys[board])}" * bool(keys[board])
            print(f"{track} board{variant}: {link}", flush=True)
        if not no_browser:
            webbrowser.open(next(iter(links.values())))

    named = publisher.tracking.named_uri
    if named and named.startswith(("http://", "https://")):
        show(without_passwords(named))
        return 0
    notice("Starting MLflow")
    with serving(publisher.tracking, port) as server, suppress(KeyboardInterrupt):
        show(f"http://{HOST}:{port}")
        notice("Press Ctrl-C to stop")
        if server.wait() > 0:
            raise StageError(f"The MLflow server stopped; see its log in {output.folder}")
    return 0
