"""What the tracks share whose attacker sits in the server's place while a model is trained."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from arena.api.attack import Attack
from arena.api.context import begin_attempt
from arena.api.defense import Defense, training_parts
from arena.api.images import Images
from arena.api.model import SplitModel, evaluating
from arena.api.servers import ServerView, Turn
from arena.engine.stages.graph import Graph, ResolvedProtocol
from arena.engine.stages.stage import StageInputs
from arena.engine.stages.training import Train, fit_normalisation
from arena.errors import require
from arena.plugins.entrants import Entrant
from arena.scoring.answers import checked_images, still_improving
from arena.seeding import stream, stream_seed
from arena.store.tracks import Note, TrackInfo
from arena.tracks.activations.attempt import Answer, best_answer
from arena.tracks.activations.stages import Attacked, Reconstruct, Reconstructions
from arena.tracks.activations.track import guesses
from arena.tracks.activations.track_info import describe
from arena.tracks.secrets import Secrets
from arena.tracks.track import Track, comes_late, require_no_preparation
from arena.tracks.unmasking import PROBES, unmasked
from arena.training.deployment import Sender, in_batches
from arena.training.federated import Federation
from arena.training.recipe import defense_context
from arena.training.server import Server


class AttackingServer(Server):
    """A server with an attack beside it, which has random numbers of its own."""

    def __init__(
        self, federation: Federation, attack: Any, train: Train, inputs: StageInputs
    ) -> None:
        super().__init__(federation.server.model, federation.server.precision)
        self.attack, self.seed = attack, train.seed
        self.spare, senders, self.secrets = _spare(train, federation, inputs)
        self.clone = Sender(self.spare.client.requires_grad_(), senders)

    def view(self, common: ServerView) -> ServerView:
        raise NotImplementedError

    @contextmanager
    def attacking(self, turn: Turn) -> Iterator[Turn]:
        if turn.client == 0:
            self.secrets.learn()
        with stream(self.seed, "attacker", turn.client, turn.progress):
            yield replace(turn, z=turn.z.detach().clone(), y=turn.y.clone())

    def state(self) -> Any:
        return [vars(self.attack), self.clone, [vars(part) for part in self.clone.parts]]


@dataclass(frozen=True, eq=False, kw_only=True)
class ServerAttack(Reconstruct):
    """It repeats the seeded training with the attack inside it, and keeps no step.

    A GPU or another machine rounds differently, so the attack meets this training's own client.
    """

    attacker: ClassVar[type[AttackingServer]]

    def training(self, inputs: StageInputs) -> Train:
        return self.release.train

    def victims(self, inputs: StageInputs) -> Images:
        return inputs.splits["private"][: self.release.victim_count].to(inputs.ctx.device)

    def run(self, inputs: StageInputs) -> tuple[Attacked, Reconstructions]:
        """If the defense has a disguise, the whole training is also played without it."""
        best, clone = self._play(inputs, disguised=True)
        with unmasked(clone, inputs.images("auxiliary")[:PROBES].floats()) as has_disguise:
            if has_disguise:
                begin_attempt(inputs.ctx, "plain ", {})
                answers = [best, self._play(inputs, disguised=False)[0]]
                best = best_answer(answers, self.victims(inputs), inputs.ctx)
        return Attacked(best.flags), Reconstructions(
            reconstructions=best.reconstructions, rehearsed=best.rehearsed, loops={}
        )

    def _play(self, inputs: StageInputs, disguised: bool) -> tuple[Answer, Sender]:
        train, victims = self.training(inputs), self.victims(inputs)
        auxiliary, attack = inputs.images("auxiliary"), copy.deepcopy(self.attack)
        inputs.ctx.precision = self.release.train.precision_used(inputs)
        with ExitStack() as stack:
            with stream(self.seed, train.name):
                federation = train.federation(inputs)
                with stream(self.seed, "attacker"):
                    attacker = self.attacker(federation, attack, train, inputs)
                    for sender in () if disguised else (attacker.clone, *_rerouted(federation)):
                        stack.enter_context(unmasked(sender, auxiliary[:PROBES].floats()))
                    model, hooks = federation.clients[0].model, federation.clients[0].hooks
                    common = ServerView(
                        activations=torch.zeros(0, *model.cut_shape, device=inputs.ctx.device),
                        labels=victims.labels[:0],
                        auxiliary=auxiliary.floats(),
                        auxiliary_labels=auxiliary.labels.clone(),
                        classes=inputs.splits.classes(),
                        clone=attacker.clone,
                    )
                    attacker.attack.begin(attacker.view(common), inputs.ctx)
                federation.server = attacker
                train.play(federation, inputs)
            originals = victims.floats()
            with torch.no_grad(), evaluating(model):
                sent = in_batches(lambda x: hooks.release(model.client(x), x, True), originals)
            attacker.secrets.learn()
            view = attacker.view(replace(common, activations=sent, labels=victims.labels.clone()))
            images = checked_images(attack.run(view, inputs.ctx), tuple(originals.shape), attack)
        flags = ["unconverged"] * still_improving(inputs.ctx.curves.get("objective", []))
        flags += ["bypassed"] * (train is not self.release.train or not disguised)
        return Answer(images, images[:0], flags, inputs.ctx.curves), attacker.clone


def _rerouted(federation: Federation) -> Iterator[Sender]:
    """Have each client send through a `Sender`, since only there can a disguise be taken off."""
    for client in federation.clients:
        parts = [part for part in client.hooks.having("release") if part.in_training]
        sender = Sender(client.model.client, parts)
        if parts:
            vars(client.hooks)["release"] = lambda z, x, training, send=sender: send(x)
        yield sender


def _spare(
    train: Train, federation: Federation, inputs: StageInputs
) -> tuple[SplitModel, list[Defense], Secrets]:
    """Rebuild the model and the defense with their fixed secrets, but with other weights."""
    data, classes, device = inputs.images("auxiliary"), inputs.splits.classes(), inputs.ctx.device
    parts = training_parts(train.phase.defense)
    model, hooks = train.blueprint.build(parts, data, classes, device)
    other = train.blueprint.with_other_weights(stream_seed("clone", train.seed))
    weights = dict(other.build(parts, data, classes, device)[0].named_parameters())
    model.load_state_dict(weights, strict=False)
    fit_normalisation(model, data)
    senders = [part for part in hooks.having("release") if part.in_training]
    for part in senders:
        part.setup(defense_context(model, data, classes, device))
    victim = federation.clients[0]
    secrets = Secrets(victim.model, victim.hooks, model, hooks, device)
    secrets.learn()
    return model, senders, secrets


class ServerTrack(Track):
    title: ClassVar[str]
    about: ClassVar[str]
    contract: ClassVar[type]
    """The class that its attacks extend."""

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        track_info = describe(self.name, resolved.scores, resolved.protocol.activations.rank_by, 0)
        budget = Note("These attacks get no doublings, so any entry may leak more than shown.")
        notes = [*track_info.notes[:-1], budget]
        return replace(
            track_info,
            title=self.title,
            about=self.about,
            notes=notes,
            question=self.name,
            needs_training=True,
        )

    def check(self, resolved: ResolvedProtocol, attacks: Sequence[Entrant[Attack]]) -> None:
        for attack in attacks:
            require_no_preparation(attack)
            require(
                isinstance(attack.plugin, self.contract),
                f"{attack.label} takes a {self.views[0].__name__}, so it must subclass "
                f"arena.{self.contract.__name__}",
            )

    def bypasses(self, part: Defense) -> bool:
        return comes_late(part)

    def attempt(
        self, graph: Graph, kind: type[ServerAttack], attack: Entrant[Attack]
    ) -> dict[str, Any]:
        """Return the fields of the stage that scores the attack, without any bypassed part."""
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
            "controls": guesses(graph, "private"),
            "ranks_by": graph.resolved.protocol.activations.rank_by,
        }
