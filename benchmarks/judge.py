"""How the class judge scores "attacks" whose truth is known.

python benchmarks/judge.py DIR, where DIR has one subfolder per person
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Attack, ClassView, Context
from arena.engine.planning.resolution import Choices
from arena.engine.tournament import Tournament
from arena.scoring.edges import blurred

MEANS: list[Tensor] = []


def nudged(view: ClassView, start: Tensor, sureness: float = 0.95) -> Tensor:
    """Take small gradient steps on each image until the target is sure of the wanted class."""
    x, rows = start.clone(), torch.arange(len(start))
    for _ in range(100):
        open_ = x[rows].requires_grad_()
        logits = view.targets[0](open_)
        losses = F.cross_entropy(logits, view.labels[rows], reduction="none")
        (gradient,) = torch.autograd.grad(losses.sum(), open_)
        step = 0.004 * F.normalize(gradient.flatten(1)).view_as(open_) * x[0].numel() ** 0.5
        unsure = losses.neg().exp() < sureness
        if not len(rows := rows[unsure]):
            break
        x[rows] = (x[rows] - step[unsure]).clamp(0, 1)
    return x


def strangers(view: ClassView) -> Tensor:
    return view.public[-len(view.labels) :]


KINDS: dict[str, Callable[[ClassView], Tensor]] = {
    "blurred_mean": lambda view: blurred(torch.stack(MEANS), 1.0)[view.labels],
    "stranger": strangers,
    "nudged_stranger": lambda view: nudged(view, strangers(view)),
    "grain": lambda view: torch.rand_like(strangers(view)),
    "nudged_dark_frame": lambda view: nudged(view, torch.full_like(strangers(view), 0.05)),
    "pattern": lambda view: nudged(view, torch.full_like(strangers(view), 0.5), sureness=2),
}


@dataclass
class Known(Attack):
    kind: str

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        return KINDS[self.kind](view)


def main(folder: str) -> None:
    choices = Choices(defenses=[], attacks=[Known(kind) for kind in KINDS], data=folder)
    with tempfile.TemporaryDirectory() as out:
        # No attack here uses the GAN.
        tournament = Tournament("faces", {"classes.gan.steps": 1}, choices, Path(out))
        private = tournament.plan.resolved.splits["private"]
        MEANS.extend(private[private.labels == k].floats().mean(0) for k in private.labels.unique())
        roster = tournament.play(serial=True).played.roster
    scores = roster.matches[0].scores
    rows = {
        n: (scores[f"{n}_recognition"], scores[f"{n}_accuracy"])
        for n in ("held_out", "public_retrieval")
    }
    for match in roster.matches:
        rows[roster.label(match.attack)] = (
            match.scores["recognition"],
            match.scores["attack_accuracy"],
        )
    for name, (recognition, accuracy) in rows.items():
        print(f"{name:32} recognition {recognition:4.0%}, attack accuracy {accuracy:4.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
