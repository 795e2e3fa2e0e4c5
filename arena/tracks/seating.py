"""What the tracks share whose attacker sits in the server's place while a model is trained."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from arena.api.attack import Attack
from arena.api.defense import Defense, overrides, shapes_training, training_parts
from arena.api.model import SplitModel, evaluating
from arena.api.servers import ServerView, Turn
from arena.engine.stages.graph import Graph, Setting
from arena.engine.stages.stage import Workbench
from arena.engine.stages.training import Train, fit_normalisation
from arena.errors import require
from arena.plugins.entrants import Entrant
from arena.scoring.answers import checked_images, still_improving
from arena.seeding import stream, stream_seed
from arena.store.sheets import Note, Sheet
from arena.tracks.activations.sheet import FLAGS, describe, scores_of
from arena.tracks.activations.stages import Attacked, Guess, Reconstruct, Reconstructions
from arena.tracks.track import Track, require_no_preparation
from arena.training.deployment import Sender, in_batches
from arena.training.federated import Federation
from arena.training.recipe import defense_context
from arena.training.server import Server


class Seat(Server):
    """A server with an attack beside it, which has random numbers of its own."""

    def __init__(self, federation: Federation, attack: Any, train: Train, bench: Workbench) -> None:
        super().__init__(federation.server.model, federation.recipe)
        self.attack, self.seed = attack, train.seed
        self.spare, senders = _spare(train, federation, bench)
        self.clone = Sender(self.spare.client.requires_grad_(), senders)

    def view(self, common: ServerView) -> ServerView:
        raise NotImplementedError

    @contextmanager
    def attacking(self, turn: Turn) -> Iterator[Turn]:
        with stream(self.seed, "attacker", turn.client, turn.progress):
            yield replace(turn, z=turn.z.detach().clone(), y=turn.y.clone())

    def state(self) -> Any:
        return [vars(self.attack), self.clone, [vars(part) for part in self.clone.parts]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Seated(Reconstruct):
    """The seeded training once more, with the attack inside it. No step is kept."""

    seat: ClassVar[type[Seat]]

    def training(self, bench: Workbench) -> Train:
        return self.release.train

    def run(self, bench: Workbench) -> tuple[Attacked, Reconstructions]:
        train, victims = self.training(bench), self.release.victims(bench)
        auxiliary, attack = bench.images("auxiliary"), copy.deepcopy(self.attack)
        with stream(self.seed, train.name):
            federation = train.federation(bench)
            model, hooks = federation.clients[0].model, federation.clients[0].hooks
            with stream(self.seed, "attacker"):
                seat = self.seat(federation, attack, train, bench)
                common = ServerView(
                    activations=torch.zeros(0, *model.cut_shape, device=bench.ctx.device),
                    labels=victims.labels[:0],
                    auxiliary=auxiliary.floats(),
                    auxiliary_labels=auxiliary.labels.clone(),
                    classes=bench.splits.classes(),
                    clone=seat.clone,
                )
                seat.attack.begin(seat.view(common), bench.ctx)
            federation.server = seat
            train.play(federation, bench)
        with torch.no_grad(), evaluating(model):
            sent = in_batches(lambda x: hooks.release(model.client(x), x, True), victims.floats())
        view = seat.view(replace(common, activations=sent, labels=victims.labels.clone()))
        images = checked_images(attack.run(view, bench.ctx), tuple(victims.pixels.shape), attack)
        flags = ["unconverged"] * still_improving(bench.ctx.curves.get("objective", []))
        flags += ["bypassed"] * (train is not self.release.train)
        return Attacked(flags), Reconstructions(
            reconstructions=images, rehearsed=images[:0], loops={}
        )


def _spare(
    train: Train, federation: Federation, bench: Workbench
) -> tuple[SplitModel, list[Defense]]:
    """The architecture and defense, with their fixed secrets, and none of the client's weights."""
    data, classes, device = bench.images("auxiliary"), bench.splits.classes(), bench.ctx.device
    parts = training_parts(train.phase.defense)
    model, hooks = train.blueprint.build(parts, data, classes, device)
    other = replace(train.blueprint, seed=stream_seed("clone", train.seed))
    weights = dict(other.build(parts, data, classes, device)[0].named_parameters())
    model.load_state_dict(weights, strict=False)
    fit_normalisation(model, data)
    senders = []
    for own, hers in zip(hooks.parts, federation.clients[0].hooks.parts, strict=True):
        if own.in_training and overrides(own, "release"):
            own.setup(defense_context(model, data, classes, device))
            keys = {name: key for name, key in vars(hers).items() if isinstance(key, Tensor)}
            vars(own).update({name: key.detach().clone() for name, key in keys.items()})
            senders.append(own)
    return model, senders


class SeatedTrack(Track):
    title: ClassVar[str]
    about: ClassVar[str]
    contract: ClassVar[type]
    """The class that its attacks extend."""

    def sheet(self, setting: Setting) -> Sheet:
        sheet = describe(self.name, setting.scores, setting.protocol.activations.rank_by, 0)
        budget = Note("These attacks get no doublings, so any entry may leak more than shown.")
        notes = [*sheet.notes[:-1], budget]
        return replace(sheet, title=self.title, about=self.about, notes=notes, flags=FLAGS)

    def check(self, setting: Setting, attacks: Sequence[Entrant[Attack]]) -> None:
        for attack in attacks:
            require_no_preparation(attack)
            require(
                isinstance(attack.plugin, self.contract),
                f"{attack.label} takes a {self.views[0].__name__}, so it must subclass "
                f"arena.{self.contract.__name__}",
            )

    def bypasses(self, part: Defense) -> bool:
        comes_late = overrides(part, "release") and not part.in_training
        return comes_late and not (shapes_training(part) or overrides(part, "plan"))

    def attempt(self, graph: Graph, kind: type[Seated], attack: Entrant[Attack]) -> dict[str, Any]:
        """The fields of the stage that measures it. What is bypassed does not play at all."""
        section, scores = graph.setting.protocol.activations, scores_of(graph.setting.scores)
        acting = graph.keeping(lambda part: not self.bypasses(part))
        return {
            "attempt": graph.add(
                kind,
                f"{attack.label} against {graph.defense.label}",
                release=acting.release(),
                attack=attack.plugin,
                view=self.views[0],
                held_out=0,
            ),
            "controls": graph.add(
                Guess, "score the guesses", 0, scores=scores, victim_count=section.images
            ),
            "ranks_by": section.rank_by,
        }
