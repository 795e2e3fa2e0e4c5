"""Fitting an inverter to an encoder."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.context import Context
from arena.state import snapshot
from arena.toolkit.inverters import Inverter
from arena.toolkit.muon import muon_and_adam, one_cycle, step_all
from arena.training import deployment
from arena.training.deployment import in_batches
from arena.training.layout import to_channels_last

MIN_VALIDATIONS = 5
MAX_VALIDATIONS = 50
PROBE_IMAGES = 128
MAX_HELD_BYTES = 2**30
_MUON_RATE, _ADAM_RATE, _WARM_UP = 0.06, 0.06, 0.1


class _Pairs:
    """Batches of activations and images, with fresh noise whenever the encoder is random."""

    def __init__(self, encode: Callable[[Tensor], Tensor], images: Tensor) -> None:
        self.encode, self.images = encode, images
        probe = images[:PROBE_IMAGES]
        self.probe = in_batches(encode, probe)
        repeats = torch.equal(self.probe, in_batches(encode, probe))
        fits = self.probe[0].nbytes * len(images) <= MAX_HELD_BYTES
        self.held = in_batches(encode, images) if repeats and fits else None

    def draw(self, steps: int, size: int) -> list[tuple[Tensor, ...]]:
        """Batch indices for some steps, in groups that are worth encoding together."""
        count, size = len(self.images), min(size, len(self.images))
        shuffles = [torch.randperm(count) for _ in range(math.ceil(steps * size / count))]
        rows = torch.cat(shuffles)[: steps * size].view(steps, size)
        rows = rows.to(self.images.device, non_blocking=True)
        together = deployment.batch_size(self.images) // size + 1
        return [group.unbind() for group in rows.split(together)]

    @torch.no_grad()
    def fetch(self, group: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor]]:
        index = torch.cat(group)
        x = self.images[index]
        z = self.encode(x) if self.held is None else self.held[index]
        return list(zip(z.chunk(len(group)), x.chunk(len(group)), strict=True))


def train_inverter(
    inverter: Inverter,
    encode: Callable[[Tensor], Tensor],
    images: Tensor,
    *,
    steps: int | None = None,
    epochs: int = 50,
    recipe: Literal["fast", "paper"] = "fast",
    batch_size: int | None = None,
    ctx: Context | None = None,
) -> None:
    """Train for `steps`, or else `epochs`, and keep the weights that do best on a held-out tenth.

    `paper` is ResSFL's recipe: batch 32 and Adam at a constant 0.001. `fast` standardises the
    activations, starts from the mean pixel, and runs batch 8 through one cycle of the rate, with
    Muon for the hidden kernels. `batch_size` overrides the batch of either.
    """
    ctx = ctx or Context(images.device)
    fast = recipe == "fast"
    order = torch.randperm(len(images), device=images.device)
    held_out = max(1, len(images) // 10)
    validation = images[order[:held_out]]
    with torch.no_grad():
        pairs = _Pairs(encode, images[order[held_out:]] if len(images) > 1 else images)
        validation_z = in_batches(encode, validation)
    to_channels_last(inverter, images.device)
    if fast:
        inverter.prepare(pairs.probe, pairs.images)
    size = batch_size or (8 if fast else 32)
    steps_per_epoch = math.ceil(len(pairs.images) / size)
    steps = steps or epochs * steps_per_epoch
    rounds = min(steps, max(MIN_VALIDATIONS, min(MAX_VALIDATIONS, steps // steps_per_epoch)))
    if fast:
        kernels = [weight for weight in inverter.body.parameters() if weight.ndim > 1]
        optimizers = muon_and_adam(inverter, kernels, _MUON_RATE, _ADAM_RATE)
    else:
        optimizers = [torch.optim.Adam(inverter.parameters(), 1e-3, fused=True)]
    best = {"error": math.inf, "weights": snapshot(inverter.state_dict())}
    validations = [steps * (round_ + 1) // rounds for round_ in range(rounds)]
    groups: list[tuple[Tensor, ...]] = []
    batches: list[tuple[Tensor, Tensor]] = []
    state = {"inverter": inverter, "optimizers": optimizers, "best": best}
    inverter.train()
    for step in ctx.repeat(steps, groups=groups, batches=batches, **state):
        if not groups and not batches:
            groups += pairs.draw(next(stop for stop in validations if stop > step) - step, size)
            inverter.train()
        if not batches:
            batches += pairs.fetch(groups.pop(0))
        z, x = batches.pop(0)
        inverter.zero_grad()
        F.mse_loss(inverter(z), x).backward()
        step_all(optimizers, one_cycle(step, steps, _WARM_UP) if fast else 1)
        if groups or batches:
            continue
        inverter.eval()
        with torch.no_grad():
            guesses = [inverter(z) for z in validation_z.split(deployment.batch_size(images))]
            error = F.mse_loss(torch.cat(guesses), validation).item()
        if not math.isfinite(error):
            raise FloatingPointError("the inverter diverged")
        ctx.log("objective", error)
        if error < best["error"]:
            best.update(error=error, weights=snapshot(inverter.state_dict()))
    inverter.eval().load_state_dict(best["weights"])
