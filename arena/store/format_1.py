"""Reading format 1, which had no roster: each match described its two entries itself."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from arena.hashing import digest
from arena.store.records import BoardInfo, Entry, Match, Role, info_from

_ROLES: tuple[Role, ...] = ("defense", "attack")
_SHEETS = Path(__file__).with_name("format_1_sheets.json")
_UNCHANGED = ("track", "seed", "epoch", "status", "error", "scores", "flags", "seconds", "played")


def is_old_match(value: dict[str, Any]) -> bool:
    return "defense_version" in value


def upgraded_info(value: dict[str, Any]) -> BoardInfo:
    """Add what that release knew of its two tracks."""
    rest = dict(value)
    evaluator = json.dumps(rest.pop("evaluator").replace("{", "{{").replace("}", "}}"))[1:-1]
    sheets = json.loads(_SHEETS.read_text(encoding="utf-8").replace("EVALUATOR", evaluator))
    from_python = "passed from Python" in value["protocol"]["data"]["name"]
    return info_from(rest | {"sheets": sheets, "from_python": from_python, "same_seeds": False})


def upgraded_matches(values: Iterable[dict[str, Any]]) -> tuple[list[Entry], list[Match]]:
    """The entries are those that the release showed, under the names that it gave them."""

    def slot(old: dict[str, Any]) -> str:
        return digest(old["defense_version"], old["attack_version"], old["seed"], old["epoch"])

    ordered = sorted(values, key=lambda old: (old["played"], slot(old)))
    named = {(role, old[role]): old[f"{role}_version"] for old in ordered for role in _ROLES}
    live = set(named.values())
    kept = [old for old in ordered if old["status"] != "dropped"]
    entries = {
        old[f"{role}_version"]: _entry(role, old)
        for old in kept
        if {old["defense_version"], old["attack_version"]} <= live
        for role in _ROLES
    }
    return list(entries.values()), list(map(_match, kept))


def _entry(role: Role, old: dict[str, Any]) -> Entry:
    return Entry(
        role=role,
        version=old[f"{role}_version"],
        label=old[role],
        family=old["defense_family"] if role == "defense" else old[role].partition("(")[0],
        parameters={
            key.removeprefix(f"{role}."): value
            for key, value in old["parameters"].items()
            if key.startswith(f"{role}.")
        },
        spec=old[role],
        played=old["played"],
    )


def _match(old: dict[str, Any]) -> Match:
    return Match(
        defense=old["defense_version"],
        attack=old["attack_version"],
        guarantee=old.get("guarantee"),
        stages=old["stages"],
        attack_stages=old["stages"][:1],
        **{key: old[key] for key in _UNCHANGED},
    )


def upgraded_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """It held only the running loop."""
    return {str(checkpoint.pop("loop")): checkpoint} if "loop" in checkpoint else checkpoint
