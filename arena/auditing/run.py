"""Running an audit: no training of the model, no Ray, no MLflow."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from arena.auditing import findings
from arena.auditing.cuts import Subject
from arena.auditing.findings import Finding, Recovery
from arena.auditing.weights import load_weights
from arena.contracts.attack import Attack
from arena.contracts.context import Context, Monitor
from arena.contracts.defense import Defense, overrides, parts, shapes_training
from arena.contracts.images import Images
from arena.contracts.model import SplitModel
from arena.contracts.views import ActivationView
from arena.data.collection import Geometry
from arena.data.pixels import with_channels
from arena.data.reading import Reader
from arena.data.splits import divide
from arena.errors import InputError, explain, require
from arena.leaderboards.formats import as_json
from arena.notices import duration, notice
from arena.plugins.entrants import Entrant, resolve
from arena.plugins.importing import load_file
from arena.seeding import stream
from arena.store.atomic import replacing
from arena.store.output import DEFAULT_OUT, Output
from arena.tracks.activations.attempt import Attempt
from arena.tracks.catalogue import view_of
from arena.training.deployment import Deployed, accuracy, equip, in_batches
from arena.training.interception import intercept

if TYPE_CHECKING:
    import pandas

REPORT = "audit.html"
MIN_IMAGES = 8
MAX_AUXILIARY_VALUES = 2**29  # Attacks hold these as floats: two gigabytes.
DEFAULT_ATTACKS = ("linear", "optimize", "l1")
# Budgets that a CPU gets through at 224×224; a SPEC's own values take precedence.
BUDGETS: dict[str, dict[str, Any]] = {
    **{level: {"steps": 200} for level in ("l0", "l1", "l2", "l3")},
    "optimize": {"steps": 150},
    "advnoise": {"surrogate": "l0", "steps": 100},
}


class _Heartbeat(Monitor):
    def __init__(self, name: str) -> None:
        self.name, self.start = name, time.monotonic()
        self.spoke = self.start

    def progress(self, share: float) -> None:
        if (now := time.monotonic()) - self.spoke > 20:
            self.spoke = now
            notice(
                f"{self.name}: {share:.0%}, {duration((now - self.start) * (1 / share - 1))} left"
            )


@dataclass(frozen=True)
class _Bench:
    victims: Images
    auxiliary: Images
    classes: int
    attacks: Sequence[Entrant[Attack]]

    def examine(self, cut: str, model: SplitModel, defense: Entrant[Defense]) -> Finding:
        finding = Finding(cut, model.cut_shape, defense.label)
        try:
            with stream("audit", "victim"):
                victim = self._equip(model, defense.plugin, self.victims)
                self._measure_utility(finding, victim)
                sent = intercept(victim.send, self.victims.floats())
        except (Exception, SystemExit) as error:
            finding.errors["The defense"] = explain(error)
            return finding
        for attack in self.attacks:
            name = f"{attack.label} at {cut} against {defense.label}"
            notice(name)
            ctx = Context(self.victims.pixels.device, monitor=_Heartbeat(name))
            try:
                with stream("audit", "attacker"):
                    own_copy = self._equip(model, defense.plugin, self.auxiliary).send
                    answer = Attempt(
                        attack=attack.plugin,
                        auxiliary=self.auxiliary,
                        victims=self.victims,
                        ctx=ctx,
                    ).run(sent, own_copy, lambda: victim.send)
                finding.recoveries[attack.label] = Recovery.of(answer, self.auxiliary, self.victims)
            except (Exception, SystemExit) as error:
                finding.errors[attack.label] = explain(error)
        return finding

    def _equip(self, model: SplitModel, defense: Defense, data: Images) -> Deployed:
        copies = [(copy.deepcopy(p), None) for p in parts(defense) if overrides(p, "release")]
        return equip(model, copies, data, self.classes)

    @torch.no_grad()
    def _measure_utility(self, finding: Finding, victim: Deployed) -> None:
        plain = in_batches(victim.model, self.victims.floats())
        finding.agreement = accuracy(victim, replace(self.victims, labels=plain.argmax(1)))
        if 1 < self.classes == plain.shape[1]:
            finding.accuracy = accuracy(victim, self.victims)


def _entrants(
    defenses: Sequence[str | Defense], attacks: Sequence[str | Attack]
) -> tuple[list[Entrant[Defense]], list[Entrant[Attack]]]:
    defenders = resolve(Defense, ["none", *defenses], BUDGETS)
    attackers = resolve(Attack, attacks or DEFAULT_ATTACKS, BUDGETS)
    for defense in defenders:
        require(
            not any(shapes_training(p) or overrides(p, "plan") for p in parts(defense.plugin)),
            f"{defense.label} changes training, and an audit trains nothing; use a tournament",
        )
    for attack in attackers:
        view = view_of(type(attack.plugin))
        require(
            view is ActivationView,
            f"{attack.label} takes a {view.__name__}, which an audit lacks; use a tournament",
        )
    return defenders, attackers


def _subject(
    model: nn.Module, preprocess: Callable[[Tensor], Tensor], images: Images, device: torch.device
) -> Subject:
    """Grey images are also offered as RGB, which is what most models want."""
    failures = []
    for channels in (images.shape[0], *([3] if images.shape[0] == 1 else [])):
        probe = with_channels(images.pixels[:MIN_IMAGES], channels).to(device) / 255
        try:
            return Subject(model, preprocess, probe)
        except Exception as error:
            failures.append(explain(error))
    raise InputError(
        f"The model cannot take images of {'×'.join(map(str, images.shape))}; set their size or "
        f"channels, or give a preprocess function. {failures[-1]}"
    )


def audit(
    model: nn.Module,
    cuts: str | Sequence[str],
    images: Any,
    *,
    weights: str | Path | None = None,
    preprocess: Callable[[Tensor], Tensor] | None = None,
    defenses: Sequence[str | Defense] = (),
    attacks: Sequence[str | Attack] = (),
    plugins: Sequence[str | Path] = (),
    size: int | None = None,
    channels: int | None = None,
    victims: int = 16,
    out: str | Path = DEFAULT_OUT,
) -> "pandas.DataFrame":
    """Attack the outputs of the named layers, and return a row per cut and defense.

    `images` is a path, a torch Dataset or arrays, with or without labels. `preprocess` maps a
    batch of images in [0, 1] to the model's input. The report goes to `out`/audit.html.
    """
    import pandas

    cuts = [cuts] if isinstance(cuts, str) else cuts
    require(
        isinstance(model, nn.Module), f"The model must be an nn.Module, not {type(model).__name__}"
    )
    require(not isinstance(model, torch.jit.ScriptModule), "A TorchScript model cannot be cut")
    require(bool(cuts), "Name at least one layer to cut at")
    require(victims >= 2, "At least two images must be attacked")
    require(size is None or 4 <= size <= 1024, "The size must be from 4 to 1024")
    for path in plugins:
        load_file(Path(path))
    defenders, attackers = _entrants(defenses, attacks)
    output, device = Output(out), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = copy.deepcopy(model)  # Hers keeps its mode, device and gradients.
    if weights is not None:
        load_weights(model, Path(weights).expanduser())
    model.to(device).float().eval().requires_grad_(False)

    geometry = Geometry(size, channels, largest_kept=512, largest_chosen=224)
    read = Reader(geometry, cache=output.cache).read(images, labelled=False)
    require(len(read.images) >= MIN_IMAGES, f"An audit needs at least {MIN_IMAGES} images")
    subject = _subject(model, preprocess or (lambda x: x), read.images, device)
    split = {cut: subject.split(cut) for cut in cuts}
    pooled = replace(read, held_out=torch.zeros_like(read.held_out))
    roles = divide(pooled, "auxiliary", {"victims": min(victims, len(read.images) // 4)}, seed=0)
    room = MAX_AUXILIARY_VALUES // subject.probe[0].numel()
    attacked, auxiliary = (
        Images(with_channels(part.pixels, subject.probe.shape[1]), part.labels).to(device)
        for part in (roles["victims"], roles["auxiliary"][:room])
    )
    subtitle = (
        f"{type(model).__name__} on {len(read.images):,} images of "
        f"{'×'.join(map(str, attacked.shape))}: {len(attacked)} are attacked, and the attacker "
        f"knows the model and {len(auxiliary):,} of the others."
    )
    notice(subtitle)
    bench, found = _Bench(attacked, auxiliary, len(read.class_names), attackers), []
    for cut, halves in split.items():
        for defense in defenders:
            with torch.enable_grad():
                found.append(bench.examine(cut, halves, defense))
            rows = as_json([finding.row() for finding in found])
            for name, text in (("audit.json", rows), (REPORT, findings.page(found, subtitle))):
                with replacing(output.folder / name) as draft:
                    draft.write_text(text, encoding="utf-8")
    return pandas.DataFrame([finding.row() for finding in found])
