"""An audit is a protocol whose model is given. It has a group for each cut, seed and defense."""

from collections.abc import Iterator, Sequence

import torch

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.attacks.optimize import Optimize
from arena.auditing.model.cuts import Cut
from arena.auditing.planning.track import AuditGraph, AuditTrack, ResolvedAudit
from arena.data.splits import Splits
from arena.engine.planning.planner import MatchGroup
from arena.engine.protocol.schema import (
    ActivationsSection,
    Protocol,
    RequestSection,
    ResourcesSection,
)
from arena.errors import require
from arena.plugins.entrants import Entrant


def resources_of(device: torch.device) -> ResourcesSection:
    request = RequestSection(cpu=torch.get_num_threads(), gpu=float(device.type == "cuda"))
    return ResourcesSection(train=request, prepare=request, attack=request, score=request)


def protocol_of(victims: int, agreement: float, device: torch.device) -> Protocol:
    return Protocol(
        name="audit",
        accuracy_budget=round(100.0 * (1 - agreement), 9),
        activations=ActivationsSection(images=victims),
        resources=resources_of(device),
    )


def groups_of(
    protocol: Protocol,
    cut: Cut,
    splits_by_seed: Sequence[Splits],
    defenses: Sequence[Entrant[Defense]],
    attacks: Sequence[Entrant[Attack]],
    attacks_were_named: bool,
) -> Iterator[MatchGroup]:
    require(
        cut.reading is not None or not any(defense.ranges for defense in defenses),
        f"tune needs agreement, and nothing that the model returns after {cut.name} gives it",
    )
    # Where no gradient reaches the image, as in a quantised model, descent can only fail.
    if not (attacks_were_named or cut.has_gradient):
        attacks = [attack for attack in attacks if not isinstance(attack.plugin, Optimize)]
    track = AuditTrack()
    for seed, splits in enumerate(splits_by_seed):
        resolved = ResolvedAudit(
            protocol=protocol,
            splits=splits,
            models=[(cut, 1)],
            scores={},
            variant=f"at {cut.name}",
            cut=cut,
            attacks_were_named=attacks_were_named,
        )
        for defense in defenses:
            yield MatchGroup(resolved, track, defense, attacks, seed, AuditGraph, track)
