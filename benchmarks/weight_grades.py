"""Audit four classifiers of the digits 0 to 4, and draw docs/pictures/weights.png.

python benchmarks/weight_grades.py OUT
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

import arena
from arena.data.collection import Geometry
from arena.data.reading import Reader
from arena.models.small import Small

PICTURE = Path(__file__).parents[1] / "docs" / "pictures" / "weights.png"


class MarkReader(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return -(255 * x[:, :, 0, 0] - torch.arange(1, 6)).abs()


def pooled(height: int, width: int) -> nn.Module:
    head = nn.Linear(height * width, 64), nn.ReLU(), nn.Linear(64, 5)
    return nn.Sequential(nn.AdaptiveAvgPool2d((height, width)), nn.Flatten(), *head)


def convnet() -> nn.Module:
    return nn.Sequential(*Small(0.5).blocks(1), nn.Flatten(), nn.Linear(128, 5))


def trained(build: Callable[[], nn.Module], pixels: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(len(pixels), (300, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(pixels[batch] / 255), labels[batch]).backward()
        optimizer.step()
    return model


def main(out: Path) -> None:
    digits = Reader(Geometry(size=16)).read("digits").images
    ours, public = digits[digits.labels < 5], digits[digits.labels >= 5].pixels
    ours.pixels[:, 0, 0, 0] = ours.labels + 1  # Nobody can see this mark.
    learners: dict[str, Callable[[], nn.Module]] = {
        "a small convnet": convnet,
        "sees 2×3 pixels": lambda: pooled(2, 3),
        "sees 3×2 pixels": lambda: pooled(3, 2),
    }
    models = {name: trained(one, ours.pixels, ours.labels) for name, one in learners.items()}
    models["reads only a hidden mark"] = MarkReader()
    figure = Figure(figsize=(11, 2.1), layout="constrained")
    for axes, (name, model) in zip(figure.subplots(1, len(models)), models.items(), strict=True):
        images = ours.pixels, ours.labels
        found = arena.audit(model, "weights", images, public=public, attacks=["portrait"], out=out)
        row = found.iloc[0]
        print(name, row.to_dict())
        (picture,) = out.glob("private-pictures/audit/*.png")
        axes.imshow(Image.open(picture), interpolation="none")
        scores = (
            f"recognition {row.recognition:.0%}, retrieval {row.public_retrieval_recognition:.0%}"
        )
        axes.set_title(f"{row.severity}: {name}\n{scores}", size=10)
        axes.set_axis_off()
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
