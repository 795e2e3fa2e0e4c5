"""`arena check` tries an attack that no tournament plays in this tiny audit."""

import torch

from arena.api.attack import Attack
from arena.api.images import Images
from arena.auditing.images.roles import splits_of
from arena.auditing.model.cuts import control_cut
from arena.auditing.planning.entrants import defenders
from arena.auditing.planning.groups import groups_of, protocol_of
from arena.data.collection import Collection
from arena.engine.planning.planner import Plan
from arena.plugins.entrants import resolve
from arena.seeding import generator
from arena.store.cache import StageCache

_IMAGES = 48


def trial_plan(attack: Attack, cache: StageCache) -> Plan:
    pixels = torch.randint(256, (_IMAGES, 3, 12, 12), generator=generator("trial")).byte()
    images = Images(pixels, torch.arange(_IMAGES) % 2)
    read = Collection(images, ("even", "odd"), torch.zeros(_IMAGES, dtype=torch.bool))
    groups = groups_of(
        protocol_of(4, 1.0, torch.device("cpu")),
        control_cut(images[:3].floats()),
        [splits_of(read, 4, 3, 0)],
        defenders([]),
        resolve(Attack, [attack], {}),
        attacks_were_named=True,
    )
    return Plan(list(groups), cache)
