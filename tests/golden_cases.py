"""The computations behind the golden results.

Each group yields cases as (name, figures). A case named after a built-in, such as `attack l0`,
plays no other one. Budgets are a few steps, so that rounding has no time to grow.
"""

import functools
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import golden_plugins as toys
import torch
import torch.nn.functional as F
from torch import nn

import arena
from arena import Attack, AttributeView, Context, Defense, LinkageView, Model, Score, toolkit
from arena.api.defense import overrides
from arena.api.images import Images
from arena.api.model import SplitModel
from arena.auditing.grades import likeness
from arena.data.collection import Geometry
from arena.data.reading import Reader
from arena.engine import tournament as play_module
from arena.engine.stages.stage import StageInputs
from arena.models import pretrained as timm_models
from arena.plugins import registry
from arena.plugins.entrants import resolve
from arena.plugins.registry import name_of
from arena.scoring import alignment, classes, recognition
from arena.scoring.edges import edges
from arena.scoring.reconstructions import measure
from arena.seeding import stream
from support import AUDITS_ONLY, Arena, SilentPublisher, played_in

# Values are written out, so that a new default changes no golden.
PROTOCOL = """
accuracy_budget = 100
data = { size = 12, test = 0.1, validation = 0.1, auxiliary = 0.2, source = 0.1 }
model = { name = "smooth", cut = 1 }
forged = { honest_runs = 1 }
[training]
epochs = 2
clients = 2
batch_size = 10
lr = 0.05
schedule = "steps"
precision = "float32"
augment = ["crop", "flip", "rotate"]
[activations]
images = 4
doublings = 0
rank_by = "distance"
[classes]
private = 5
images_per_class = 2
extra_models = [{ name = "smooth", cut = 1 }]
evaluator = { name = "flat" }
evaluator_images = 0.1
evaluator_epochs = 1
gan = { width = 4, steps = 4, batch_size = 8, critic_steps = 2, lr = 0.002, critic_lr = 0.002 }
"""
SEATED = "steps=2, decoder_steps=2"
BUDGETS = {
    **dict.fromkeys(["l0", "l1", "l2", "l3"], "steps=2"),
    **dict.fromkeys(["optimize", "gmi", "kedmi", "plgmi", "portrait"], "steps=3"),
    **dict.fromkeys(["sdar", "pcat", "fora", "fsha", "urvfl"], SEATED),
    "refiner": "steps=3, rounds=2, width=8",
    "unsplit": "rounds=2, steps=2",
    "gan_prior": "latent_steps=2, steps=2",
    "ppa": "steps=2, samples=20, candidates=2, crops=2",
    "ifgmi": "steps=2, samples=20, block_steps=2",
    "brepmi": "queries=300",
    "multi_target": "targets=2, steps=3",
    "lomma": "steps=3, students=1, distill_steps=2",
    "splitguard": "start=0, share=0.5",
    "splitout": "batches=3, window=3",
    "scrutinizer": "period=4",
    "advnoise": "surrogate=l0, steps=2",
    "attacker_aware": "inverter=l0, warmup_steps=2",
    "label_smoothing": "alpha=-1",
    "nopeek": "alpha=20",
    "bido": "image_weight=1, label_weight=10",
    "shredder": "steps=3",
    "disco": "proxy=l0",
    "trained": 'model="golden_plugins:halves"',
    "bottleneck": "channels=2",
    "ressfl": "channels=2, expert=l0, warmup_steps=2",
}
TIMM = "timm/test_resnet.r160_in1k"
_SCORES = [f"score {name}" for name in registry.built_in(Score)]
ALSO_PLAYED = {
    "audit": ["attack linkage", "attack attribute", *_SCORES],
    "tuning": ["attack refiner"],
}
"""The built-ins that the engine itself plays in these cases."""


def summary(tensor):
    """The deviation, the mean and three fixed projections, which any change of the values moves."""
    values = tensor.detach().double().flatten()
    places = torch.arange(1, len(values) + 1).double()
    waves = torch.cos(torch.tensor([[0.71], [1.37], [2.93]]).double() * places.square())
    projections = waves @ (values - values.mean()) / len(values) ** 0.5
    return [values.std().item(), values.mean().item(), *projections.tolist()]


def ends(curves):
    return {name: [max(map(abs, own)), own[0], own[-1]] for name, own in curves.items() if own}


@functools.cache
def digits():
    return Reader(Geometry(size=12)).read("digits").images[::25]


