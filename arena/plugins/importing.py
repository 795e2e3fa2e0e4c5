"""Importing plugin files from the very text that was hashed, here and on workers.

An edit during a run therefore cannot put one version's results under another's key.
"""

import importlib
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from arena.errors import InputError, explain, require, unknown
from arena.hashing import digest
from arena.plugins import registry
from arena.plugins.sources import Source, gather, gather_imported, lineage, read_source


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        source = self.sources.get(name)
        if source is None:
            return None
        spec = ModuleSpec(name, self, origin=str(source.path), is_package=source.is_package)
        spec.has_location = True
        if source.is_package:
            spec.submodule_search_locations = [str(source.path.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))


_importer = _Importer()
_bundles: dict[str, dict[str, Source]] = {}


def provide(sources: Mapping[str, Source]) -> None:
    """Serve these modules to `import`, replacing any earlier text that we served."""
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    served = _importer.sources
    if any(served.get(name, source) != source for name, source in sources.items()):
        _unload(set(sources) & set(served))
    served.update(sources)
    for name, source in sources.items():
        folder = source.path.parents[source.is_package]
        for package in reversed(lineage(name)[:-1]):  # Folders without an __init__.py.
            served.setdefault(package, Source(folder / "__init__.py", "", is_package=True))
            folder = folder.parent


def _unload(names: set[str]) -> None:
    registry.forget(names)
    for name in names:
        sys.modules.pop(name, None)
        package, _, member = name.rpartition(".")
        if package in sys.modules:  # `from package import member` would find the old one there.
            vars(sys.modules[package]).pop(member, None)


def load_file(path: Path) -> ModuleType:
    """Import a plugin file. It may import modules beside it or in the current folder."""
    path = path.expanduser()
    require(path.is_file(), f"There is no plugin file {path}")
    require(path.suffix == ".py", f"A plugin file ends in .py, and {path} does not")
    path = path.resolve()
    # A package of its own keeps a file called attacks.py or random.py from shadowing anything.
    package = f"arena_plugins_{digest(str(path.parent))[:8]}"
    name = f"{package}.{path.stem.replace('.', '_')}"
    try:
        roots = {package: [path.parent], "": [path.parent, Path.cwd()]}
        sources = gather(name, read_source(path), roots)
        sources.pop(package, None)  # The folder's __init__.py is not part of the plugin.
        provide(sources)
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        registry.forget({name})
        raise InputError(f"Cannot load the plugin {path.name}: {explain(error)}") from error
    _bundles.update({other: sources for other in sources if other not in _bundles})
    _bundles[name] = sources
    return module


def function_named(reference: str) -> Any:
    """Find `MODULE:FUNCTION`. The module is a file, or can be imported from the current folder."""
    location, _, name = reference.rpartition(":")
    require(
        bool(location and name), f"Write MODULE:FUNCTION, as in my_model:build, not {reference!r}"
    )
    if location.endswith(".py"):
        module = load_file(Path(location))
    else:
        if (folder := str(Path.cwd())) not in sys.path:
            sys.path.insert(0, folder)
        try:
            module = importlib.import_module(location)
        except Exception as error:
            raise InputError(f"Cannot import {location}: {explain(error)}") from error
    if not callable(getattr(module, name, None)):
        choices = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"function in {location}:", name, choices)
    return getattr(module, name)


def is_served(module: str) -> bool:
    """Whether the module runs the very text that is hashed, or has yet to be imported."""
    return getattr(sys.modules.get(module), "__loader__", _importer) is _importer


def sources_of(module: str) -> dict[str, Source]:
    """The texts that decide what a module's plugins do."""
    if module in _importer.sources and module in _bundles:
        return _bundles[module]
    return gather_imported(module)
