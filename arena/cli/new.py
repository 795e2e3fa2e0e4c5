"""`arena new`."""

import importlib.util
import re
from argparse import Namespace
from pathlib import Path
from string import Template

from arena.errors import require
from arena.plugins.registry import KINDS, registered

TEMPLATES = Path(__file__).parents[1] / "templates"
_ATTACKS = {"watcher": "attack", "forger": "attack"}


def main(arguments: Namespace) -> int:
    name, kind = arguments.name, _ATTACKS.get(arguments.kind, arguments.kind)
    usable = re.fullmatch(r"[^\W\d_][\w-]{0,79}", name)
    require(
        bool(usable), f"{name!r} will not do: start with a letter, then use letters, digits, _ or -"
    )
    stem = name.replace("-", "_")
    path = Path(f"{stem}.py")
    require(not path.exists(), f"{path} exists already, and is left as it is")
    taken: dict[str, type] = registered(next(k for k, word in KINDS.items() if word == kind))
    require(name not in taken, f"There is a {kind} called {name} already")
    require(
        not importlib.util.find_spec(stem),
        f"{path} would hide the module {stem}; choose another name",
    )
    template = Template((TEMPLATES / f"{arguments.kind}.py.txt").read_text(encoding="utf-8"))
    title = stem.title().replace("_", "").removesuffix(kind.title()) or "My"
    with path.open("x", encoding="utf-8") as file:
        file.write(template.substitute(name=name, title=title + kind.title(), file=path))
    use = f"--set 'scores=[\"{name}\"]'" if kind == "score" else f"-{kind[0]} {name}"
    print(f"Wrote {path}. Next:\n  arena check {path}\n  arena run --plugin {path} {use}")
    return 0