def scenes(count, side=16):
    return F.interpolate(torch.rand(count, 3, 5, 5), (side, side), mode="bicubic").clamp(0, 1)


def disguised(images):
    """The images mirrored, turned, zoomed, shifted, relit and a little noisy."""
    warp = torch.tensor([[-1.03, 0.2, 0.06], [0.2, 1.03, -0.09]]).expand(len(images), 2, 3)
    moved = F.grid_sample(images, F.affine_grid(warp, images.shape, False), align_corners=False)
    return (0.9 - 0.7 * moved + 0.02 * torch.randn_like(moved)).clamp(0, 1)


def specs(kind):
    names = sorted(registry.built_in(kind).keys() - AUDITS_ONLY)
    return [f"{name}({BUDGETS.get(name, '')})" for name in names]


@contextmanager
def played(defenses, attacks, **settings):
    """A tournament's contests, their matches, and a bench that reads their stages."""
    with (
        tempfile.TemporaryDirectory() as folder,
        registry.setting_aside(),
        mock.patch.object(play_module, "Publisher", SilentPublisher),
    ):
        for plugin in (toys.Smooth, toys.Flat, toys.Distance):
            arena.register(plugin.__name__.lower())(plugin)
        (protocol := Path(folder, "golden.toml")).write_text(PROTOCOL)
        data = {"images": digits().pixels, "labels": digits().labels}
        game = Arena(Path(folder, "out"), data, str(protocol))
        tournament = game.prepare(defenses, attacks, scores=["distance"], **settings)
        outcome = tournament.play(serial=True)
        assert outcome.failed == 0
        inputs = StageInputs(tournament.plan.resolved.splits, tournament.output.results)
        yield tournament.plan.groups, played_in(tournament, outcome), inputs


def released(inputs, planned_group):
    sent = inputs.tensors(planned_group.release)["activations"]
    return {"sent": summary(sent), **ends(inputs.values(planned_group.release).curves)}


def answered(inputs, planned_match):
    answer = inputs.tensors(attempt := planned_match.stage.attempt)
    images = answer["reconstructions"] if isinstance(answer, dict) else answer
    return {"images": summary(images), **ends(inputs.cache.stage_result(attempt.key).curves)}


def prefixed(prefix, figures):
    return {f"{prefix}: {name}": values for name, values in figures.items()}


def numbers(scores):
    return {name: [value] for name, value in scores.items() if isinstance(value, int | float)}


def defenses():
    every = resolve(Defense, specs(Defense), {})
    detectors = [one.plugin for one in every if overrides(one.plugin, "judge_gradient")]
    others = [one.plugin for one in every if one.plugin not in detectors]
    # A detector says nothing until it has seen a dozen steps.
    longer = {"training__clients": 1, "training__epochs": 5}
    faster = {"training__lr": 0.2, "training__epochs": 3}  # Some losses begin late in training.
    for some, settings in ((detectors, longer), (others, faster)):
        with played(some, [toys.Blank()], **settings) as (groups, _, inputs):
            for match_group, planned_group in groups.items():
                yield (
                    f"defense {name_of(type(match_group.defense.plugin))}",
                    released(inputs, planned_group),
                )


def attacks():
    found = {}
    # Only noise makes `linear` draw more than once.
    for defenses, some in (([], specs(Attack)), ([toys.Keyed()], ["linear"])):
        with played(defenses, some) as (groups, _, inputs):
            for match_group, planned_group in groups.items():
                for planned_match in planned_group.planned_matches:
                    figures = found.setdefault(
                        f"attack {name_of(type(planned_match.attack.plugin))}", {}
                    )
                    figures |= prefixed(match_group.defense.label, answered(inputs, planned_match))
    yield from found.items()


def audit_attacks():
    images, labels = digits().floats(), digits().labels
    client = nn.Sequential(*toys.Smooth().blocks(1)).eval()

    def encode(x):
        return client(x) + 0.01 * torch.randn(len(x), 8, 3, 3)

    def alter(x):
        return x.roll(1, 3) * 0.9

    own, victims = images[::2], images[1::8]
    known = {"activations": encode(victims), "auxiliary": own, "encode": encode, "client": client}
    views = {
        "linkage": LinkageView(gallery=alter(victims), alter=alter, **known),
        "attribute": AttributeView(auxiliary_labels=labels[::2, None], **known),
    }
    for name, view in views.items():
        with stream(name):
            answer = registry.lookup(Attack, name)().run(view, Context())
        yield f"attack {name}", {"answer": summary(answer)}


