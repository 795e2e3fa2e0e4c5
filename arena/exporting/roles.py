"""The images on which an entrant may train a model of her own, or choose its settings."""

from typing import Any

from arena.data.splits import Splits

OPEN_ROLES = ("private", "source", "validation")
"""No other role may ever leave, since the others test the model or belong to the attacker."""


def open_roles(splits: Splits) -> dict[str, dict[str, Any]]:
    """Return the `images`, as N×C×H×W bytes, and the `labels` of each that the board has."""
    return {
        role: {"images": own.pixels.numpy().copy(), "labels": own.labels.numpy().copy()}
        for role, own in splits.roles.items()
        if role in OPEN_ROLES and len(own)
    }
