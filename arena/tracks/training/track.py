"""The training track."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from arena.api.defense import Defense, training_parts
from arena.engine.protocol.schema import Protocol
from arena.engine.stages.graph import Graph, ResolvedProtocol
from arena.engine.stages.release import SendingTrained
from arena.store.tracks import Column, TrackInfo
from arena.tracks.activations.track import ActivationTrack
from arena.tracks.track import comes_late
from arena.tracks.training.stages import Screen, Traffic
from arena.tracks.watched.track import WatchedTrack

_REPEATS = Column(
    name="repeats",
    heading="Repeats",
    meaning="How many epochs' messages of each image the server matched and combined.",
    digits=0,
    shown="if_known",
)


class TrainingTrack(ActivationTrack):
    """The attacks on activations play here too, against what crossed the cut in training."""

    name = "training"

    def is_played(self, protocol: Protocol) -> bool:
        return protocol.activations.epochs != []

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        in_use = super().track_info(resolved)
        return replace(
            in_use,
            title="Leakage in training",
            question="in training",
            needs_training=True,
            about="A curious server knows the client's weights and its defense, and has similar "
            "images of its own. It rebuilds the private images from what it received while they "
            "trained, and the worst moment counts.",
            columns=[*in_use.columns, _REPEATS],
            includes=[WatchedTrack.name],
        )

    def rules(self, resolved: ResolvedProtocol) -> dict[str, Any]:
        return {}

    def bypasses(self, part: Defense) -> bool:
        return super().bypasses(part) or comes_late(part)

    def sendings(self, graph: Graph) -> Iterator[tuple[int | None, SendingTrained[Any, Any]]]:
        section, train = graph.resolved.protocol.activations, graph.train()
        last = graph.resolved.protocol.training.epochs
        # A trained client can resist the screen's linear decoder and still leak most to an attack.
        usual = [None, last] if last > 1 else [last]
        for epoch in sorted(set(section.epochs)) if section.epochs else usual:
            name = f"{graph.defense.label} in " + (f"epoch {epoch}" if epoch else "early training")
            common: dict[str, Any] = {"train": train, "victim_count": section.images}
            own = train.phase.epochs if epoch == last and not section.epochs else epoch
            screen = graph.add(Screen, f"find the worst moment of {name}", epoch=own, **common)
            parts = training_parts(train.phase.defense)
            yield epoch, graph.add(Traffic, f"replay {name}", screen=screen, parts=parts, **common)
