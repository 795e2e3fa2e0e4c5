"""Split federated learning, SFL-V2 (Thapa et al., 2022): many clients, one server."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.contracts.context import Context
from arena.contracts.defense import Phase, Step
from arena.contracts.images import Images
from arena.contracts.model import SplitModel
from arena.errors import Diverged
from arena.training import shards
from arena.training.augment import augment
from arena.training.hooks import Hooks
from arena.training.recipe import Recipe, decay, defense_context

DIVERGED_LOSS = 1000.0


@dataclass
class Client:
    """A seat at the table. Under client sampling it serves another shard each epoch."""

    model: SplitModel
    hooks: Hooks
    optimizer: torch.optim.Optimizer


@torch.no_grad()
def average(modules: Sequence[nn.Module], weights: Sequence[float]) -> None:
    """Give every module the weighted mean of their states, BatchNorm statistics included."""
    if len(modules) == 1:
        return
    for tensors in zip(*(module.state_dict().values() for module in modules), strict=True):
        total = sum(t.double() * weight for t, weight in zip(tensors, weights, strict=True))
        for tensor in tensors:
            tensor.copy_(torch.as_tensor(total) / sum(weights))


class Federation:
    """One phase of training. The model given becomes the first client's."""

    def __init__(
        self,
        model: SplitModel,
        hooks: Hooks,
        data: Images,
        classes: int,
        phase: Phase,
        recipe: Recipe,
        ctx: Context,
    ) -> None:
        self.data, self.phase, self.recipe, self.ctx = data, phase, recipe, ctx
        self.shards = shards.deal(data.labels, phase.clients, recipe.class_share)
        self.rounds = math.ceil(max(map(len, self.shards)) / recipe.batch_size)
        self.logged: dict[str, list[Tensor | float]] = defaultdict(list)
        server = nn.ModuleList([model.server, model.neck, model.classifier])
        self.server_optimizer = self._optimizer(server)
        shared = {id(part): part for part in (*server.modules(), *server.parameters())}
        seats = max(1, round(phase.clients * recipe.participation))
        copies = [copy.deepcopy((model, hooks), dict(shared)) for _ in range(seats - 1)]
        self.clients = [
            Client(own, own_hooks, self._optimizer(own.client))
            for own, own_hooks in [(model, hooks), *copies]
        ]
        for client, shard in zip(self.clients, self.shards, strict=False):
            setting = defense_context(client.model, data[shard], classes, ctx.device)
            client.hooks.setup(
                replace(
                    setting, log=self._log, epochs=phase.epochs, rounds=self.rounds, phase=phase
                )
            )

    def _optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        # A group, because a client without weights is fine but an empty list is refused.
        groups = [{"params": list(module.parameters())}]
        return torch.optim.SGD(
            groups, 0.0, self.recipe.momentum, weight_decay=self.recipe.weight_decay
        )

    def _log(self, name: str, value: Tensor | float) -> None:
        self.logged[name].append(value.detach() if isinstance(value, Tensor) else value)

    def epochs(self, **also_keep: Any) -> Iterator[int]:
        """Train, and yield the number of each epoch (from 1) once the clients are averaged."""
        state = [[c.model.client, c.optimizer, c.hooks.private_state()] for c in self.clients]
        for epoch in self.ctx.repeat(
            self.phase.epochs,
            model=self.clients[0].model,
            optimizer=self.server_optimizer,
            clients=state,
            **also_keep,
        ):
            self._train_epoch(epoch)
            self._close_epoch(epoch + 1)
            yield epoch + 1

    def _train_epoch(self, epoch: int) -> None:
        drawn = self.shards
        if len(self.clients) < len(drawn):
            drawn = [drawn[i] for i in torch.randperm(len(drawn))[: len(self.clients)]]
        schedules = [self._schedule(shard) for shard in drawn]
        for client in self.clients:
            client.model.train()
        for index in range(self.rounds):
            done = epoch * self.rounds + index
            progress = done / (self.phase.epochs * self.rounds)
            rate = min(1.0, (done + 1) / self.rounds) * decay(progress)
            for client, schedule in zip(self.clients, schedules, strict=True):
                self._turn(client, self.data[schedule[index]], rate, progress)
            if self.recipe.average == "round" or index == self.rounds - 1:
                average([c.model.client for c in self.clients], [len(shard) for shard in drawn])

    def _schedule(self, shard: Tensor) -> Sequence[Tensor]:
        if self.phase.sampling == "shuffle":
            rows = shards.batches(shard, self.recipe.batch_size, self.rounds)
            return rows.to(self.ctx.device).unbind()
        batches = shards.poisson_batches(shard, self.rounds)
        return torch.split(torch.cat(batches).to(self.ctx.device), list(map(len, batches)))

    def _turn(self, client: Client, batch: Images, rate: float, progress: float) -> None:
        # An empty draw still takes its step, as privacy accounting assumes, but with no loss.
        if empty := len(batch) == 0:
            batch = Images(torch.zeros_like(self.data.pixels[:2]), self.data.labels.new_zeros(2))
        x, y = augment(batch.floats(), self.recipe.augment), batch.labels
        z = client.hooks.release(client.model.client(x), x, training=True)
        client.hooks.update(x, z)
        features, logits = client.model.finish(z)
        task = F.cross_entropy(logits, y, reduction="none")
        step = Step(x=x, y=y, z=z.contiguous(), features=features, logits=logits, progress=progress)
        losses = task + client.hooks.loss(step)
        client.model.zero_grad()
        client.hooks.backward(0 * losses if empty else losses, client.model)
        for optimizer, lr in (
            (self.server_optimizer, self.phase.server_lr),
            (client.optimizer, self.phase.client_lr),
        ):
            optimizer.param_groups[0]["lr"] = lr * rate
            optimizer.step()
        self._log("loss", task.mean())

    def _close_epoch(self, epoch: int) -> None:
        means = {name: float(sum(values)) / len(values) for name, values in self.logged.items()}
        self.logged.clear()
        for name, mean in means.items():
            self.ctx.log(name, mean)
        weights = self.clients[0].model.state_dict().values()
        if not means["loss"] < DIVERGED_LOSS or not all(w.isfinite().all() for w in weights):
            raise Diverged(
                f"Training diverged in epoch {epoch} (loss {means['loss']:.3g}); "
                "lower training.lr or the defense's strength"
            )
