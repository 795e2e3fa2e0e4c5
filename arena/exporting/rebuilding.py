"""Putting a row's model together again, behind the very copy of the defense that was measured."""

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from arena.api.defense import Defense, overrides
from arena.api.images import Images
from arena.api.model import Model, SplitModel
from arena.data.splits import Splits
from arena.engine.planning.board_ids import board_id
from arena.engine.planning.planner import Plan
from arena.engine.protocol.data import load_splits
from arena.engine.protocol.schema import Protocol
from arena.engine.stages.given import GivenBlueprint
from arena.engine.stages.release import Release, released_parts
from arena.errors import InputError, require
from arena.exporting.stored_row import StoredRow
from arena.migration.roles import earlier_splits
from arena.notices import notice
from arena.plugins.entrants import Entrant, resolve, revived, with_values
from arena.plugins.importing import load_file
from arena.plugins.models import model_from
from arena.plugins.trained import trained_part
from arena.seeding import stream
from arena.store.codec import unpack
from arena.store.output import StoredBoard
from arena.training.deployment import Trained, batch_size
from arena.training.interception import could_have_sent
from arena.training.recipe import Blueprint, plan_phases


class Client(nn.Module):
    """From images in [0, 1] to what crosses the cut."""

    def __init__(self, layers: nn.Module, parts: Sequence[Defense]) -> None:
        super().__init__()
        self.layers, self.parts = layers, parts

    def forward(self, x: Tensor) -> Tensor:
        z: Tensor = self.layers(x)
        for part in self.parts:
            z = part.release(z.to(x.dtype).clone(memory_format=torch.contiguous_format), x.clone())
        return z


class Server(nn.Module):
    """From what crosses the cut to logits."""

    def __init__(self, model: SplitModel, parts: Sequence[Defense]) -> None:
        super().__init__()
        self.layers = nn.Sequential(model.server, model.neck, model.classifier)
        self.parts = parts

    def forward(self, sent: Tensor) -> Tensor:
        z = self.parts[-1].server_restore(sent) if self.parts else sent
        return self.layers(z.float())  # type: ignore[no-any-return]


class DefendedModel(nn.Module):
    def __init__(self, model: SplitModel, parts: Sequence[Defense]) -> None:
        super().__init__()
        self.client, self.server = Client(model.client, parts), Server(model, parts)
        self.image_shape = model.image_shape

    def forward(self, x: Tensor) -> Tensor:
        return self.server(self.client(x))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Ingredients:
    model: Model
    defense: Entrant[Defense]
    splits: Splits | None = None


def _from_plan(stored: StoredRow, plan: Plan | None) -> _Ingredients | None:
    """Objects that were passed from Python are known only to the run that had them."""
    for group in plan.groups if plan else ():
        resolved, is_ours = (
            group.resolved,
            group.defense.version == stored.standing.entry.version,
        )
        if is_ours and board_id(resolved) == stored.played.info.id:
            return _Ingredients(resolved.models[0][0], group.defense, resolved.splits)
    return None


def _load_plugins(played: StoredBoard) -> None:
    for path in filter(Path.is_file, map(Path, played.info.plugin_files)):
        load_file(path)


def _from_records(stored: StoredRow) -> _Ingredients:
    entry, described = stored.standing.entry, dict(stored.played.info.protocol["model"])
    name, _ = described.pop("name"), described.pop("cut")
    try:
        defense: Entrant[Defense] = revived(Defense, entry)
        model = resolve(Model, [name], {})[0].plugin if "(" in name else model_from(name, described)
    except InputError as error:
        raise InputError(
            f"{error}. Name its file with --plugin, or if it was passed as an object, take the "
            "model from what arena.tournament returns"
        ) from error
    today = defense.entry("defense")
    require(
        today.version == entry.version
        or (today.code, today.parameters) == (entry.code, entry.parameters),
        f"{entry.label} has other code or weights than it played with, or it held an object",
    )
    return _Ingredients(model, defense)


def reloaded(played: StoredBoard) -> Splits:
    """Read the board's images again, and divide them as it did."""
    info = played.info
    require(
        "passed from Python" not in info.protocol["data"]["name"],
        "This needs the private images, which were passed from Python. Call arena.tournament with "
        "them again, which replays nothing, and take the model or the roles from that",
    )
    _load_plugins(played)
    protocol = Protocol.model_validate(info.protocol)
    name, cache, failure = protocol.data.name, played.output.cache, ""
    rules = [partial(load_splits, protocol, name, cache), partial(earlier_splits, protocol, cache)]
    with chdir(folder if (folder := Path(info.folder)).is_dir() else Path()):
        # A board without a fingerprint is older than today's rule.
        for rule in rules if info.fingerprint else rules[1:]:
            try:
                if info.fingerprint in (None, (splits := rule()).fingerprint):
                    return splits
            except InputError as error:
                failure = f" ({error})"
    raise InputError(
        f"The images of {name} have changed since they were played, and no longer divide into the "
        f"same roles{failure}. Restore them, or play the row again"
    )


def rebuild(stored: StoredRow, seed: int, plan: Plan | None = None) -> DefendedModel:
    info, match = stored.played.info, stored.match(seed)
    state = unpack(stored.training(seed))["final"]
    if (known := _from_plan(stored, plan)) is None:
        _load_plugins(stored.played)
        known = _from_records(stored)
    defense = with_values(known.defense, match.search.chosen) if match.search else known.defense
    training = info.protocol["training"]
    phases = plan_phases(defense.plugin, info.epochs, training["clients"], training["lr"])
    parts = released_parts(phases[-1].defense)
    sent: Any = unpack(content) if (content := stored.content(match.stages[1])) else {}
    learns = any(overrides(part, "release") and overrides(part, "setup", "fit") for part in parts)
    attacked = Images(sent["originals"], sent["labels"]) if "originals" in sent else None
    if attacked is not None and not learns:  # Then any images of the right shape will do.
        data = attacked
    else:
        data = (known.splits or reloaded(stored.played))["private"]
    blueprint = Blueprint(known.model, info.protocol["model"]["cut"], seed)
    if given := trained_part(defense.plugin):
        blueprint = GivenBlueprint.of(given)
    trained = Trained(blueprint, parts, len(info.class_names), state["weights"], state["private"])
    with stream(seed, Release.name), torch.no_grad():
        victim = trained.deploy(data, fresh=False)
        # What a defense draws on first use, it drew for the first batch of test images.
        count = min(batch_size(data.pixels), info.test_images or len(data))
        victim.send(data[torch.arange(count) % len(data)].floats())
        is_same = "probe" not in sent or could_have_sent(
            victim.send, sent, (attacked or data)[: len(sent["activations"])].floats()
        )
    if not is_same:
        notice(f"{defense.label} has drawn or learnt its secret anew, so its accuracy may differ")
    return DefendedModel(victim.model, victim.send.parts).eval()
