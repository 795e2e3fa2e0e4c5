"""Training VGG-11 at cut 2 with batches of 128: our loop against a plainly written one.

python benchmarks/training.py aware   One client; C8-S1 against L3.
python benchmarks/training.py plain   Two clients, with augmentation.

`--beside FOLDER` also times the loop of the checkout in that folder, and `--profile` only says
where our time goes. Each loop has its checkout's default precision. It runs on CUDA if there is
one, and otherwise on one CPU thread, whose processor time is counted. The images are noise.
"""

import argparse
import copy
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from arena import Context, Defense, Images, SplitModel
from arena.defenses.attacker_aware import AttackerAware
from arena.defenses.bottleneck import Bottleneck
from arena.models.vgg import Vgg11
from arena.toolkit import Inverter
from arena.training.federated import Federation, average
from arena.training.recipe import Blueprint, Recipe, plan_phases

BATCH, CLASSES, REPEATS = 128, 100, 5
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Epoch = Callable[[], object]


def build(defenses: list[Defense], data: Images) -> SplitModel:
    model = Blueprint(Vgg11(), 2, 0).build(defenses, data, CLASSES, DEVICE)[0]
    return model.to(memory_format=torch.contiguous_format)


def sgd(*modules: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(nn.ModuleList(modules).parameters(), 0.01, 0.9, weight_decay=5e-4)


def ours(defenses: list[Defense], data: Images, clients: int, recipe: Recipe) -> Epoch:
    model, hooks = Blueprint(Vgg11(), 2, 0).build(defenses, data, CLASSES, DEVICE)
    (phase,) = plan_phases(Defense(), REPEATS + 1, clients, 0.01)
    federation = Federation(model, hooks, data.to(DEVICE), CLASSES, phase, recipe, Context(DEVICE))
    return federation.epochs().__next__


def convolved_ssim(a: Tensor, b: Tensor) -> Tensor:
    taps = torch.exp(-((torch.arange(11.0, device=DEVICE) - 5) ** 2) / 4.5)
    window = (torch.outer(taps, taps) / taps.sum() ** 2).repeat(3, 1, 1, 1)
    ma, mb, aa, bb, ab = (
        F.conv2d(x, window, padding=5, groups=3) for x in (a, b, a * a, b * b, a * b)
    )
    above = (2 * ma * mb + 1e-4) * (2 * (ab - ma * mb) + 9e-4)
    ratio: Tensor = above / ((ma**2 + mb**2 + 1e-4) * (aa - ma**2 + bb - mb**2 + 9e-4))
    return ratio.mean()


def plain_aware(data: Images) -> Epoch:
    model = build([Bottleneck()], data)
    rival = Inverter("l3", model.cut_shape, data.shape).to(DEVICE)
    # Inverter lays its input out channels-last, which a plain one would not.
    layers = nn.Sequential(rival.body, rival.last, nn.Sigmoid())
    optimizer, rival_optimizer = sgd(model), torch.optim.Adam(rival.parameters(), 1e-3)

    def epoch() -> None:
        for x, y in data.to(DEVICE).batches(BATCH):
            z = model.eval().client(x).detach()
            rival_optimizer.zero_grad()
            (-convolved_ssim(layers.train()(z), x)).backward()
            rival_optimizer.step()
            z = model.train().client(x)
            penalty = (convolved_ssim(layers.eval()(z), x) - 0.5).relu()
            optimizer.zero_grad()
            (F.cross_entropy(model.finish(z)[1], y) + 0.3 * penalty).backward()
            optimizer.step()

    return epoch


class Augmented(Dataset[tuple[Tensor, Tensor]]):
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.RandomRotation(15),
            transforms.ToTensor(),
        ]
    )

    def __init__(self, data: Images) -> None:
        self.pixels, self.labels = data.pixels.permute(0, 2, 3, 1).contiguous().numpy(), data.labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def plain_federated(data: Images) -> Epoch:
    model, workers = build([], data), 4 if DEVICE.type == "cuda" else 0
    clients = [model.client, copy.deepcopy(model.client)]
    server, optimizers = sgd(model.server, model.neck, model.classifier), list(map(sgd, clients))
    loaders = [
        DataLoader(Augmented(data[half::2]), BATCH, shuffle=True, num_workers=workers)
        for half in (0, 1)
    ]

    def epoch() -> None:
        for batches in zip(*loaders, strict=True):
            for client, optimizer, (x, y) in zip(clients, optimizers, batches, strict=True):
                server.zero_grad()
                optimizer.zero_grad()
                F.cross_entropy(model.finish(client(x.to(DEVICE)))[1], y.to(DEVICE)).backward()
                server.step()
                optimizer.step()
        average(clients, [1, 1])

    return epoch


def seconds(epoch: Epoch) -> float:
    clock = time.perf_counter if DEVICE.type == "cuda" else time.process_time
    start = clock()
    epoch()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return clock() - start


@contextmanager
def timer(loop: str, folder: str, arguments: list[str]) -> Iterator[Callable[[], float]]:
    """Start a loop on that folder's code, and yield a function that has it time one epoch.

    Each loop gets a process of its own, so that none pays for another's memory.
    """
    command = [sys.executable, __file__, *arguments, f"--serve={loop}"]
    environment, pipe = os.environ | {"PYTHONPATH": folder}, subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as child:

        def ask() -> float:
            assert child.stdin and child.stdout
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield ask


def epoch_of(loop: str, kind: str, steps: int) -> Epoch:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    pixels = torch.randint(256, (steps * BATCH, 3, 32, 32), dtype=torch.uint8)
    data = Images(pixels, torch.randint(CLASSES, (len(pixels),)))
    if loop == "plain":
        return plain_aware(data) if kind == "aware" else plain_federated(data)
    if kind == "aware":
        return ours([Bottleneck(), AttackerAware(warmup_steps=0)], data, 1, Recipe())
    return ours([], data, 2, Recipe(augment=("crop", "flip", "rotate")))


def print_profile(epoch: Epoch) -> None:
    epoch()
    with torch.profiler.profile() as profile:
        epoch()
    order = "self_cuda_time_total" if DEVICE.type == "cuda" else "self_cpu_time_total"
    print(profile.key_averages().table(sort_by=order, row_limit=12))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["aware", "plain"])
    parser.add_argument("--steps", type=int, default=4, help="per epoch; CIFAR has 390")
    parser.add_argument("--beside", metavar="FOLDER")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.profile:
        print_profile(epoch_of("ours", given.kind, given.steps))
        return
    if given.serve:
        epoch = epoch_of(given.serve, given.kind, given.steps)
        for _ in sys.stdin:
            print(seconds(epoch), flush=True)
        return
    here = str(Path(__file__).resolve().parents[1])
    loops = [("ours", here), ("plain", here), *([("ours", given.beside)] if given.beside else [])]
    with ExitStack() as stack:
        timers = [stack.enter_context(timer(*loop, sys.argv[1:])) for loop in loops]
        # Taking turns spreads a machine's drift over all. The first round only warms up.
        rounds = [[1000 * ask() / given.steps for ask in timers] for _ in range(REPEATS + 1)][1:]
    own = median(one[0] for one in rounds)
    for (loop, folder), times in zip(loops, zip(*rounds, strict=True), strict=True):
        print(
            f"{DEVICE}, {loop} in {folder}: {median(times):.0f} ms per step "
            f"({min(times):.0f} to {max(times):.0f}), {median(times) / own:.2f} times ours"
        )


if __name__ == "__main__":
    main()
