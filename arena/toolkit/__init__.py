"""Building blocks for plugins. The built-in ones use nothing else."""

from arena.api.model import evaluating
from arena.api.views import Prior, Target
from arena.scoring.pixels import mse, ssim
from arena.toolkit.critic import Critic
from arena.toolkit.decoder_training import train_decoder
from arena.toolkit.descent import descend, mismatch, total_variation
from arena.toolkit.gan import (
    Discriminator,
    Generator,
    Redrawing,
    gan_optimizers,
    generator_of,
    set_gan_rates,
)
from arena.toolkit.inverter_training import train_inverter
from arena.toolkit.inverters import Inverter, Level, as_map
from arena.toolkit.latent_search import (
    LossName,
    calibrated,
    cross_entropy_loss,
    identity_loss,
    margin_loss,
    search_distributions,
    search_points,
)
from arena.toolkit.mimicry import Mimic
from arena.toolkit.muon import Muon
from arena.toolkit.stand_in import StandIn, adam, forged_gradient, take_step
from arena.toolkit.variation import is_symmetric, pick, principal_components, wobble
from arena.training.augment import augment
from arena.training.deployment import batch_size, in_batches
from arena.training.schedules import decay

__all__ = [
    "Critic",
    "Discriminator",
    "Generator",
    "Inverter",
    "Level",
    "LossName",
    "Mimic",
    "Muon",
    "Prior",
    "Redrawing",
    "StandIn",
    "Target",
    "adam",
    "as_map",
    "augment",
    "batch_size",
    "calibrated",
    "cross_entropy_loss",
    "decay",
    "descend",
    "evaluating",
    "forged_gradient",
    "gan_optimizers",
    "generator_of",
    "identity_loss",
    "in_batches",
    "is_symmetric",
    "margin_loss",
    "mismatch",
    "mse",
    "pick",
    "principal_components",
    "search_distributions",
    "search_points",
    "set_gan_rates",
    "ssim",
    "take_step",
    "total_variation",
    "train_decoder",
    "train_inverter",
    "wobble",
]
