"""The source text behind a plugin: its module and the modules beside it that it imports."""

import ast
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    is_package: bool = False


Roots = Mapping[str, Sequence[Path]]
"""Folders that hold a package's modules, by package name; "" stands for the top level."""


def read_source(path: Path) -> Source:
    return Source(path, importlib.util.decode_source(path.read_bytes()), path.stem == "__init__")


def gather(name: str, source: Source, roots: Roots) -> dict[str, Source]:
    """`name` and all it imports from `roots`, directly or not, even inside functions."""
    found = {name: source}
    queue = [name]
    while queue:
        importer = queue.pop()
        for imported in _imports(importer, found[importer]):
            if imported not in found and (path := _find(imported, roots)):
                found[imported] = read_source(path)
                queue.append(imported)
    return found


def gather_imported(name: str) -> dict[str, Source]:
    """The sources of a module that Python imported in the ordinary way."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None or not Path(file).is_file():
        return {}
    source = read_source(Path(file))
    root = source.path.parents[name.count(".") + source.is_package]
    if root in (Path(sysconfig.get_path("purelib")), Path(sysconfig.get_path("platlib"))):
        package = name.split(".")[0]  # Its neighbours there are other projects.
        return gather(name, source, {package: [root / package]})
    return gather(name, source, {"": [root, source.path.parent]})


def lineage(name: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    words = name.split(".")
    return [".".join(words[: end + 1]) for end in range(len(words))]


@functools.lru_cache(256)
def _import_statements(source: Source) -> list[ast.AST]:
    nodes = ast.walk(ast.parse(source.text, str(source.path)))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def _imports(name: str, source: Source) -> Iterator[str]:
    package = name if source.is_package else name.rpartition(".")[0]
    yield from lineage(package) if package else ()
    for node in _import_statements(source):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from lineage(alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = ".".join(filter(None, [above, node.module]))
            for alias in node.names:
                yield from lineage(f"{base}.{alias.name}")


def _find(name: str, roots: Roots) -> Path | None:
    top = name.split(".")[0]
    for package, folders in roots.items():
        if package not in lineage(name) and (
            package or top == "arena" or top in sys.stdlib_module_names
        ):
            continue
        words = name.removeprefix(package).split(".")
        for folder in folders:
            base = folder.joinpath(*words)
            modules = [base.with_name(f"{base.name}.py")] if any(words) else []
            for path in (base / "__init__.py", *modules):
                if path.is_file():
                    return path
    return None
