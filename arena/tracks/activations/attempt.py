"""Running an attack on activations, so that no secret and no disguise can pass for privacy."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from arena.api.attack import Attack
from arena.api.context import Context, Loops, begin_attempt
from arena.api.defense import overrides
from arena.api.images import Images
from arena.api.views import ActivationView
from arena.scores.aligned_mse import AlignedMse
from arena.scores.mse import Mse
from arena.scoring.answers import checked_images, still_improving
from arena.scoring.reconstructions import measure
from arena.seeding import random_state, set_random_state, stream
from arena.tracks.unmasking import PROBES, unmasked
from arena.training.deployment import Sender, Wire, in_batches
from arena.training.interception import Intercepted, could_have_sent, intercept

SECRET_GAINS = ((Mse(), 1.1), (AlignedMse(), 1.25))
NOISIER = 1.2


@dataclass(frozen=True)
class Answer:
    reconstructions: Tensor
    rehearsed: Tensor
    """The reconstructions of the attacker's own held-out images."""
    flags: list[str]
    curves: dict[str, list[float]]


def best_answer(answers: Sequence[Answer], victims: Images, ctx: Context) -> Answer:
    """Choose by the aligned error, or at its floor by the plain one, and keep that run's curves."""

    def errors(answer: Answer) -> list[float]:
        found, originals = answer.reconstructions.to(ctx.device), victims.floats()
        return [measure(score, found, originals).summary for score in (AlignedMse(), Mse())]

    best = min(answers, key=errors) if len(answers) > 1 else answers[0]
    ctx.curves = best.curves
    return best


@torch.no_grad()
def _is_noisier(own: Sender, victims_copy: Callable[[], Sender], images: Tensor) -> bool:
    """A decoder that learnt on more noise than the victim sends would blur clean messages."""

    def noise(send: Sender) -> float:
        with stream("noise"):
            first, second = (send(images[:PROBES]) for _ in range(2))
        return float((first - second).norm() / first.norm().clamp_min(1e-12))

    return (own_noise := noise(own)) > 0 and own_noise > NOISIER * noise(victims_copy())


@dataclass(frozen=True, kw_only=True)
class Attempt:
    attack: Attack
    auxiliary: Images
    victims: Images
    ctx: Context
    held_out: Images | None = None
    """Images of the attacker's that the attack is not given, but is asked to reconstruct."""
    earlier: Loops = field(default_factory=dict)
    """The state in which its loops ended at half this budget, from which they go on."""
    adapt_view: Callable[[ActivationView], object] = lambda view: view
    reads_messages: bool = True
    """False for an attack that can use only what has the shape of the client's activations."""

    def run(
        self, intercepted: Intercepted, own_copy: Sender, victims_copy: Callable[[], Sender]
    ) -> Answer:
        """Attack through the attacker's `own_copy` of the client and the defense.

        A message that the server restores is also attacked as it was sent: restoring may lose
        something, and packing may hide the layout. A defense with a disguise is also attacked
        without it. The best result stands.
        """
        originals, victims_copy = self.victims.floats(), cache(victims_copy)
        draws = random_state()
        answers = [self._attack("", intercepted, own_copy, victims_copy)]
        if self.reads_messages and any(overrides(p, "server_restore") for p in own_copy.parts):
            wire = Wire(victims_copy())
            sent = intercept(wire, originals)
            answers.append(self._attack("wire ", sent, Wire(own_copy), lambda: wire))
        images = self.auxiliary[:PROBES].floats()
        with unmasked(own_copy, images) as disguised:
            if disguised:
                with unmasked(victim := victims_copy(), images):
                    sent = intercept(victim, originals)
                    set_random_state(draws)
                    plain = self._attack("plain ", sent, own_copy, victims_copy)
                secret = "secret" in answers[0].flags and "secret" not in plain.flags
                flags = [*plain.flags, *["secret"] * secret, "bypassed"]
                answers.append(replace(plain, flags=flags))
        return best_answer(answers, self.victims, self.ctx)

    def _attack(
        self,
        form: str,
        intercepted: Intercepted,
        own_copy: Sender,
        victims_copy: Callable[[], Sender],
    ) -> Answer:
        """Attack, and find out whether the defense rests on a secret.

        If the own copy could not have sent what was seen, even under the same noise, the defense
        keeps a secret, such as a permutation. The attack then also gets the images as its own copy
        encodes them. Where it does better on those, or its own copy is the noisier, it runs again
        through the victim's copy. If it then does better, that result counts, flagged `secret`.
        """
        originals = self.victims.floats()
        sent = [intercepted["activations"].to(self.ctx.device)]
        if not could_have_sent(own_copy, intercepted, originals):
            with torch.no_grad():
                sent.append(in_batches(own_copy, originals))
        draws = random_state()
        rehearsed, guesses, *from_own = self._invert(f"{form}own", own_copy, sent)

        def better(images: Tensor) -> bool:
            # The aligned error counts too, since a random mirror would dominate the plain one.
            return any(
                gain * measure(score, images, originals).summary
                < measure(score, guesses, originals).summary
                for score, gain in SECRET_GAINS
            )

        flags = []
        if any(map(better, from_own)) or (
            from_own and _is_noisier(own_copy, victims_copy, originals)
        ):
            first_curves, victim = self.ctx.curves, victims_copy()
            # A secret that no seed of ours decides, or that differs between devices, cannot be
            # drawn again. The new copy is as good a victim, so it sends the images itself.
            if not could_have_sent(victim, intercepted, originals):
                sent[0] = intercept(victim, originals)["activations"]
            set_random_state(draws)  # It then scores just as it would with no secret.
            informed_rehearsal, informed = self._invert(f"{form}informed", victim, sent[:1])
            if better(informed):
                rehearsed, guesses, flags = informed_rehearsal, informed, ["secret"]
            else:
                self.ctx.curves = first_curves
        if still_improving(self.ctx.curves.get("objective", [])):
            flags.append("unconverged")
        return Answer(guesses, rehearsed, flags, self.ctx.curves)

    def _invert(self, name: str, encode: Sender, sent: list[Tensor]) -> list[Tensor]:
        """The reconstructions of the held-out images, and then of each batch that was `sent`."""
        own = sent[0][:0]
        if self.held_out:
            with torch.no_grad(), stream("held out"):  # Every attack and budget meets this noise.
                own = in_batches(encode, self.held_out.floats())
        view = ActivationView(
            activations=torch.cat([*sent, own]),
            auxiliary=self.auxiliary.floats(),
            encode=encode,
            client=encode.client,
        )
        shape = (len(view.activations), *self.victims.shape)
        begin_attempt(self.ctx, name, self.earlier)
        answer = copy.deepcopy(self.attack).run(self.adapt_view(view), self.ctx)
        images = checked_images(answer, shape, self.attack).to(self.ctx.device)
        *guesses, rehearsed = images.split([*map(len, sent), len(own)])
        return [rehearsed, *guesses]
