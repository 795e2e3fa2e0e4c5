"""The one place where a defense's hooks are called and their answers checked."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from arena.api.defense import Defense, DefenseContext, Judgement, Reply, Step, overrides
from arena.api.losses import Terms
from arena.api.model import SplitModel
from arena.errors import Diverged, StageError, location
from arena.training.finite import require_finite

_JUDGEMENTS: tuple[Judgement, ...] = ("step", "skip", "stop")


class Hooks:
    """One client's own copies of the parts of a defense."""

    def __init__(self, parts: Iterable[Defense]) -> None:
        self.parts = list(parts)
        self.layers: list[nn.Module] = []
        """The layers that their `build` added to the model."""
        self.coder: Defense | None = None
        """The last part whose `build` decided what the client's layers put out."""

    def having(self, *hooks: str) -> list[Defense]:
        return [part for part in self.parts if overrides(part, *hooks)]

    def setup(self, ctx: DefenseContext) -> None:
        for part in self.parts:
            part.setup(ctx)

    def private_state(self) -> list[dict[str, Any]]:
        return [vars(part) for part in self.parts]

    def release(self, z: Tensor, x: Tensor, training: bool = False) -> Tensor:
        for part in self.having("release"):
            if part.in_training or not training:
                z = release_checked(part, z, x)
        return z

    def update(self, x: Tensor, z: Tensor) -> None:
        for part in self.parts:
            part.update(x, z.detach().contiguous())

    def loss(self, step: Step) -> Tensor | float:
        return sum(
            _checked_term(part.loss(step), f"{location(part.loss)}: loss() returned", step)
            for part in self.having("loss")
        )

    def backward(self, losses: Tensor, model: SplitModel) -> None:
        (self.having("backward") or [Defense()])[0].backward(losses, model)

    def labels_to_send(self, y: Tensor) -> Tensor:
        for part in self.having("labels_to_send"):
            sent = part.labels_to_send(y.clone())
            if not isinstance(sent, Tensor) or (sent.shape, sent.dtype) != (y.shape, y.dtype):
                raise StageError(f"{location(part.labels_to_send)}: return a tensor like y")
            y = sent
        return y

    def judge(self, reply: Reply, faked: bool) -> Judgement:
        """Return the most cautious answer. Only a detector that may fake labels judges them."""
        answers: list[Judgement] = ["step"]
        for part in self.having("judge_gradient"):
            if not faked or overrides(part, "labels_to_send"):
                answers.append(part.judge_gradient(reply))
            if answers[-1] not in _JUDGEMENTS:
                raise StageError(
                    f"{location(part.judge_gradient)}: judge_gradient() returned {answers[-1]!r}; "
                    'return "step", "skip" or "stop"'
                )
        return max(answers, key=_JUDGEMENTS.index)

    def guarantee(self, added_loss: bool = False) -> str | None:
        """A part's proof is void if another also learnt from the images, in ways it cannot know."""
        learners = self.having("update", "loss", "backward", "labels_to_send", "judge_gradient")
        learners += [part for part in self.having("release") if part.in_training]
        learners += self.having("build") if added_loss else []
        alone = [part for part in self.parts if all(other is part for other in learners)]
        return "; ".join(str(text) for part in alone if (text := part.guarantee())) or None


def added_loss(terms: Terms, step: Step) -> Tensor | float:
    return sum(_checked_term(term, f"{where}: add_loss() got", step) for where, term in terms)


def _checked_term(term: Tensor | float, blame: str, step: Step) -> Tensor | float:
    if not isinstance(term, Tensor | float | int):
        raise StageError(f"{blame} {type(term).__name__}; give a scalar tensor")
    if isinstance(term, Tensor) and term.shape not in ((), (1,), step.y.shape):
        raise StageError(f"{blame} shape {tuple(term.shape)}; give a scalar tensor")
    require_finite(torch.as_tensor(term), (Diverged, f"{blame} NaN or infinity"), step.logits)
    return term


def message_of(part: Defense, z: Tensor, x: Tensor) -> Tensor:
    """What `release` sends, in its own shape and type."""
    # Copies, because a hook that works in place must not alter the images or a ReLU's output.
    # Contiguous, so that z.view(...) works.
    sent = part.release(z.clone(memory_format=torch.contiguous_format), x.clone())
    blame = f"{location(part.release)}: release() returned"
    if not isinstance(sent, Tensor):
        raise StageError(f"{blame} {type(sent).__name__}; return a tensor shaped like z")
    if overrides(part, "server_restore"):
        if sent.shape[:1] != z.shape[:1]:
            raise StageError(f"{blame} shape {tuple(sent.shape)}; keep a row for each image")
    elif sent.shape != z.shape:
        raise StageError(
            f"{blame} shape {tuple(sent.shape)} for z of shape {tuple(z.shape)}. To send another "
            "shape, add server_restore()"
        )
    return sent


def release_checked(part: Defense, z: Tensor, x: Tensor) -> Tensor:
    """Return what the server's layers get."""
    sent, blame = message_of(part, z, x), f"{location(part.release)}: release() returned"
    if overrides(part, "server_restore"):
        sent, blame = part.server_restore(sent), f"{location(part.server_restore)}: it returned"
        if not isinstance(sent, Tensor) or sent.shape != z.shape:
            found = tuple(sent.shape) if isinstance(sent, Tensor) else type(sent).__name__
            raise StageError(f"{blame} {found}; return a tensor of z's shape, {tuple(z.shape)}")
        if z.requires_grad and not sent.requires_grad:  # Integers carry no gradient.
            sent = sent + (z - z.detach())
    require_finite(sent, (Diverged, f"{blame} NaN or infinity"), z)
    return sent.to(z.dtype)