def measured(score):
    with stream("score"):
        guesses = disguised(originals := scenes(4))
    found = measure(score, guesses, originals)
    return {"summary": [found.summary], "mean": [found.per_image.mean().item()]}


def scores():
    for name, score in registry.built_in(Score).items():
        yield f"score {name}", measured(score())


def outputs(model):
    """What each block gives while it trains, which also tells where the model can be cut."""
    with stream("model"), torch.no_grad():
        x, split, found = scenes(4, 32), SplitModel(model, 1, (3, 32, 32), 5), {}
        for index, block in enumerate([split.client, *split.server, split.neck, split.classifier]):
            found[index] = summary(x := block(x))
    return {"client": found[0], "logits": found[index], "spreads": [f[0] for f in found.values()]}


def models():
    for name, model in registry.built_in(Model).items():
        yield f"model {name}", outputs(model(width=0.25))


def pretrained():
    import timm

    weights = timm.create_model(TIMM.removeprefix("timm/")).state_dict()
    for name, weight in weights.items():  # They must not depend on how timm draws its own.
        if weight.is_floating_point():
            with stream(name):
                weight.copy_(0.1 * torch.randn_like(weight) + (weight.ndim == 1))
    try:
        with mock.patch.object(timm_models, "_weights", lambda name: (weights, "made up")):
            yield f"model {TIMM}", outputs(registry.lookup(Model, TIMM)(size=64))
    finally:
        timm_models._blocks.cache_clear()


def tracks():
    """The engine, the public GAN and most of the toolkit, under plugins of the tests' own."""
    attacks = [toys.Descent(), toys.Sampler(), toys.Cloner(), toys.Searcher(), toys.Searcher(True)]
    attacks += [toys.Asker(), toys.Imitator(2, 2, 2), toys.Hijacker()]
    # Rounding can swap two places in a line-up of such vague images, so `scoring` covers that.
    others = ("recovered", "recognition", *registry.built_in(Score))
    found = {}
    settings = {"activations__doublings": 1, "activations__epochs": None}
    with played([toys.Keyed()], attacks, **settings) as (groups, _, inputs):
        for match_group, planned_group in groups.items():
            defense, figures = (
                match_group.defense.label,
                found.setdefault(match_group.track.name, {}),
            )
            price, alone = map(inputs.values, (planned_group.release, planned_group.client_alone))
            costs = {name: cost for name, cost in price.costs.items() if "seconds" not in name}
            figures |= prefixed(
                defense, released(inputs, planned_group) | numbers(vars(price) | costs)
            )
            figures |= prefixed("the client alone", ends(alone.curves))
            for planned_match in planned_group.planned_matches:
                attack = planned_match.attack.label
                scores = inputs.values(planned_match.stage).scores
                own = answered(inputs, planned_match) | numbers(scores)
                own = {name: v for name, v in own.items() if not any(w in name for w in others)}
                figures |= prefixed(f"{attack} against {defense}", own)
    for name, figures in found.items():
        yield f"track {name}", figures


def federation():
    """The options of training that the other cases leave at rest."""
    options = {"clients": 3, "participation": 0.7, "class_share": 0.6, "average": "round"}
    settings = {f"training__{key}": value for key, value in options.items()}
    with played([], [toys.Blank()], **settings) as (groups, _, inputs):
        yield "federation", released(inputs, *groups.values())
    with played([], [toys.Blank()], training__schedule="linear") as (groups, _, inputs):
        yield "linear schedule", released(inputs, *groups.values())


def tuning():
    settings = {"defaults__refiner": {"steps": 2, "rounds": 1, "width": 4}}
    with registry.setting_aside():
        arena.register("keyed")(toys.Keyed)
        with played(["keyed(noise=tune(0.1, 0.2))"], [toys.Blank()], **settings) as (_, matches, _):
            (search,) = (match.search for match in matches.values() if match.search)
    yield (
        "tuning",
        {"points": [v for point in search.points for v in (point.score, point.accuracy)]},
    )


