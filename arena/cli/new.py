"""`arena new`."""

import importlib.util
import re
from pathlib import Path
from string import Template
from typing import Literal

from arena.cli.options import Force
from arena.errors import require

TEMPLATES = Path(__file__).parents[1] / "templates"
_ATTACKS = {"watcher": "attack", "forger": "attack"}


def main(
    kind: Literal["defense", "attack", "watcher", "forger", "score"],
    name: str,
    /,
    *,
    force: Force = False,
) -> int:
    """Write a working plugin file, NAME.py, to start from."""
    from arena.plugins.registry import KINDS, registered

    word = _ATTACKS.get(kind, kind)
    usable = re.fullmatch(r"[^\W\d_][\w-]{0,79}", name)
    require(
        bool(usable), f"{name!r} will not do: start with a letter, then use letters, digits, _ or -"
    )
    stem = name.replace("-", "_")
    path = Path(f"{stem}.py")
    require(force or not path.exists(), f"{path} exists already; --force replaces it")
    taken: dict[str, type] = registered(next(k for k, its in KINDS.items() if its == word))
    require(name not in taken, f"There is a {word} called {name} already")
    require(
        path.exists() or not importlib.util.find_spec(stem),
        f"{path} would hide the module {stem}; choose another name",
    )
    template = Template((TEMPLATES / f"{kind}.py.txt").read_text(encoding="utf-8"))
    title = stem.title().replace("_", "").removesuffix(word.title()) or "My"
    with path.open("w" if force else "x", encoding="utf-8") as file:
        file.write(template.substitute(name=name, title=title + word.title(), file=path))
    use = f"--set 'scores=[\"{name}\"]'" if kind == "score" else f"-{word[0]} {name}"
    print(f"Wrote {path}. Next:\n  arena check {path}\n  arena run --plugin {path} {use}")
    return 0
