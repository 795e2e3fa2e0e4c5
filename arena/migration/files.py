"""Recognising the files of releases that kept no list of what they wrote."""

import glob
import re
from pathlib import Path

_TRACK = "(activations|classes|watched|forged)"
_PLACES = (
    *("*", "plots/*", "tables/*", "*/plots/*", "*/tables/*", "*/records/*"),
    *("reports/*", "reports/*/*", "reports/*/*/*"),
)
_LAST = r'\A\{"format": \d, "checksum": '
_MAX_BYTES = 2**28
# For each kind of name, what only a file of ours holds.
_SIGNATURES = {
    r".*\.html": r"<title>[^<]* · inversion-arena( reference board)?</title>.*</html>\Z",
    # Unlike matplotlib by default, the arena leaves the date out.
    rf"(.*/)?{_TRACK}-(trade-off|epochs|curves|pictures|across-.*)\.pdf": (
        r"\A%PDF(?!.*/CreationDate).*/Creator \(Matplotlib"
    ),
    rf".*tables/{_TRACK}(-boards)?\.csv": r"\A[^\n]*defense,rank,status,tied,pareto,accuracy,",
    rf".*tables/{_TRACK}(-boards)?\.tex": r"\A% .*\n% [^\n]*Most private first, among entries",
    r"audit\.json": r'"severity": .*"linkage_gallery": ',
    r".*-[0-9a-f]{6}\.json": r'"reference": .*"opponents": ',
}
_EXPORTED = {
    "row.json": r'"model_seed": .*"source_hashes": ',
    "protocol.toml": r"\A# (arena run protocol.toml plays this row|Objects were passed from)",
    "scores.csv": r"\Aseed,image,class,",
    "reconstructions.npz": r"\APK.*reconstructions\.npy",
    "model.safetensors": r'"classifier\.weight".*"client\.',
    **dict.fromkeys(("model.pt2", "client.pt2", "server.pt2"), r"\APK"),
}


def written_earlier(folder: Path) -> dict[str, bytes | None]:
    """The arena's files in a folder with their contents, or None for those that change in place."""
    found: dict[str, bytes | None] = {}
    for path in (path for place in _PLACES for path in folder.glob(place)):
        name = path.relative_to(folder).as_posix()
        for kind, signature in _SIGNATURES.items():
            if re.fullmatch(kind, name) and (content := _signed(path, signature)):
                found[name] = content
    for record in [name for name in found if name.endswith(".json") and name != "audit.json"]:
        stem = glob.escape(record.removesuffix(".json"))
        for path in (*folder.glob(f"{stem}.py"), *folder.glob(f"{stem}.*.png")):
            found[path.relative_to(folder).as_posix()] = path.read_bytes()
    if _signed(row := folder / "row.json", _EXPORTED["row.json"]):
        for name, signature in _EXPORTED.items():
            # An export wrote its row last, so a newer file is the user's.
            content = _signed(folder / name, signature)
            if content and (folder / name).stat().st_mtime <= row.stat().st_mtime:
                found[name] = content
    if any(folder.glob("store/boards/*/board.json")) or _signed(folder / "last.json", _LAST):
        names = ["last.json", "mlflow.db", "mlflow.lock", "mlflow-server.log", "mlflow-artifacts"]
        found |= dict.fromkeys([*names, *(one.name for one in folder.glob("mlflow-damaged-*"))])
    return found


def _signed(path: Path, signature: str) -> bytes | None:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_BYTES:
        return None
    content = path.read_bytes()
    return content if re.search(signature.encode(), content, re.DOTALL) else None
