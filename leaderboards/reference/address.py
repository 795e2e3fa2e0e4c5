"""This module finds the web address of the repository that holds the records."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

from arena.errors import require

_HOST, _PATH = r"([\w-]+(?:\.[\w-]+)+)", r"(\w[\w./~+-]*?)(?:\.git)?/?"
_WEB = re.compile(rf"(https?)://(?:[^/@]*@)?{_HOST}(:\d+)?/{_PATH}")
_SSH = re.compile(rf"(?:ssh://[^/@]+@{_HOST}(?::\d+)?/|[^/@:]+@{_HOST}:){_PATH}")


def project_address(folder: Path, given: str | None = None) -> str | None:
    """A user's name and password are left out, and a remote on disk is no address."""
    remote = given or _remote(folder)
    if web := _WEB.fullmatch(remote):
        return f"{web[1]}://{web[2]}{web[3] or ''}/{web[4]}"
    if ssh := _SSH.fullmatch(remote):
        return f"https://{ssh[1] or ssh[2]}/{ssh[3]}"
    require(not given, "--address must be a repository's, as in https://example.org/lab/arena")
    return None


def _remote(folder: Path) -> str:
    """An installed package may lie within someone else's repository, which does not track it."""

    def git(*words: str) -> str:
        command = ["git", "-C", str(folder), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    with suppress(OSError, subprocess.CalledProcessError):
        return git("ls-files") and git("remote", "get-url", "origin")
    return ""
