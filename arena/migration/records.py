"""Turning the JSON of older records into today's. Today's passes through unchanged.

That covers store formats 1 and 2, the tags of MLflow's runs, and reference records of format 1.
"""

import ast
import functools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from arena.hashing import digest
from arena.plugins.literals import UNREADABLE, is_plain, nested_as, value_in
from arena.plugins.ranges import WORD, Tune

Json = dict[str, Any]
_ROLES = ("defense", "attack")
# The keys that earlier formats lacked, with the values that its boards were played under.
_LATER_KEYS: Json = {
    "data": {"folders": "auto", "validation": 0},
    "training": {"min_steps": 0, "schedule": "steps", "precision": "float32", "fused": False},
    "activations": {"victims": "private", "doublings": 0, "rank_by": "mse"},
    "classes": {"people": False},
    "forged": {"honest_runs": 5},
}


def upgraded_board(board: Json) -> Json:
    if "tracks" in board:
        return board
    protocol = board["protocol"]
    if "evaluator" in board:  # Format 1 did not describe its two tracks.
        evaluator = json.dumps(board["evaluator"].replace("{", "{{").replace("}", "}}"))[1:-1]
        board = board | {
            "sheets": json.loads(_text("format_1_tracks.json").replace("EVALUATOR", evaluator)),
            "from_python": "passed from Python" in protocol["data"]["name"],
        }
    later = {key: values | protocol.get(key, {}) for key, values in _LATER_KEYS.items()}
    return board | {
        "tracks": board["sheets"],
        "protocol": protocol | later,
        "majority": board.get("majority") or 1 / max(2, len(board["class_names"])),
        "epochs": board.get("epochs") or protocol["training"]["epochs"],
        "plugin_files": board.get("plugin_files") or board["plugins"],
        "fingerprint": board.get("fingerprint") or None,
    }


def upgraded(entries: Iterable[Json], matches: Iterable[Json]) -> tuple[list[Json], list[Json]]:
    """A board's entries and matches. Of two records of one, the newer comes last."""
    matches = list(matches)
    first = sorted((m for m in matches if "defense_version" in m), key=_order_in_format_1)
    kept = [match for match in first if match["status"] != "dropped"]
    # Format 1 had no entries: each match described its own, and the last under a label counted.
    live = {(role, m[role]): m[f"{role}_version"] for m in first for role in _ROLES}.values()
    shown = [m for m in kept if m["defense_version"] in live and m["attack_version"] in live]
    described = [_entry_in(match, role) for match in shown for role in _ROLES]
    pointing = [
        m | {role: m[f"{role}_version"] for role in _ROLES} | {"attack_stages": m["stages"][:1]}
        for m in kept
    ]
    return (
        [_typed(entry) for entry in (*described, *entries)],
        [*pointing, *(match for match in matches if "defense_version" not in match)],
    )


def in_tags(
    tags: Mapping[str, str], parameters: Mapping[str, str]
) -> tuple[list[Json], list[Json]]:
    """The entries and the match of an MLflow run that an earlier release logged."""
    entries = [json.loads(tags[f"arena.{role}"]) for role in _ROLES if f"arena.{role}" in tags]
    match = tags.get("arena.record") or tags.get("arena.match")
    whole = [entry | {"parameters": _under(entry["role"], parameters)} for entry in entries]
    return whole, [json.loads(match)] if match else []


def upgraded_record(record: Any) -> Any:
    """A reference record. One that is not of format 1 is left for the schema to judge."""
    with suppress(KeyError, TypeError, AttributeError):
        if record["format"] == 1:
            return record | {
                "format": 2,
                "entry": _typed(record["entry"]),
                "opponents": list(map(_typed, record["opponents"])),
                "runs": [run | {"matches": _matches_in(run)} for run in record["runs"]],
            }
    return record


def _matches_in(run: Json) -> list[Json]:
    common = {"track": run["track"], "defense": run["defense"], "status": "done"}
    searches = dict(enumerate(run["searches"]))
    return [
        one
        | common
        | {"scores": run["shared"] | one["scores"], "search": searches.get(one["seed"])}
        for one in run["results"]
    ]


def _order_in_format_1(match: Json) -> tuple[float, str]:
    slot = digest(match["defense_version"], match["attack_version"], match["seed"], match["epoch"])
    return match["played"], slot


def _entry_in(match: Json, role: str) -> Json:
    return {
        "role": role,
        "version": match[f"{role}_version"],
        "label": match[role],
        "family": match["defense_family"] if role == "defense" else match[role].partition("(")[0],
        "parameters": _under(role, match["parameters"]),
        "spec": match[role],
        "code": {},
        "played": match["played"],
    }


def _typed(entry: Json) -> Json:
    """Parameters were text, and a built-in was known by the hash of its source."""
    if "parts" in entry:
        return entry
    role, family, built_ins = entry["role"], entry["family"], json.loads(_text("built_ins.json"))
    is_sum = role == "defense" and f"defense {family}" not in entry["code"]
    names, parts = family.split("+") if is_sum else [family], []
    for name in names:
        texts = _under(name, entry["parameters"]) if len(names) > 1 else entry["parameters"]
        parts.append(_part(name, texts, entry["spec"]))
    code = entry["code"]
    if not code and all(f"{role} {name}" in built_ins for name in names):
        # Format 1 kept no hashes, but they went into the entry's version.
        known = {f"{role} {name}": built_ins[f"{role} {name}"] for name in names}
        states = [digest(*known[f"{role} {one['name']}"], one["parameters"]) for one in parts]
        if digest(names, states) == entry["version"]:
            code = {name: source for name, (_, source) in known.items()}
    first = {name: "version 1" for name, own in code.items() if own in built_ins.get(name, ())}
    return entry | {"parts": parts, "code": code | first}


def _part(name: str, texts: Mapping[str, str], spec: str | None) -> Json:
    values: Json = dict(texts)
    tuned: Json = {key: [] for key, text in texts.items() if text == WORD}
    for key, text in texts.items():
        with suppress(*UNREADABLE):
            value = value_in(ast.parse(text, mode="eval").body)
            if isinstance(value, Tune):
                tuned[key] = list(value.ends)
            elif is_plain(value):
                values[key] = nested_as(list, value)
    given = None if spec is None else sorted(texts.keys() & re.findall(r"(\w+)=", spec))
    return {"name": name, "parameters": values, "tuned": tuned, "given": given}


def _under(word: str, texts: Mapping[str, str]) -> dict[str, str]:
    prefix = f"{word}."
    return {key[len(prefix) :]: text for key, text in texts.items() if key.startswith(prefix)}


@functools.cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
