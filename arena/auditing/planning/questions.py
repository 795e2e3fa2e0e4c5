"""The stages that ask whose image a message is, and what labels it has."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.attack import Attack
from arena.api.audit_views import AttributeView, LinkageView
from arena.api.context import begin_attempt
from arena.api.defense import overrides
from arena.api.images import Images
from arena.auditing.planning.release import GivenRelease
from arena.data.splits import Splits
from arena.engine.stages.stage import MatchScores, Stage, StageInputs
from arena.errors import StageError, location
from arena.seeding import generator, stream
from arena.training.deployment import Sender, Wire
from arena.training.interception import could_have_sent, intercept

MANY_LABELS, SHUFFLES = 20, 20_000


def altered(images: Tensor) -> Tensor:
    """Crop each image by 5 to 15% of its sides, relight it by up to a fifth, and add noise."""

    def uniform(low: float, high: float, count: int = 1) -> Tensor:
        return torch.empty(len(images), count, 1, 1).uniform_(low, high).to(images.device)

    kept = uniform(0.85, 0.95)[..., 0]
    shift = (1 - kept) * uniform(-1, 1, 2)[..., 0]
    warps = torch.cat([kept * torch.eye(2, device=images.device), shift], 2)
    places = F.affine_grid(warps, list(images.shape), align_corners=False)
    cropped = F.grid_sample(images, places, padding_mode="border", align_corners=False)
    relit = (cropped - 0.5) * uniform(0.8, 1.2) + 0.5 + uniform(-0.05, 0.05)
    return (relit + 0.01 * torch.randn_like(relit)).clamp(0, 1)


def labels_name_people(splits: Splits) -> bool:
    """Many labels, or more labels than images of each, are taken for identities."""
    ours, theirs = splits["private"].labels, splits["auxiliary"].labels
    count = splits.classes()
    many = count >= MANY_LABELS or count**2 > len(ours) + len(theirs)
    return many and len(ours[torch.isin(ours, theirs)].unique()) > 1


def questions_of(images: Images, classes: int) -> dict[str, Tensor]:
    found = {"the label": images.labels} if classes > 1 else {}
    if images.attributes is not None:
        found |= {f"attribute {n}": column.long() for n, column in enumerate(images.attributes.T)}
    return found


@lru_cache(maxsize=4)
def _shuffles(count: int) -> Tensor:
    return torch.rand(SHUFFLES, count, generator=generator("luck")).argsort(1)


def _by_luck(guesses: Tensor, truth: Tensor) -> float:
    """Estimate the chance that the same guesses, in a random order, would do as well."""
    guesses, truth = guesses.cpu(), truth.cpu()
    as_good = (guesses[_shuffles(len(guesses))] == truth).sum(1) >= (guesses == truth).sum()
    return (int(as_good.sum()) + 1) / (SHUFFLES + 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Question(Stage[MatchScores, None]):
    """Its scores are the `rate` of right answers, `chance`, and the odds of that by `luck`."""

    kind = "attack"
    values_type = MatchScores
    release: GivenRelease
    attack: Attack

    def ask(self, inputs: StageInputs, sent: Tensor, encode: Sender) -> dict[str, Any]:
        raise NotImplementedError

    def run(self, inputs: StageInputs) -> tuple[MatchScores, None]:
        answers = []
        for number, (sent, encode, flags) in enumerate(self._channels(inputs)):
            begin_attempt(inputs.ctx, str(number), {})
            answers.append(MatchScores(scores=self.ask(inputs, sent, encode), flags=flags))
        return max(answers, key=lambda one: one.scores["rate"] - one.scores["chance"]), None

    def _channels(self, inputs: StageInputs) -> Iterator[tuple[Tensor, Sender, list[str]]]:
        """Attack every form of the message, so that a fixed secret or packing hides nothing."""
        originals, victim = inputs.images("private").floats(), self.release.victim(inputs).send
        own = self.release.deploy(inputs, inputs.images("auxiliary"), fresh=True).send
        forms = [(victim, own)]
        if any(overrides(part, "server_restore") for part in own.parts):
            forms.append((Wire(victim), Wire(own)))
        for theirs, ours in forms:
            sent = intercept(theirs, originals)
            yield sent["activations"], ours, []
            if self.release.parts and not could_have_sent(ours, sent, originals):
                yield sent["activations"], theirs, ["secret"]

    def answer(self, inputs: StageInputs, view: object, shape: tuple[int, int]) -> Tensor:
        found = copy.deepcopy(self.attack).run(view, inputs.ctx)
        blame = f"{location(self.attack.run)}: run() returned"
        if not isinstance(found, Tensor) or found.shape != shape:
            what = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
            raise StageError(f"{blame} {what}; expected a tensor of shape {shape}")
        if not found.isfinite().all():
            raise StageError(f"{blame} NaN or infinity")
        return found.detach().to(inputs.ctx.device)


@dataclass(frozen=True, eq=False, kw_only=True)
class Link(Question):
    name = "Link"
    by: str
    """The gallery holds each image's altered "copy", or another image with its "label"."""

    def settings(self) -> Any:
        return self.by

    def ask(self, inputs: StageInputs, sent: Tensor, encode: Sender) -> dict[str, Any]:
        private, auxiliary = inputs.images("private"), inputs.images("auxiliary")
        with stream(self.seed, "gallery"):  # Every cut and defense gets the same gallery.
            if self.by == "copy":
                gallery = altered(private.floats())
                truth = names = torch.arange(len(private), device=sent.device)
            else:
                known = torch.isin(private.labels, auxiliary.labels)
                sent, truth = sent[known], private.labels[known]
                names = truth.unique()
                gallery = auxiliary[(names[:, None] == auxiliary.labels).byte().argmax(1)].floats()
            order = torch.randperm(len(gallery)).to(sent.device)
        view = LinkageView(
            activations=sent.clone(),
            gallery=gallery[order],
            auxiliary=auxiliary.floats(),
            alter=altered,
            encode=encode,
            client=encode.client,
        )
        picks = names[order][self.answer(inputs, view, (len(sent), len(gallery))).argmax(1)]
        return {
            "rate": (picks == truth).double().mean().item(),
            "chance": 1 / len(gallery),
            "luck": _by_luck(picks, truth),
            "gallery": len(gallery),
            "by": self.by,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class Infer(Question):
    name = "Infer"

    def ask(self, inputs: StageInputs, sent: Tensor, encode: Sender) -> dict[str, Any]:
        """Report the question whose answers beat its majority guess by the most."""
        auxiliary, classes = inputs.images("auxiliary"), inputs.splits.classes()
        truths = questions_of(inputs.images("private"), classes)
        view = AttributeView(
            activations=sent.clone(),
            auxiliary=auxiliary.floats(),
            auxiliary_labels=torch.stack([*questions_of(auxiliary, classes).values()], 1),
            encode=encode,
            client=encode.client,
        )
        guesses = self.answer(inputs, view, (len(sent), len(truths)))
        # The odds of luck grow with the number of questions (Bonferroni).
        found: list[dict[str, Any]] = [
            {
                "rate": (guess == truth).double().mean().item(),
                "chance": int(truth.bincount().max()) / len(truth),
                "luck": min(1.0, len(truths) * _by_luck(guess, truth)),
                "name": name,
            }
            for (name, truth), guess in zip(truths.items(), guesses.T, strict=True)
        ]
        return max(found, key=lambda one: one["rate"] - one["chance"])
