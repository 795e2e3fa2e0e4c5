"""The priors, losses and searches of the class attacks, on problems whose answers are known."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from arena import ClassView, Context, Images, Step, toolkit
from arena.api.images import to_bytes
from arena.api.views import GanBudget
from arena.attacks import ifgmi, portrait, ppa
from arena.defenses.trap_mid import TrapMid
from arena.toolkit import Generator, Prior, Target, identity_loss
from arena.toolkit.gan import load_public_gan, train_public_gan
from arena.training.recipe import defense_context


def scenes(count, side=12):
    """Smooth images that vary in nine ways."""
    return F.interpolate(torch.rand(count, 1, 3, 3), (side, side), mode="bilinear")


def matcher(templates, scale=1.0):
    """A target whose logits say how much an image has of each template."""
    layers = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(144, len(templates)))
    centred = scale * (templates - 0.5).flatten(1)
    values = [torch.ones(1, 1, 1, 1), torch.tensor([-0.5]), centred, torch.zeros(len(templates))]
    layers.requires_grad_(False).load_state_dict(
        dict(zip(layers.state_dict(), values, strict=True))
    )
    model = SimpleNamespace(finish=lambda z: (z, z))
    return Target(layers, model, len(templates))


def view_of(target, labels, prior=None):
    return ClassView(
        labels=labels, targets=[target], public=scenes(100), prior=prior, gan_budget=None
    )


def test_the_margin_still_pulls_where_the_cross_entropy_has_saturated():
    logits, label = torch.tensor([[60.0, 3.0, 3.0]], requires_grad=True), torch.tensor([0])
    assert toolkit.margin_loss(logits, label).item() == pytest.approx(3 * math.log(2) - 57)
    margin, entropy = (
        torch.autograd.grad(identity_loss([lambda x: x], name)(logits, label), logits)[0]
        for name in ("margin", "cross_entropy")
    )
    assert margin[0].tolist() == pytest.approx([-1, 0.5, 0.5])
    assert entropy.abs().max() < 1e-9


def test_a_short_distributional_search_ends_where_the_pull_balances_the_margin():
    prior = Prior(generate=lambda z: z, realism=lambda x: 0 * x.sum(1), latent_size=2)
    loss, labels = identity_loss([lambda x: x], "margin"), torch.tensor([0, 1]).repeat(5)
    found = toolkit.search_distributions(prior, loss, labels, 200, Context(), pull=0.5)
    torch.testing.assert_close(found, 4.0 * F.one_hot(labels) - 2, atol=0.7, rtol=0)


def test_principal_components_whiten_the_images_and_span_them():
    images = scenes(200)
    found = toolkit.principal_components(images, 9, 0, mirror=False)
    codes = found.encode(images)
    torch.testing.assert_close(codes.T.cov(), torch.eye(9), atol=0.25, rtol=0)
    redrawn = found.mean + torch.tensordot(codes * found.deviations, found.axes, 1)
    torch.testing.assert_close(redrawn, images, atol=1e-3, rtol=0)
    blank = toolkit.principal_components(torch.zeros(1, 1, 4, 4), 100, 0.1, mirror=True)
    assert blank.encode(torch.ones(1, 1, 4, 4)).isfinite().all()


def test_only_images_that_are_symmetric_as_a_whole_are_mirrored():
    images = scenes(500)
    assert toolkit.is_symmetric(images)
    assert not toolkit.is_symmetric(images * torch.linspace(0.3, 1, 12))


def test_a_briefly_trained_prior_draws_varied_images_without_grain():
    budget = GanBudget(width=8, steps=80, batch_size=32, lr=5e-4, critic_lr=2e-3, critic_steps=1)
    public = scenes(200)
    weights = train_public_gan(public, budget, Context())
    prior = load_public_gan(weights, public.shape[1:], budget.width, "cpu")
    drawn = prior.generate(torch.randn(200, prior.latent_size))
    smooth = toolkit.principal_components(public, 9, 0, mirror=False)
    along = (smooth.encode(drawn) * smooth.deviations).var(0).sum()
    assert along > 0.7 * drawn.var(0).sum()
    assert along > 0.2 * public.var(0).sum()
    # KED-MI goes on training this generator, and must give each image a latent that redraws it.
    latents = toolkit.Redrawing(public, prior.generate).components.encode(public)
    assert F.mse_loss(prior.generate(latents), public) < 0.5 * public.var(0).mean()


@pytest.mark.parametrize("shape", [(1, 12, 12), (3, 40, 24)])
def test_a_generators_blocks_make_up_the_generator(shape):
    generator, z = Generator(shape, 2).eval(), torch.randn(2, Generator.latent_size)
    assert torch.equal(ifgmi._through(generator.blocks(), z), generator(z))


def test_portrait_draws_each_label_its_class_at_any_scale_of_the_logits():
    templates, labels = torch.full((4, 1, 12, 12), 0.5), torch.tensor([2, 2, 0, 3, 1])
    for label, template in enumerate(templates):
        template[:, 3 * label : 3 * label + 3] = 1
    found = []
    for scale in (1, 1000):
        torch.manual_seed(1)
        found.append(
            portrait.Portrait(40).run(view_of(matcher(templates, scale), labels), Context())
        )
    assert torch.equal(matcher(templates)(found[0]).argmax(1), labels)
    torch.testing.assert_close(*found, atol=0.01, rtol=0)


def test_portraits_strangeness_by_hand():
    usual = torch.tensor([[1.0], [2.0]])  # The mean is 1, and so is the variance.
    assert portrait.strangeness(usual, usual) == 0
    wide = portrait.strangeness(torch.tensor([[3.0], [13.0]]), usual)
    assert wide.item() == pytest.approx(2**2 + 4 - 1 - math.log(4), rel=0.01)
    assert portrait.strangeness(0 * usual, 0 * usual) == 0


def test_ppa_by_hand():
    loss = ppa.poincare_loss(torch.tensor([[3.0, -1.0]]), torch.tensor([0]))
    apart, room = 0.2499**2 + 0.25**2, (1 - 0.625) * (1 - 0.9999**2)
    assert loss.item() == pytest.approx(math.acosh(1 + 2 * apart / room), rel=1e-3)
    scores = torch.tensor([[0.1, 0.9], [0.8, 0.2], [0.5, 0.7]])
    assert ppa.best_of_each_class(scores, torch.tensor([0, 1, 0, 1])).tolist() == [1, 0, 2, 2]


def test_ifgmi_projects_into_the_ball_by_hand():
    offsets = torch.tensor([[3.0, -2.0, 0.5], [0.1, -0.2, 0.3], [1.0, 1.0, 1.0]])
    found = ifgmi.within_ball(offsets, torch.tensor([3.0, 1.0, 0.0]))
    torch.testing.assert_close(found, torch.tensor([[2, -1, 0], [0.1, -0.2, 0.3], [0, 0, 0]]))


def test_ifgmi_leaves_the_generators_range_only_within_its_radius():
    generator = Generator((1, 12, 12), 4).requires_grad_(False)
    for _ in range(50):  # Its normalisation learns the scale of its layers.
        generator.sample(8)
    generator.eval()
    prior = Prior(generate=generator, realism=None, latent_size=generator.latent_size)
    target, labels = matcher(scenes(3)), torch.arange(3)
    view = view_of(target, labels, prior)

    def loss_of(attack):
        torch.manual_seed(0)
        return toolkit.margin_loss(target(attack.run(view, Context())), labels).mean().item()

    plain = loss_of(ppa.Ppa(3, samples=10, candidates=1))
    assert loss_of(ifgmi.IfGmi(3, samples=10, radius=0)) == pytest.approx(plain, abs=1e-4)
    assert loss_of(ifgmi.IfGmi(3, samples=10, radius=0.5)) < plain - 0.01


def test_trap_mid_teaches_a_trigger_for_each_class_and_keeps_the_task():
    def batch():
        y = torch.randint(3, (32,))
        return 0.5 * scenes(32) + 0.25 * y.view(-1, 1, 1, 1), y

    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 32), nn.ELU(), nn.Linear(32, 3))
    model.image_shape, defense = (1, 12, 12), TrapMid(alpha=0.3, beta=0.5)
    data = Images(to_bytes(scenes(100)), torch.zeros(100))
    ctx = defense_context(model, data, 3, torch.device("cpu"))
    defense.build(model, ctx), defense.setup(ctx)
    first, optimizer = defense.triggers.clone(), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        x, y = batch()
        step = Step(x=x, y=y, z=x, features=x, logits=model(x), progress=0)
        optimizer.zero_grad()
        (F.cross_entropy(step.logits, y) + defense.loss(step)).backward()
        optimizer.step()
    x, y = batch()
    wrong = (y + 1) % 3
    assert (model(x).argmax(1) == y).float().mean() > 0.7
    assert (model(x.lerp(defense.triggers[wrong], 0.3)).argmax(1) == wrong).float().mean() > 0.7
    assert (defense.triggers - first).abs().mean() > 0.05