def inverters():
    images = digits().floats()[::4]
    client = toys.Smooth().blocks(1)[0].eval().requires_grad_(False)
    for level, recipe in (("l0", "fast"), ("l1", "paper"), ("l2", None), ("l3", None)):
        with stream(level):
            inverter = toolkit.Inverter(level, (6, 6, 6), (1, 12, 12))
            if recipe:  # The large ones have so many ReLUs that rounding would tip some.
                toolkit.train_inverter(inverter, client, images, steps=2, recipe=recipe)
        yield f"toolkit inverter {level}", {"images": summary(inverter(client(images[:4])))}
    shapes = [(2, 30), (2, 17, 8), (2, 16, 8), (2, 6, 5)]
    yield "toolkit as_map", {str(s): summary(toolkit.as_map(torch.randn(s))) for s in shapes}
    generator, critic = toolkit.Generator((3, 40, 24), 2), toolkit.Discriminator((3, 40, 24), 2, 3)
    yield "toolkit gan", {"logits": summary(critic(generator.sample(4)))}


def decoders():
    """`train_decoder` on each of its paths: by position, flat, and on a cropped map."""
    images = digits().floats()[::2]
    client = toys.Smooth().blocks(1)[0].eval().requires_grad_(False)
    order = torch.randperm(6 * 6 * 6)

    def noisy(x):
        return client(x) + 0.02 * torch.randn(len(x), 6, 6, 6)

    encoders = {
        "noisy": (noisy, client),
        "shuffled": (lambda x: noisy(x).flatten(1)[:, order].view(-1, 6, 6, 6), client),
        "cropped": (lambda x: client(x)[..., :5, :5], client),
    }
    for name, (encode, bare) in encoders.items():
        with stream(name):
            ctx = Context()
            decode = toolkit.train_decoder(
                encode, bare, images, steps=4, rounds=2, width=8, ctx=ctx
            )
            found = {"images": summary(decode(encode(images[:8]))), **ends(ctx.curves)}
        yield f"toolkit decoder {name}", found


def scoring():
    guesses = disguised(originals := scenes(4, 40))
    aligned = alignment.align(guesses, originals)
    errors = toolkit.mse(aligned, originals)
    half = alignment.exposed_half(errors, originals)
    figures = {"images": summary(aligned), "errors": [half, *errors.tolist()]}
    # These reach the limits on sharpening and on gain.
    sharp = digits().floats()[::50]
    for name, beyond in (("blurred", F.avg_pool2d(sharp, 3, 1, 1)), ("faint", sharp / 4)):
        figures[name] = [toolkit.mse(alignment.align(beyond, sharp), sharp).mean().item()]
    yield "scoring alignment", figures
    yield "scoring ssim", {"values": toolkit.ssim(aligned, originals).tolist()}

    # The class track's case has too few classes and successes for these scores.
    model = SplitModel(toys.Flat(), 1, (1, 12, 12), 20).eval()
    evaluator, pixels = toolkit.Target(model.client, model, 20), digits().pixels
    labels = evaluator(digits().floats()).argmax(1)
    known = Images(pixels, labels, pixels[:, 0, 6, 4:7] > 100)
    judge = classes.Judge(evaluator, classes.reference_of(evaluator, known, known, known))
    with torch.no_grad():
        yield "scoring classes", numbers(judge.score(0.8 * digits().floats(), labels))
    line_up = recognition.line_up(edges, [digits()[::2]], digits()[1::4], 10)
    found = line_up.recognition(edges, digits()[3::4].floats(), digits()[3::4].labels)
    yield "scoring recognition", {"mean": [found.mean().item()], "bars": summary(line_up.strangers)}


def audit():
    model = nn.Sequential(*toys.Smooth().blocks(1), nn.Flatten(), nn.Linear(72, 10))
    data = {"images": digits().pixels[::2], "labels": digits().labels[::2] // 5}
    with tempfile.TemporaryDirectory() as out:
        rows = arena.audit(model, "0", data, attacks=[toys.Descent()], victims=4, out=out)
    names = ["mse", "aligned_mse", "detail", "linkage", "attribute"]
    figures = {name: [float(rows[name][0])] for name in names}
    for name in sorted(likeness.SCORES.keys() - registry.built_in(Score).keys()):
        figures[f"{name} of a disguise"] = measured(likeness.SCORES[name])["summary"]
    yield "audit", figures


GROUPS = [defenses, attacks, audit_attacks, scores, models, pretrained]
GROUPS += [tracks, federation, tuning, inverters, decoders, scoring, audit]


def figures_of(group):
    # A bias before a normalisation has a gradient of pure rounding error, which Adam's usual
    # epsilon turns into full steps. Results would then differ between processors by a third.
    steady = functools.partialmethod(torch.optim.Adam.__init__, eps=1e-4)
    with stream(group.__name__), mock.patch.object(torch.optim.Adam, "__init__", steady):
        return dict(group())
