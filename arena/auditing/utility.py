"""Which of a model's outputs is its answer, and how much of that answer a defense keeps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.auditing.outputs import Outputs

NEIGHBOURS = 5
Kind = Literal["top class", "yes or no", "neighbours"]
MEANINGS: dict[Kind, str] = {
    "top class": "how often the top class is the same as without the defense",
    "yes or no": "how often every yes-or-no answer is the same as without the defense",
    "neighbours": f"the share of each image's nearest neighbours, up to {NEIGHBOURS}, that stay so",
}
_CLASS_WORDS = re.compile("logit|prob|score|pred|class(?!_?token)", re.IGNORECASE)
_FEATURE_WORDS = re.compile("feat|emb|proj|pool|hidden|token|latent|repr|aux", re.IGNORECASE)


@dataclass(frozen=True)
class Reading:
    name: str
    kind: Kind

    def agreement(self, plain: Tensor, defended: Tensor) -> Tensor:
        """For each image."""
        if self.kind == "neighbours":
            kept = _neighbours(plain)[:, :, None] == _neighbours(defended)[:, None]
            return kept.any(2).double().mean(1)
        if self.kind == "yes or no":
            edge = 0.5 if bool(((plain >= 0) & (plain <= 1)).all()) else 0.0
            return ((plain > edge) == (defended > edge)).all(1).double()
        return (_top(plain) == _top(defended)).double()


def _top(answers: Tensor) -> Tensor:
    """A single column already is the class."""
    return answers.argmax(1) if answers.shape[1] > 1 else answers[:, 0].round()


def _neighbours(rows: Tensor) -> Tensor:
    points = (F.normalize(rows) if rows.shape[1] > 2 else rows).double()
    distances = torch.cdist(points, points).fill_diagonal_(torch.inf)
    return distances.argsort(stable=True)[:, : max(1, min(NEIGHBOURS, len(rows) // 4))]


@dataclass(frozen=True)
class Clues:
    """What tells class scores from features."""

    class_counts: Sequence[int]
    """That of the images' labels, and the one that the model declares."""
    attributes: int
    heads: dict[str, str]
    """The linear layer that each output comes straight from, in the order in which they ran."""

    def reading(self, outputs: Outputs, is_sent: bool) -> Reading | None:
        """An output that `is_sent` counts as an embedding unless something says otherwise."""
        stated = {name: kind for name in outputs if (kind := self._stated(name, outputs[name]))}
        if stated:
            name = min(stated, key=lambda name: not _CLASS_WORDS.search(name))
            return Reading(name, stated[name])
        for name, layer in reversed(self.heads.items()):
            suits = name in outputs and outputs[name][0].numel() > 1 and not is_sent
            if suits and not _FEATURE_WORDS.search(f"{name} {layer.rpartition('.')[2]}"):
                return Reading(name, "top class")
        varied = [n for n, x in outputs.items() if x.is_floating_point() and (x != x[:1]).any()]
        if names := varied or list(outputs)[:1]:
            return Reading(min(reversed(names), key=lambda n: outputs[n].ndim), "neighbours")
        return None

    def _stated(self, name: str, output: Tensor) -> Kind | None:
        key, width = name.rpartition(".")[2], output[0].numel()
        named = bool(_CLASS_WORDS.search(key)) and "aux" not in key
        if output[0].squeeze().ndim > 1 or (_FEATURE_WORDS.search(key) and not named):
            return None
        if not output.is_floating_point():
            return "top class" if width == 1 else None
        if width == self.attributes or (width == 1 and (2 in self.class_counts or "logit" in key)):
            return "yes or no"
        rows = output.reshape(len(output), -1).float()
        totals = [rows.abs().sum(1), rows.sum(1)], [rows.exp().sum(1)]
        softmax = any(all((t - 1).abs().max() < 1e-3 for t in some) for some in totals)
        return (
            "top class" if width > 1 and (named or softmax or width in self.class_counts) else None
        )
