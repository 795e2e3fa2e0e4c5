"""Who gets into `arena ui`, with a stand-in for MLflow. test_browser.py tries the real one."""

from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from starlette.responses import PlainTextResponse

from arena.errors import InputError
from arena.leaderboards.mlflow import address, server


@pytest.fixture
def started(monkeypatch, tmp_path):
    monkeypatch.setattr(server, "_mlflow_app", lambda _: PlainTextResponse("images"))

    @contextmanager
    def start(port=None):
        claimed = address.claim(tmp_path, port)
        with claimed.listener, server.serving(None, claimed):
            yield urlsplit(claimed.link)

    return start


def ask(link, path, headers=(), method="GET"):
    with closing(HTTPConnection(link.netloc, timeout=60)) as connection:
        connection.request(method, path, headers=dict(headers))
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def test_only_the_link_and_then_its_cookie_let_anyone_in(started):
    with started() as link, started() as other:
        status, headers, _ = ask(link, f"/?{link.query}")
        assert (status, headers["Location"]) == (303, "/")
        cookie, *attributes = headers["Set-Cookie"].split("; ")
        assert {"HttpOnly", "SameSite=lax"} <= set(attributes)
        assert ask(link, "/any", {"Cookie": f"other=1; {cookie}"})[::2] == (200, b"images")

        name = cookie.partition("=")[0]
        assert not ask(other, f"/?{other.query}")[1]["Set-Cookie"].startswith(f"{name}=")
        assert ask(link, f"/?{link.query}", {"Cookie": f"{name}=of-an-earlier-start"})[0] == 303
        paths = ["/", "/?token=", "/?token=%ff%c3%a9", f"/?{link.query[:-1]}", f"/?{other.query}"]
        wrong = [{"Cookie": text} for text in (f"{name}=", f"{name}=é", cookie[:-1], '";=')]
        wrong += [{"Connection": "Upgrade", "Upgrade": "websocket"}]
        wrong += [{"Cookie": cookie, "Sec-Fetch-Site": "same-site"}]
        answers = [ask(link, path) for path in paths] + [ask(link, "/", one) for one in wrong]
        answers += [ask(link, "/", method=method) for method in ("HEAD", "OPTIONS", "POST", "PUT")]
        for status, headers, body in answers:
            assert (status, headers["Set-Cookie"]) == (403, None)
            assert b"images" not in body


def test_a_link_lasts_until_someone_takes_its_port(started, tmp_path, capsys):
    with started() as link:
        cookie = ask(link, f"/?{link.query}")[1]["Set-Cookie"]
    with started() as again:
        assert (again, "Max-Age" in cookie) == (link, True)
        assert ask(again, "/", {"Cookie": cookie.partition(";")[0]})[0] == 200
        with pytest.raises(InputError, match="Cannot listen"):
            address.claim(tmp_path, link.port)
        with started() as second:
            assert (second.port != link.port, second.query != link.query) == (True, True)
        assert f"Port {link.port} is taken" in capsys.readouterr().err
    with started(link.port) as moved:
        assert moved.query not in (link.query, second.query)
    (file,) = tmp_path.glob("mlflow-links/[0-9]*")
    assert file.stat().st_mode & 0o077 == 0
    file.chmod(0o644)
    with started() as exposed:
        assert exposed.query != moved.query
