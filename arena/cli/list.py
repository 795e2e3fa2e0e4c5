"""`arena list`."""

from argparse import Namespace
from pathlib import Path

from arena.api.attack import Attack
from arena.cli.plugin_page import reference_page, signature
from arena.engine.protocol.loading import PRESETS, preset_names
from arena.plugins.importing import load_file
from arena.plugins.registry import KINDS, registered, summary_of
from arena.tracks.catalogue import track_of


def main(arguments: Namespace) -> int:
    for path in arguments.plugin:
        load_file(Path(path))
    if arguments.markdown:
        print(reference_page(), end="")
        return 0
    for kind, word in KINDS.items():
        print(f"{word.capitalize()}s")
        plugins: dict[str, type] = registered(kind)
        for name, plugin in plugins.items():
            track = f"[{track_of(plugin).name}] " if issubclass(plugin, Attack) else ""
            print(f"  {signature(name, plugin)}\n      {track}{summary_of(plugin)}")
        print()
    print("Presets")
    for name in preset_names():
        summary = (PRESETS / f"{name}.toml").read_text(encoding="utf-8").partition("\n")[0]
        print(f"  {name}\n      {summary.lstrip('# ')}")
    return 0
