"""Which of a model's outputs is its answer, and how much of that answer a defense keeps."""

import re
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.auditing.model.outputs import Outputs
from arena.errors import require, unknown

NEIGHBOURS = 5
Kind = Literal["top class", "yes or no", "neighbours"]
MEANINGS: dict[Kind, str] = {
    "top class": "how often the top class is the same as without the defense",
    "yes or no": "how often every yes-or-no answer is the same as without the defense",
    "neighbours": f"the share of each image's nearest neighbours, up to {NEIGHBOURS}, that stay so",
}
Wanted = Kind | Literal["logits"]
"""Logits are read by their top class, or as yes or no where each stands alone."""
_WANTED: dict[str, Wanted] = {"logits": "logits", "embedding": "neighbours"}
_WANTED |= {kind: kind for kind in MEANINGS}
_CLASS_WORDS = re.compile("logit|prob|score|pred|class(?!_?token)", re.IGNORECASE)
_FEATURE_WORDS = re.compile("feat|emb|proj|pool|hidden|token|latent|repr|aux", re.IGNORECASE)


def kind_named(agreement_of: str | None) -> Wanted | None:
    if agreement_of is None:
        return None
    word = re.sub("[-_]", " ", str(agreement_of).lower()).replace("neighbors", "neighbours")
    if word not in _WANTED:
        raise unknown("agreement_of", agreement_of, _WANTED)
    return _WANTED[word]


@dataclass(frozen=True)
class Reading:
    name: str
    kind: Kind

    def agreement(self, plain: Tensor, defended: Tensor) -> Tensor:
        """Score each image from 0 to 1."""
        if self.kind == "neighbours":
            kept = _neighbours(plain)[:, :, None] == _neighbours(defended)[:, None]
            return kept.any(2).double().mean(1)
        if self.kind == "yes or no":
            edge = 0.5 if bool(((plain >= 0) & (plain <= 1)).all()) else 0.0
            return ((plain > edge) == (defended > edge)).all(1).double()
        return (_top(plain) == _top(defended)).double()


def _top(answers: Tensor) -> Tensor:
    """An output with a single column holds the class itself."""
    return answers.argmax(1) if answers.shape[1] > 1 else answers[:, 0].round()


def _neighbours(rows: Tensor) -> Tensor:
    points = (F.normalize(rows) if rows.shape[1] > 2 else rows).double()
    distances = torch.cdist(points, points).fill_diagonal_(torch.inf)
    return distances.argsort(stable=True)[:, : max(1, min(NEIGHBOURS, len(rows) // 4))]


@dataclass(frozen=True)
class Clues:
    """These facts tell class scores from features."""

    classes: int
    """The images' labels have this many classes."""
    declared: object
    """This is the model's `num_classes`, which timm also sets for a projection."""
    attributes: int
    heads: dict[str, str]
    """This names the linear layer that returns each output, in the order in which they ran."""
    wanted: Wanted | None = None

    def reading(self, outputs: Outputs, is_sent: bool) -> Reading | None:
        """Choose the output and how to read it. If the user has said how, that stands."""
        if self.wanted is None or not outputs:
            return self._guess(outputs, is_sent)
        if self.wanted == "neighbours":
            features = {n: x for n, x in outputs.items() if not self._stated(n, x)}
            features = {n: x for n, x in features.items() if _FEATURE_WORDS.search(n)} or features
            scores = self._guess(features, False)
            if scores and scores.kind != "neighbours" and len(features) > 1:
                del features[scores.name]
            return _embedding(features or outputs)
        vectors = {name: x for name, x in outputs.items() if x[0].squeeze().ndim <= 1}
        require(bool(vectors), "The model returns no logits: no output is a vector for each image")
        guess = self._guess(vectors, False)
        assert guess is not None
        if self.wanted != "logits":
            return Reading(guess.name, self.wanted)
        alone = vectors[guess.name][0].numel() == 1 and guess.kind == "neighbours"
        binary = alone or guess.kind == "yes or no"
        return Reading(guess.name, "yes or no" if binary else "top class")

    def _guess(self, outputs: Outputs, is_sent: bool) -> Reading | None:
        """An output that `is_sent` counts as an embedding unless something says otherwise."""
        stated = {name: kind for name in outputs if (kind := self._stated(name, outputs[name]))}
        if stated:
            name = min(stated, key=lambda name: not _CLASS_WORDS.search(name))
            return Reading(name, stated[name])
        for name, layer in reversed(self.heads.items()):
            suits = name in outputs and _may_count_classes(outputs[name][0].numel()) and not is_sent
            if suits and not _FEATURE_WORDS.search(f"{name} {layer.rpartition('.')[2]}"):
                return Reading(name, "top class")
        return _embedding(outputs)

    def _stated(self, name: str, output: Tensor) -> Kind | None:
        key, width = name.rpartition(".")[2], output[0].numel()
        named = bool(_CLASS_WORDS.search(key)) and "aux" not in key
        if output[0].squeeze().ndim > 1 or (_FEATURE_WORDS.search(key) and not named):
            return None
        if not output.is_floating_point():
            return "top class" if width == 1 else None
        counts = [self.classes, *([self.declared] if _may_count_classes(self.declared) else [])]
        if width == self.attributes or (width == 1 and (2 in counts or "logit" in key)):
            return "yes or no"
        rows = output.reshape(len(output), -1).float()
        totals = [rows.abs().sum(1), rows.sum(1)], [rows.exp().sum(1)]
        softmax = any(all((t - 1).abs().max() < 1e-3 for t in some) for some in totals)
        return "top class" if width > 1 and (named or softmax or width in counts) else None


def _may_count_classes(width: object) -> bool:
    """A large round width, such as CLIP's 512, is an embedding's unless the labels match it."""
    return isinstance(width, int) and width > 1 and (width < 128 or width % 64 != 0)


def _embedding(outputs: Outputs) -> Reading | None:
    """The last of the flattest outputs is taken, among those that are no mask or constant."""
    floats = {n: x for n, x in outputs.items() if x.is_floating_point() and (x % 1).any()}
    varied = [name for name, x in floats.items() if (x != x[:1]).any()]
    if names := varied or list(outputs)[:1]:
        return Reading(min(reversed(names), key=lambda n: outputs[n].ndim), "neighbours")
    return None
