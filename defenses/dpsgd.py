"""DP-SGD (Abadi et al., CCS 2016, arXiv:1607.00133), through Opacus.

Batches are Poisson samples. Each image's gradient over the whole model is clipped, and noise is
added to their sum. BatchNorm becomes GroupNorm, and no statistic of the images normalises them.
Shards are disjoint and a client trains at most once per epoch, so one client's (ε, δ), from the
Rényi accountant, holds for all. Pre-training on other images, as by `tl_dmi`, gets no noise.

The bound is for one record and one model's weights. It covers neither the activations, which
still cross the cut in the clear, nor what the images of a class have in common. The noise is
seeded, so this is for measuring the method, not for releasing a model.

Departure: the optimizer is the protocol's SGD with momentum, which only post-processes.
"""

import functools
import math
import warnings
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from arena import Defense, DefenseContext, Phase, SplitModel, register, require

MAX_GROUPS = 8


@functools.cache
def calibrate(epsilon: float, delta: float, rounds: int, epochs: int) -> tuple[float, float]:
    """The noise multiplier that stays within `epsilon`, and the epsilon that it spends."""
    from opacus.accountants import RDPAccountant
    from opacus.accountants.utils import get_noise_multiplier

    rate, steps, accountant = 1 / rounds, rounds * epochs, RDPAccountant()
    # Its search tries absurd amounts of noise, and warns that their bounds are loose.
    with warnings.catch_warnings(action="ignore"):
        noise = get_noise_multiplier(
            target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=steps
        )
        accountant.history = [(noise, rate, steps)]
        return noise, accountant.get_epsilon(delta)


@functools.cache
def lowest_epsilon(delta: float) -> float:
    """The lowest epsilon that the accountant can prove, with any noise and any training."""
    from opacus.accountants import RDPAccountant
    from opacus.accountants.utils import MAX_SIGMA

    accountant = RDPAccountant()
    accountant.history = [(MAX_SIGMA / 2, 1.0, 1)]
    with warnings.catch_warnings(action="ignore"):
        return float(accountant.get_epsilon(delta))


def _contiguous(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Opacus unfolds a convolution's input by strides, and silently misreads channels-last.

    A 1×1 map counts as contiguous in either layout, so only a copy resets its strides.
    """
    return inputs[0].clone(memory_format=torch.contiguous_format)


@register("dpsgd", version=1)
@dataclass
class DpSgd(Defense):
    """Differentially private training. It needs the `dp` extra.

    Source: Abadi et al., CCS 2016, arXiv:1607.00133
    Against: class inversion, though its proof is about single records
    Cost: one training, with a gradient per image
    """

    epsilon: float = 8.0
    delta: float = 1e-5
    clip: float = 1.0
    tunable = {"epsilon": (1000.0, 0.5)}

    def __post_init__(self) -> None:
        require(0.2 <= self.epsilon <= 1000, "epsilon must be from 0.2 to 1000")
        require(1e-12 <= self.delta < 1, "delta must be at least 1e-12 and below 1")
        require(self.clip > 0, "clip must be above 0")
        if find_spec("opacus") is None:
            raise ModuleNotFoundError("Opacus is not installed; run pip install opacus")
        # Every delta allows an epsilon of 1, and importing Opacus takes seconds.
        lowest = lowest_epsilon(self.delta) if self.epsilon < 1 else 0.0
        require(
            self.epsilon > lowest,
            f"no noise meets epsilon={self.epsilon:g} at delta={self.delta:g}; raise delta, or "
            f"epsilon to {math.ceil(100 * lowest) / 100:g}",
        )

    def plan(self, phases: list[Phase]) -> list[Phase]:
        return [replace(phase, sampling="poisson", fit_normalisation=False) for phase in phases]

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                # Groups of one channel would leave nothing of a vector or a 1×1 map.
                groups = math.gcd(MAX_GROUPS, layer.num_features // 2, layer.num_features)
                model.set_submodule(name, nn.GroupNorm(groups, layer.num_features))
            if hasattr(layer, "inplace"):  # Opacus's hooks forbid working in place.
                vars(layer)["inplace"] = False

    def setup(self, ctx: DefenseContext) -> None:
        from opacus import GradSampleModule

        phase = ctx.phase
        self.protects = phase is None or phase.data == "private"
        # Another part of a sum may have undone the plan that the proof needs.
        self.proven = bool(phase and phase.sampling == "poisson" and not phase.fit_normalisation)
        if not self.protects:
            return
        self.noise, self.spent = calibrate(self.epsilon, self.delta, ctx.rounds, ctx.epochs)
        self.expected_batch = len(ctx.data) / ctx.rounds
        for part in ctx.model.children():
            if not hasattr(part, "autograd_grad_sample_hooks"):  # Clients share the server.
                GradSampleModule(part)
                for layer in part.modules():
                    if isinstance(layer, nn.Conv2d):
                        layer.register_forward_pre_hook(_contiguous)

    def backward(self, losses: Tensor, model: SplitModel) -> None:
        from opacus.optimizers import DPOptimizer

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            losses.mean().backward()
        if not self.protects:
            return
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        samples = [getattr(weight, "grad_sample", None) for weight in weights]
        require(
            all(sample is not None and len(sample) == len(losses) for sample in samples),
            "dpsgd needs each image's gradient, which Opacus cannot find for a weight that another "
            "part of the sum added",
        )
        DPOptimizer(
            torch.optim.SGD(weights),
            noise_multiplier=self.noise,
            max_grad_norm=self.clip,
            expected_batch_size=self.expected_batch,
        ).pre_step()
        for weight in weights:
            vars(weight)["grad_sample"] = None

    def guarantee(self) -> str | None:
        if not (self.protects and self.proven):
            return None
        return f"weights (ε={math.ceil(100 * self.spent) / 100:g}, δ={self.delta:g})-DP"
