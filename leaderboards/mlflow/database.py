"""The output folder's MLflow database is only a view, so a bad one is set aside."""

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from arena.notices import notice
from arena.store.atomic import private_mode, protect

DATABASE, ARTIFACTS = "mlflow.db", "mlflow-artifacts"
LOCK, SERVER_LOG, ADDRESSES = "mlflow.lock", "mlflow-server.log", "mlflow-links"
WAIT_SECONDS = 60
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def uri_of(file: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(file)).render_as_string()


def open_database(folder: Path) -> Any:
    """Return a client."""
    from mlflow import MlflowClient

    # A pooled connection would go on writing to a file that has been replaced.
    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    file = folder / DATABASE
    if file.exists():
        if _is_sound(file):
            try:
                return MlflowClient(uri_of(file))
            except Exception:  # It is half made, or has another MLflow's schema.
                pass
        _set_aside(folder)
    # It is made under another name, so that an interruption leaves no half-made one.
    for abandoned in folder.glob(f"{DATABASE}.*.draft*"):
        abandoned.unlink()
    draft = folder / f"{DATABASE}.{uuid.uuid4().hex}.draft"
    MlflowClient(uri_of(draft))
    draft.replace(file)
    return MlflowClient(uri_of(file))


@contextmanager
def editing(folder: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(folder / DATABASE, WAIT_SECONDS)) as connection, connection:
        yield connection


def _is_sound(file: Path) -> bool:
    """It raises for a database that is merely busy or read-only, which must stay where it is."""
    try:
        with closing(sqlite3.connect(file, timeout=WAIT_SECONDS)) as database:
            database.execute("BEGIN IMMEDIATE")
            whole = database.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
            return whole and bool(database.execute("SELECT 1 FROM experiments").fetchone())
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in _DAMAGE:
            raise
        return False
    except UnicodeDecodeError:  # SQLite's message quotes the garbled schema.
        return False


def _set_aside(folder: Path) -> None:
    aside = folder / f"mlflow-damaged-{uuid.uuid4().hex[:8]}"
    protect(aside, ["*"], private_mode(folder))
    # The journal moves too, since SQLite would apply it to the new database.
    for path in (folder / ARTIFACTS, *folder.glob(f"{DATABASE}-*"), folder / DATABASE):
        if path.exists():
            path.rename(aside / path.name)
    notice(f"MLflow cannot use {folder / DATABASE}. It is rebuilt, and the old one is in {aside}")
