"""A token keeps the machine's other users out of `arena ui`, as in Jupyter."""

import secrets

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_REFUSAL = "Open the link that `arena ui` printed.\n"
_A_YEAR = 365 * 24 * 3600


def guarded(app: ASGIApp, token: str, cookie: str) -> ASGIApp:
    """Exchange `/?token=` for a cookie, and refuse every other request that lacks the cookie."""

    def is_right(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    def answer(request: HTTPConnection) -> ASGIApp:
        if request["path"] == "/" and is_right(request.query_params.get("token", "")):
            entry = RedirectResponse("/", 303)  # The browser keeps the link's #route.
            # A strict cookie would be withheld when a file or another page leads here.
            entry.set_cookie(cookie, token, _A_YEAR, httponly=True, samesite="lax")
            return entry
        # Pages on other local ports get the cookie sent too, and MLflow would trust them.
        # Unlike Origin, this header stays right behind a proxy.
        is_own = request.headers.get("sec-fetch-site") != "same-site"
        if is_own and is_right(request.cookies.get(cookie, "")):
            return app
        return PlainTextResponse(_REFUSAL, 403)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        await answer(HTTPConnection(scope))(scope, receive, send)

    return guard
