"""`arena list`."""

from pathlib import Path

from arena.cli.options import Plugins


def main(*, markdown: bool = False, plugin: Plugins = ()) -> int:
    """List the plugins of every kind, and the presets.

    Args:
        markdown: Write a full reference page.
    """
    from arena.api.attack import Attack
    from arena.cli.plugin_page import reference_page, signature
    from arena.engine.protocol.loading import PRESETS, preset_names
    from arena.plugins.importing import load_file
    from arena.plugins.registry import KINDS, registered, summary_of
    from arena.tracks.catalogue import track_of

    for path in plugin:
        load_file(Path(path))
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
        summary = (PRESETS / f"{name}.toml").read_text(encoding="utf-8").partition("\n")[0]
        print(f"  {name}\n      {summary.lstrip('# ')}")
    return 0
