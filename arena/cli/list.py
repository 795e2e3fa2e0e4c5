"""`arena list`."""

from itertools import takewhile
from pathlib import Path

from arena.cli.options import Plugins
from arena.errors import require, unknown


def main(preset: str | None = None, /, *, markdown: bool = False, plugin: Plugins = ()) -> int:
    """List the plugins of every kind and the presets, or show one preset.

    Args:
        preset: Show what it reproduces, and its whole protocol as a file for arena run.
        markdown: Write a full reference page.
    """
    from arena.api.attack import Attack
    from arena.cli.plugin_page import reference_page, signature
    from arena.engine.protocol.loading import preset_names
    from arena.plugins.importing import load_file
    from arena.plugins.registry import KINDS, registered, summary_of
    from arena.tracks.catalogue import track_of

    for path in plugin:
        load_file(Path(path))
    if preset is not None:
        require(not markdown, "--markdown describes the plugins, so it takes no preset")
        print(_resolved(preset), end="")
        return 0
    if markdown:
        print(reference_page(), end="")
        return 0
    for kind, word in KINDS.items():
        print(f"{word.capitalize()}s")
        plugins: dict[str, type] = registered(kind)
        for name, one in plugins.items():
            track = f"[{track_of(one).name}] " if issubclass(one, Attack) else ""
            print(f"  {signature(name, one)}\n      {track}{summary_of(one)}")
        print()
    print("Presets")
    for name in preset_names():
        print(f"  {name}\n      {_heading(name)[0].lstrip('# ')}")
    return 0


def _heading(preset: str) -> list[str]:
    """A preset begins with comments that say what it reproduces."""
    from arena.engine.protocol.loading import PRESETS

    lines = (PRESETS / f"{preset}.toml").read_text(encoding="utf-8").splitlines()
    return list(takewhile(lambda line: line.startswith("#"), lines))


def _resolved(preset: str) -> str:
    import tomli_w

    from arena.engine.protocol.loading import load_protocol, preset_names
    from arena.plugins.registry import shadowed

    if preset not in preset_names():
        raise unknown("preset", preset, preset_names())
    table = load_protocol(preset, {}, shadowed()).model_dump(exclude_none=True)
    return "\n".join([*_heading(preset), tomli_w.dumps(table)])
