"""Split federated learning, SFL-V2 (Thapa et al., 2022): many clients, one server."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from arena.api.context import Context
from arena.api.defense import DefenseContext, Judgement, Phase, Reply, Step
from arena.api.images import Images
from arena.api.losses import collecting_losses
from arena.api.model import SplitModel
from arena.api.servers import Turn
from arena.errors import Diverged
from arena.training import shards
from arena.training.augment import augment
from arena.training.finite import checking_later
from arena.training.hooks import Hooks, added_loss
from arena.training.precision import autocast, resolve_precision, shield_defenses
from arena.training.recipe import Recipe
from arena.training.schedules import decay, warm_up
from arena.training.server import Server

DIVERGED_LOSS = 1000.0
ALARM = "alarm_step"
"""The curve that gets one point if a detector stops the training."""
ADDED_LOSS = "added_loss"
"""The curve of what a defense gave to `add_loss`."""


@dataclass
class Client:
    """One client. Under client sampling it serves another shard each epoch."""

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
        ctx.precision = ctx.precision or resolve_precision(recipe.precision, ctx.device)
        self.autocast = partial(autocast, ctx.precision, ctx.device)
        self.server, self.alarm = Server(model, ctx.precision), 0
        server = nn.ModuleList([model.server, model.neck, model.classifier])
        self.server_optimizer = self._optimizer(server)
        shared = {id(part): part for part in (*server.modules(), *server.parameters())}
        seats = recipe.seats(phase.clients)
        copies = [copy.deepcopy((model, hooks), dict(shared)) for _ in range(seats - 1)]
        self.clients = [
            Client(own, own_hooks, self._optimizer(own.client))
            for own, own_hooks in [(model, hooks), *copies]
        ]
        for client, shard in zip(self.clients, self.shards, strict=False):
            client.hooks.setup(
                DefenseContext(
                    model=client.model,
                    data=data[shard],
                    classes=classes,
                    device=ctx.device,
                    log=self._log,
                    epochs=phase.epochs,
                    rounds=self.rounds,
                    phase=phase,
                    autocast=self.autocast,
                )
            )
        if ctx.precision != "float32":
            models = nn.ModuleList(client.model for client in self.clients)
            added = {layer for client in self.clients for layer in client.hooks.layers}
            shield_defenses(models, added, ctx.device)

    def _optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        # A group, because a client without weights is fine but an empty list is refused.
        groups = [{"params": list(module.parameters())}]
        momentum, decay_, fused = self.recipe.momentum, self.recipe.weight_decay, self.recipe.fused
        return torch.optim.SGD(groups, 0.0, momentum, weight_decay=decay_, fused=fused or None)

    def _log(self, name: str, value: Tensor | float) -> None:
        self.logged[name].append(value.detach() if isinstance(value, Tensor) else value)

    def epochs(self) -> Iterator[int]:
        """Train, and yield the number of each epoch (from 1) once the clients are averaged."""
        state = [[c.model.client, c.optimizer, c.hooks.private_state()] for c in self.clients]
        loop = self.ctx.repeat(
            self.phase.epochs,
            model=self.clients[0].model,
            optimizer=self.server_optimizer,
            clients=state,
            server=self.server.state(),
        )
        with closing(loop):  # type: ignore[type-var]
            for epoch in loop:
                with checking_later():
                    self._train_epoch(epoch)
                self._close_epoch(epoch + 1)
                yield epoch + 1
                if self.alarm:
                    self.ctx.log(ALARM, self.alarm)
                    return

    def _train_epoch(self, epoch: int) -> None:
        drawn = self.shards
        if len(self.clients) < len(drawn):
            drawn = [drawn[i] for i in torch.randperm(len(drawn))[: len(self.clients)]]
        batches, schedule = [self._batches(shard) for shard in drawn], self.recipe.schedule
        for client in self.clients:
            client.model.train()
        for index in range(self.rounds):
            done = epoch * self.rounds + index
            progress = done / (self.phase.epochs * self.rounds)
            rate = warm_up(done, self.rounds, self.phase.epochs, schedule) * decay(
                progress, schedule
            )
            for number, own in enumerate(batches):
                if self._turn(number, self.data[own[index]], rate, progress) == "stop":
                    self.alarm = done * len(self.clients) + number + 1
                    return
            if self.recipe.average == "round" or index == self.rounds - 1:
                average([c.model.client for c in self.clients], [len(shard) for shard in drawn])

    def _batches(self, shard: Tensor) -> Sequence[Tensor]:
        if self.phase.sampling == "shuffle":
            rows = shards.batches(shard, self.recipe.batch_size, self.rounds)
            return rows.to(self.ctx.device).unbind()
        batches = shards.poisson_batches(shard, self.rounds)
        return torch.split(torch.cat(batches).to(self.ctx.device), list(map(len, batches)))

    def _turn(self, number: int, batch: Images, rate: float, progress: float) -> Judgement:
        client, hooks = self.clients[number], self.clients[number].hooks
        # An empty draw still takes its step, as privacy accounting assumes, but with no loss.
        if empty := len(batch) == 0:
            batch = Images(torch.zeros_like(self.data.pixels[:2]), self.data.labels.new_zeros(2))
        x, y = augment(batch.floats(), self.recipe.augment), batch.labels
        with collecting_losses() as terms:
            with self.autocast():
                z = client.model.client(x)
            z = hooks.release(z.float(), x, training=True)
        hooks.update(x, z)
        # On other data the client trains alone, and has no server to suspect.
        wary = self.phase.data == "private" and bool(hooks.having("judge_gradient"))
        sent, labels = (_observed(z), hooks.labels_to_send(y)) if wary else (z, y)
        answer = self.server.turn(Turn(z=sent, y=labels, client=number, progress=progress))
        step = Step(
            x=x,
            y=y,
            z=z.contiguous(),
            features=answer.features,
            logits=answer.logits,
            progress=progress,
            decay=decay(progress, self.recipe.schedule),
        )
        losses = answer.losses + hooks.loss(step)
        if terms := terms + answer.terms:
            losses = losses + (added := added_loss(terms, step))
            self._log(ADDED_LOSS, torch.as_tensor(added).mean())
        client.model.zero_grad()
        hooks.backward(0 * losses if empty else losses, client.model)
        judgement: Judgement = "step"
        if wary and not empty:
            judgement = hooks.judge(_reply(client, sent, labels), faked=not torch.equal(labels, y))
        steps = [(self.server_optimizer, self.phase.server_lr)]
        steps += [(client.optimizer, self.phase.client_lr)] * (judgement == "step")
        for optimizer, lr in steps:
            optimizer.param_groups[0]["lr"] = lr * rate
            optimizer.step()
        self._log("loss", answer.task.mean())
        return judgement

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


def _observed(z: Tensor) -> Tensor:
    """Return a view of `z` that keeps the server's gradient, without the defense's terms."""
    sent = z.view_as(z) if z.requires_grad else z.detach().requires_grad_()
    sent.retain_grad()
    return sent


def _reply(client: Client, sent: Tensor, labels: Tensor) -> Reply:
    gradient = torch.zeros_like(sent) if sent.grad is None else sent.grad
    learning = (w.grad for w in client.model.client.parameters() if w.grad is not None)
    first = next(learning, gradient.mean(0))  # A frozen client has only the gradient at the cut.
    return Reply(y=labels, gradient=gradient, first_layer=first.detach().flatten().clone())
