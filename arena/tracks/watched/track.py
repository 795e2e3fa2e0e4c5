"""The watched track."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from arena.api.attack import Attack
from arena.api.defense import Defense, is_detector
from arena.api.servers import ServerView, Turn, Watcher, WatchView
from arena.engine.stages.graph import Graph, PlannedMatch
from arena.plugins.entrants import Entrant
from arena.tracks.activations.stages import Measure
from arena.tracks.servers import AttackingServer, ServerAttack, ServerTrack
from arena.training.server import Answer


class Watching(AttackingServer):
    """The watcher only ever gets a copy of the server, so it cannot touch the real one."""

    is_current = False

    def view(self, common: ServerView) -> WatchView:
        self.is_current = False
        return WatchView(**vars(common), server=self._logits)

    def _logits(self, z: Tensor) -> Tensor:
        if not self.is_current:
            for name in ("server", "neck", "classifier"):
                weights = self.model.get_submodule(name).state_dict()
                self.spare.get_submodule(name).eval().requires_grad_(False).load_state_dict(weights)
            self.is_current = True
        return self.spare.finish(z)[1]

    def turn(self, turn: Turn) -> Answer:
        self.is_current = False
        with self.attacking(turn) as seen:
            self.attack.watch(seen)
        return super().turn(turn)


@dataclass(frozen=True, eq=False, kw_only=True)
class Watch(ServerAttack):
    name = "Watch"
    attacker = Watching


class WatchedTrack(ServerTrack):
    name, views, contract = "watched", (WatchView,), Watcher
    default_attack = "pcat"
    title = "Reconstructing images by watching the training"
    about = (
        "An honest server studies what it is sent during training, and has similar "
        "labelled images. It never gets the client's weights, and rebuilds each private "
        "image from what the trained client sends."
    )

    def bypasses(self, part: Defense) -> bool:
        return is_detector(part) or super().bypasses(part)

    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterator[PlannedMatch]:
        for attack in attacks:
            name = f"score {attack.label} against {graph.defense.label}"
            stage = graph.add(Measure, name, **self.attempt(graph, Watch, attack))
            yield PlannedMatch(attack=attack, stage=stage)
