"""Each user keeps one port and one token for an output folder, so that a bookmark lasts."""

import os
import secrets
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from arena.errors import InputError
from arena.leaderboards.mlflow.database import ADDRESSES
from arena.notices import notice
from arena.store.atomic import make_private, private_mode

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Address:
    listener: socket.socket
    """It listens from the start, so that nobody else can take the port and get the token."""
    token: str

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])

    @property
    def link(self) -> str:
        return f"http://{HOST}:{self.port}/?token={self.token}"


def claim(folder: Path, port: int | None) -> Address:
    """Whoever else takes a port may be sent its token, so a token does not outlast that."""
    file = folder / ADDRESSES / str(os.getuid())
    make_private(file.parent, private_mode(folder))
    if not (ignore := file.with_name(".gitignore")).exists():
        ignore.write_text("*\n")
    usual_port, token = _read(file)
    if token and port in (None, usual_port):
        with suppress(InputError):
            return Address(_listen(usual_port), token)
        notice(f"Port {usual_port} is taken, so the link is new")
    address = Address(_listen(port or 0), secrets.token_urlsafe(32))
    with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
        print(address.port, address.token, file=draft)
    Path(draft.name).replace(file)
    return address


def _read(file: Path) -> tuple[int, str]:
    """A token that someone else wrote, or can read, is no secret."""
    with suppress(OSError, ValueError):
        status = file.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            port, token = file.read_text().split()
            return int(port), token
    return 0, ""


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port}: {error}") from error
