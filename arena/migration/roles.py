"""The roles of boards that were played while roles followed the order of the files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from arena.api.images import Images
from arena.data.collection import Collection
from arena.data.dealing import Amount, image_keys
from arena.data.splits import Splits
from arena.engine.protocol.data import read_collections, splits_from
from arena.engine.protocol.schema import Protocol
from arena.errors import require
from arena.seeding import generator


def earlier_splits(protocol: Protocol, cache: Path | None) -> Splits:
    data = protocol.data

    def divide(
        found: Collection, main: str, amounts: Mapping[str, Amount], from_test: Sequence[str] = ()
    ) -> dict[str, Images]:
        images, seen = found.images, dict[int, int]()
        keys = image_keys(images.pixels).tolist()
        first = torch.tensor([seen.setdefault(key, row) for row, key in enumerate(keys)])
        distinct = first == torch.arange(len(first))
        pools = [(main, ~found.held_out, dict(amounts))]
        if found.held_out.any():
            pools[0][2].pop("test", None)
            pools.append(("test", found.held_out, {r: pools[0][2].pop(r) for r in from_test}))
        roles, copies = {}, (~distinct).nonzero()[:, 0]
        for rest, members, wanted in pools:
            order = (distinct & members).nonzero()[:, 0]
            order = order[torch.randperm(len(order), generator=generator("split", data.split_seed))]
            own = images.labels[order]
            sizes, by_class = own.bincount(), own.argsort(stable=True)
            rank = by_class.argsort() - (sizes.cumsum(0) - sizes)[own]
            order = order[(rank.double() / sizes[own]).argsort(stable=True)][: data.limit]
            counts = [max(2, round(n * len(order))) if 0 < n < 1 else n for n in wanted.values()]
            require(sum(counts) < len(order), f"{len(order):,} images are too few")
            parts = order.split([len(order) - int(sum(counts)), *map(int, counts)])
            for role, index in zip((rest, *wanted), parts, strict=True):
                roles[role] = images[torch.cat([index, copies[torch.isin(first[copies], index)]])]
        return roles

    unlimited = protocol.model_copy(update={"data": data.model_copy(update={"limit": None})})
    found = {
        role: replace(one, groups=torch.from_numpy(image_keys(one.images.pixels)))
        for role, one in read_collections(unlimited, data.name, cache).items()
    }
    return splits_from(protocol, found, divide)
