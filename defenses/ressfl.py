"""ResSFL (Li et al., CVPR 2022, arXiv:2205.04007): learn a resistant client, then transfer it.

As in the authors' code, the server's body is transferred too (unless `transfer_server` is
false), and a frozen client's BatchNorm statistics still follow the private data.

Departures: the expert's last epoch is transferred, not the one with the best test accuracy. In a
short transfer the inverter learns more often than on every fifth turn, unless `every` is given.
"""

from dataclasses import dataclass, replace
from typing import Literal

from arena import Defense, Phase, register, require
from arena.defenses.attacker_aware import AttackerAware
from arena.defenses.bottleneck import Bottleneck
from arena.toolkit import Level


@register("ressfl", version=2)
@dataclass
class ResSFL(Defense):
    """Attacker-aware pre-training with a bottleneck on a source task, then transfer.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Against: reconstruction from activations
    Cost: an attacker-aware training on the source, which all modes share, and a lighter one
    """

    mode: Literal["aware", "simple", "freeze"] = "aware"
    weight: float = 0.3
    """The weight of the penalty for what the client's simulated attacker rebuilds."""
    channels: int = 8
    """How many values the bottleneck sends for each position."""
    stride: int = 1
    hinge: float | None = 0.5
    """The penalty stops once the simulated attacker's SSIM is below this."""
    expert: Level = "l3"
    expert_steps: int = 1
    source_epochs: int | None = None
    """The epochs of pre-training on other images, or else as many as the protocol has."""
    source_lr: float | None = None
    client_lr: float = 0.005
    """The client's learning rate on the private images."""
    warmup_steps: int = 2000
    """The steps that the simulated attacker takes before each phase."""
    transfer_server: bool = True
    source_weight: float | None = None
    """The weight in pre-training, or else `weight`. If it is given, all weights share an expert."""
    server_lr: float | None = None
    every: int | None = None
    inverter_lr: float | None = None
    inverter_batch: int | None = None
    """How many images of each batch the simulated attacker sees, or else all."""
    tunable = {"weight": (0.03, 30.0), "channels": (64, 1)}

    def __post_init__(self) -> None:
        require(self.source_epochs is None or self.source_epochs >= 1, "source_epochs starts at 1")
        require(self.source_lr is None or self.source_lr > 0, "source_lr must be above 0")
        require(self.client_lr >= 0, "client_lr must be at least 0")
        require(self.server_lr is None or self.server_lr > 0, "server_lr must be above 0")
        require((self.source_weight or 0) >= 0, "source_weight must be at least 0")
        self._parts()  # They check the other parameters.

    def _parts(self) -> tuple[Bottleneck, AttackerAware, AttackerAware]:
        """Return the bottleneck, the penalty on the source, and the lighter one in transfer."""
        light = AttackerAware(
            weight=self.weight,
            inverter="l0",
            hinge=self.hinge,
            every=self.every,
            warmup_steps=self.warmup_steps,
            inverter_lr=self.inverter_lr,
            inverter_batch=self.inverter_batch,
        )
        expert = replace(
            light,
            weight=self.weight if self.source_weight is None else self.source_weight,
            inverter=self.expert,
            every=1,
            inverter_steps=self.expert_steps,
        )
        return Bottleneck(self.channels, self.stride), expert, light

    def plan(self, phases: list[Phase]) -> list[Phase]:
        *earlier, target = phases
        require(not earlier, "ressfl cannot follow another defense that adds a training phase")
        bottleneck, expert, light = self._parts()
        narrow = target.defense + bottleneck
        server_lr = self.server_lr or target.server_lr
        source_lr = self.source_lr or server_lr
        pretraining = replace(
            target,
            data="source",
            defense=narrow + expert if expert.weight else narrow,
            epochs=self.source_epochs or target.epochs,
            clients=1,
            client_lr=source_lr,
            server_lr=source_lr,
        )
        transfer = replace(
            target,
            defense=narrow + light if self.mode == "aware" and light.weight else narrow,
            client_lr=0.0 if self.mode == "freeze" else self.client_lr,
            server_lr=server_lr,
            inherit_server=self.transfer_server,
        )
        return [pretraining, transfer]
