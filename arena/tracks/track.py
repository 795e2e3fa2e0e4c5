"""What the engine asks of a track."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from arena.api.attack import Attack
from arena.api.defense import Defense, is_detector, overrides, shapes_training
from arena.api.score import Score
from arena.engine.protocol.schema import Protocol
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol
from arena.errors import require
from arena.plugins.entrants import Entrant
from arena.store.tracks import TrackInfo


class Track:
    name: ClassVar[str]
    views: ClassVar[Sequence[type]]
    """An attack whose `run` takes one of these plays here."""
    default_attack: ClassVar[str | None] = None
    """It plays if another track requires this one, and none of its attacks is listed."""
    requires: ClassVar[Sequence["type[Track]"]] = ()
    """These tracks are played whenever this one is."""

    def is_played(self, protocol: Protocol) -> bool:
        return True

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        """Its scores, controls, flags and pictures, for the boards."""
        raise NotImplementedError

    def rules(self, resolved: ResolvedProtocol) -> dict[str, Any]:
        """The resolved values that decide its scores, as JSON. They go into a board's id."""
        return {}

    def check(self, resolved: ResolvedProtocol, attacks: Sequence[Entrant[Attack]]) -> None:
        """Refuse attacks that this protocol cannot serve."""

    def bypasses(self, part: Defense) -> bool:
        """Whether this part of a defense can do nothing against its attacker."""
        return is_detector(part)

    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterable[PlannedMatch]:
        """The matches of one defense and seed, given only what `graph.values` tells."""
        raise NotImplementedError

    def guide(self, resolved: ResolvedProtocol) -> tuple[Attack, Score]:
        """Return the short attack and the score by which a search compares settings."""
        raise NotImplementedError


def comes_late(part: Defense) -> bool:
    """Tell whether this part of a defense does nothing until training has ended."""
    acts_early = shapes_training(part) or overrides(part, "plan")
    return overrides(part, "release") and not acts_early


def require_public_images(resolved: ResolvedProtocol, attack: Entrant[Attack]) -> None:
    require(
        resolved.splits.has("public"),
        f"{attack.label} needs public images of other classes, and this protocol has none. "
        "Set classes.private or classes.public_data, or use the grand preset",
    )


def require_no_preparation(attack: Entrant[Attack]) -> None:
    require(
        not attack.plugin.needs(),
        f"{attack.label}: a Preparation sees the whole model, so needs() takes a ClassView",
    )
