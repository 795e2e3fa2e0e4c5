"""How long an audit may take, from timing a few passes on this machine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from arena.api.attack import Attack
from arena.api.views import LabelView
from arena.attacks.inverters import TrainedInverter
from arena.attacks.optimize import Optimize
from arena.attacks.refiner import Refiner
from arena.auditing.model.cuts import Cut
from arena.auditing.planning.release import ANSWERS, GUIDE_IMAGES, MOST_DRAWS
from arena.auditing.planning.track import ResolvedAudit
from arena.auditing.published.planning import ResolvedWeights
from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.planning.searching import USUAL_GUIDED, USUAL_TRIALS
from arena.notices import duration
from arena.seeding import stream
from arena.toolkit import Discriminator, Generator, Inverter, as_map, batch_size
from arena.tracks.catalogue import view_of

GAN_PASSES = 5
"""A step of a GAN costs about as much as this many passes through both its networks."""


@dataclass(frozen=True)
class _Pace:
    """Each field is in seconds for one image."""

    forward: float
    both_ways: float
    decoder: float
    """A training step of a small decoder."""
    server: float


def _timed(work: Callable[[], object], count: int, device: torch.device) -> float:
    times = []
    for _ in range(3):  # The first pass also sets things up.
        start = time.monotonic()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.monotonic() - start)
    return min(times) / count


@torch.enable_grad()
def _pace(cut: Cut) -> _Pace:
    count, device = min(16, batch_size(cut.probe)), cut.probe.device
    x = cut.probe[torch.arange(count) % len(cut.probe)]
    sent = cut.client(x).detach()
    z = as_map(sent.real)
    decoder = Inverter("l1", z.shape[1:], x.shape[1:]).to(device)

    def both_ways() -> None:
        if cut.has_gradient:
            cut.client(x.clone().requires_grad_()).abs().sum().backward()

    # New pixels each time, since a batch that was seen before is remembered.
    works = (lambda: cut.client(torch.rand_like(x)), both_ways, lambda: decoder(z).sum().backward())
    server = _timed(lambda: cut.server(sent + torch.rand_like(sent)), count, device)
    forward, gradient, training = (_timed(work, count, device) for work in works)
    return _Pace(forward, gradient, training, server)


def _attack_seconds(attack: Attack, resolved: ResolvedAudit, pace: _Pace) -> float:
    known = min(len(resolved.splits["auxiliary"]), 512)
    attacked = resolved.protocol.activations.images + resolved.held_out
    # Encoding the attacker's images, and aligning the answers, which costs about as a decoder does.
    seconds = (known + attacked) * pace.forward + 8 * attacked * pace.decoder
    if isinstance(attack, Optimize):
        seconds += attack.steps * attacked * pace.both_ways
    elif isinstance(attack, Refiner):
        batch = 2 if math.prod(resolved.cut.probe.shape[2:]) > 96**2 else attack.batch_size
        per_image = pace.forward + attack.rounds * (pace.both_ways + pace.decoder / 2)
        seconds += (attack.steps * batch + attacked) * per_image + 256 * pace.forward
    elif isinstance(attack, TrainedInverter):
        size = {"l2": 3, "l3": 12}.get(attack.level, 1)
        seconds += attack.steps * 8 * size * pace.decoder
    return seconds


def _contest_seconds(group: MatchGroup, pace: _Pace) -> float:
    resolved = group.resolved
    assert isinstance(resolved, ResolvedAudit)
    seconds = sum(_attack_seconds(attack.plugin, resolved, pace) for attack in group.attacks)
    seconds *= 2  # Unless a copy is exact, each budget is doubled at least once.
    if group.defense.ranges:
        answers = min(ANSWERS, MOST_DRAWS * len(resolved.splits["auxiliary"]))
        seconds += USUAL_TRIALS[False] * answers * (pace.forward + 2 * pace.server)
        seconds += USUAL_GUIDED * (16 * pace.decoder + GUIDE_IMAGES * pace.forward)
    return seconds


@torch.enable_grad()
def _weights_seconds(group: MatchGroup, resolved: ResolvedWeights, plan: Plan) -> float:
    """Every attack counts. The small networks are reckoned in passes through a GAN."""
    if not plan.groups[group].awaited:
        return 0.0
    splits, section, model = resolved.splits, resolved.protocol.classes, resolved.classifier
    device, shape = model.subject.probe.device, splits["public"].shape
    x = splits["public"][: max(4, min(32, batch_size(model.subject.probe)))].floats().to(device)
    generator = Generator(shape, section.gan.width).to(device)
    critic = Discriminator(shape, section.gan.width).to(device)

    def both_ways() -> None:
        if (logits := model.logits(x.clone().requires_grad_())).requires_grad:
            logits.sum().backward()

    forward = _timed(lambda: model.logits(x), len(x), device)
    gradient = _timed(both_ways, len(x), device)
    small = _timed(lambda: critic(generator.sample(32)).sum().backward(), 32, device)
    images, public = splits.classes() * section.images_per_class, len(splits["public"]) * forward
    gan = GAN_PASSES * section.gan.steps * section.gan.batch_size * small
    judge = section.evaluator_epochs * len(splits["evaluator_training"]) * small * (not group.seed)
    seconds = gan + judge + public
    for attack in (entrant.plugin for entrant in group.attacks):
        asks, steps = view_of(type(attack)) is LabelView, getattr(attack, "steps", 0)
        searching = (
            attack.queries * (forward + small / 6) if asks else steps * (gradient + small / 2)
        )
        seconds += images * searching + public + len(attack.needs()) * (gan / 2 + public)
    return seconds


def forecast(plan: Plan) -> str:
    paces: dict[Cut, _Pace] = {}
    seconds = 0.0
    for group, planned_group in plan.groups.items():
        if isinstance(group.resolved, ResolvedWeights):
            with stream("audit probe"):
                seconds += _weights_seconds(group, group.resolved, plan)
        elif isinstance(group.resolved, ResolvedAudit) and planned_group.awaited:
            if (cut := group.resolved.cut) not in paces:
                with stream("audit probe"):
                    paces[cut] = _pace(cut)
            seconds += _contest_seconds(group, paces[cut])
    return (
        f"Expect about {duration(max(1.0, seconds))}: less if a leak is soon found or part is "
        "cached, and more if a budget is doubled again or a control is needed."
    )
