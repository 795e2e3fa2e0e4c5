"""The forged track."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import overrides, parts
from arena.api.servers import Forger, ForgeView
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol
from arena.plugins.entrants import Entrant
from arena.store.tracks import Column, Note, TrackInfo
from arena.tracks.activations.stages import Measure
from arena.tracks.forged.stages import Forge, MeasureAlarms
from arena.tracks.servers import ServerTrack
from arena.tracks.watched.track import WatchedTrack

FIRST_HONEST_SEED = 1_000_000
_ALARMS = [
    Column(
        name="caught",
        heading="Caught",
        meaning="The share of attacks that raised the alarm.",
        private="higher",
    ),
    Column(
        name="alarm_step",
        heading="Alarm step",
        meaning="The server's step at which it sounded.",
        private="lower",
        digits=0,
    ),
    Column(
        name="mse_at_alarm",
        heading="MSE at alarm",
        meaning="The error of what had leaked by then.",
        private="higher",
        digits=4,
    ),
    Column(
        name="false_alarms",
        heading="False alarms",
        meaning="The share of honest trainings that it stopped.",
        private="lower",
    ),
]
_NOTES = [
    "A forger can also just watch, which raises no alarm, so the watchers' matches count here too.",
    "A forger does not train the task, so accuracy means little here. Each row shows the accuracy, "
    "and pays the price, of its honest training.",
    "A detector's alarm stops the training, and its row scores what had leaked by then. Caught is "
    "the share of its matches with forgers, and the alarm's step and MSE are means over those "
    "caught. False alarms are counted on honest trainings with other seeds.",
]


class ForgedTrack(ServerTrack):
    name, views, contract = "forged", (ForgeView,), Forger
    requires = (WatchedTrack,)
    title = "Reconstructing images by forging the gradients"
    about = (
        "The server ignores the task, and returns gradients that steer the client into "
        "sending what it can decode. It never gets the client's weights, and only a "
        "detector on the client can stop it."
    )

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        track_info = super().track_info(resolved)
        alarms = [replace(column, shown="if_known", pooled=True) for column in _ALARMS]
        notes = [*map(Note, _NOTES), *track_info.notes]
        columns = [*track_info.columns, *alarms]
        return replace(track_info, columns=columns, notes=notes, includes=[WatchedTrack.name])

    def rules(self, resolved: ResolvedProtocol) -> dict[str, Any]:
        return resolved.protocol.forged.model_dump()

    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterator[PlannedMatch]:
        detects = any(overrides(part, "judge_gradient") for part in parts(graph.defense.plugin))
        runs = graph.resolved.protocol.forged.honest_runs * detects
        seeds = range(FIRST_HONEST_SEED, FIRST_HONEST_SEED + runs)
        honest = [replace(graph, seed=seed).train() for seed in seeds]
        for attack in attacks:
            name = f"score {attack.label} against {graph.defense.label}"
            fields = self.attempt(graph, Forge, attack)
            if detects:
                stage: Measure = graph.add(MeasureAlarms, name, honest=honest, **fields)
            else:
                stage = graph.add(Measure, name, **fields)
            yield PlannedMatch(attack=attack, stage=stage)
