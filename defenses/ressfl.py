"""ResSFL (Li et al., CVPR 2022, arXiv:2205.04007): learn a resistant client, then transfer it.

As in the authors' code, the server's body is transferred too (unless `transfer_server` is
false), and a frozen client's BatchNorm statistics still follow the private data.

Departure: the expert's last epoch is transferred, not the one with the best test accuracy.
"""

from dataclasses import dataclass, replace
from typing import Literal

from arena import Defense, Phase, register, require
from arena.defenses.attacker_aware import AttackerAware
from arena.defenses.bottleneck import Bottleneck
from arena.toolkit import Level


@register("ressfl", version=1)
@dataclass
class ResSFL(Defense):
    """Attacker-aware pre-training with a bottleneck on a source task, then transfer.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Against: reconstruction from activations
    Cost: an attacker-aware training on the source, which all modes share, and a lighter one
    """

    mode: Literal["aware", "simple", "freeze"] = "aware"
    weight: float = 0.3
    channels: int = 8
    stride: int = 1
    hinge: float | None = 0.5
    expert: Level = "l3"
    expert_steps: int = 1
    source_epochs: int | None = None
    source_lr: float | None = None
    client_lr: float = 0.005
    warmup_steps: int = 2000
    transfer_server: bool = True
    tunable = {"weight": (0.03, 100.0), "channels": (64, 1)}

    def __post_init__(self) -> None:
        require(self.source_epochs is None or self.source_epochs >= 1, "source_epochs starts at 1")
        require(self.source_lr is None or self.source_lr > 0, "source_lr must be above 0")
        require(self.client_lr >= 0, "client_lr must be at least 0")
        self._parts()  # They check the other parameters.

    def _parts(self) -> tuple[Bottleneck, AttackerAware]:
        return Bottleneck(self.channels, self.stride), AttackerAware(
            self.weight, self.expert, self.hinge, 1, self.expert_steps, self.warmup_steps
        )

    def plan(self, phases: list[Phase]) -> list[Phase]:
        *earlier, target = phases
        require(not earlier, "ressfl cannot follow another defense that adds a training phase")
        bottleneck, expert = self._parts()
        narrow = target.defense + bottleneck
        source_lr = self.source_lr or target.server_lr
        pretraining = replace(
            target,
            data="source",
            defense=narrow + expert,
            epochs=self.source_epochs or target.epochs,
            clients=1,
            client_lr=source_lr,
            server_lr=source_lr,
        )
        light = replace(expert, inverter="l0", every=5, inverter_steps=1)
        transfer = replace(
            target,
            defense=narrow + light if self.mode == "aware" else narrow,
            client_lr=0.0 if self.mode == "freeze" else self.client_lr,
            inherit_server=self.transfer_server,
        )
        return [pretraining, transfer]
