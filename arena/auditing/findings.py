"""What an audit found at each cut, as rows, as a table and as a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from arena.contracts.images import Images
from arena.leaderboards.pages import render
from arena.leaderboards.pictures import png_uri
from arena.leaderboards.wording import FLAGS, Table, number
from arena.scoring.reconstructions import control_scores, measure, pictures
from arena.store.sheets import Column
from arena.tracks.activations import sheet
from arena.tracks.activations.attempt import Answer

LEAKS, NOT_RECOVERED, INCOMPLETE = "leaks", "not recovered by these attacks", "incomplete"
MSE_SHARE, SSIM_GAIN = 0.8, 0.2
_MEASURES = {name: sheet.BUILT_IN[name] for name in ("mse", "ssim", "psnr")}
_SCORES = ("mse", "ssim", "psnr", "baseline_mse", "baseline_ssim", "baseline_psnr")


def shows_leak(scores: dict[str, float]) -> bool:
    """SSIM counts too, since the right structure in the wrong colours has a poor MSE."""
    return (
        scores["mse"] < MSE_SHARE * scores["baseline_mse"]
        or scores["ssim"] > scores["baseline_ssim"] + SSIM_GAIN
    )


@dataclass(frozen=True)
class Recovery:
    """What one attack recovered."""

    scores: dict[str, float]
    flags: list[str]
    pictures: dict[str, Tensor]

    @classmethod
    def of(cls, answer: Answer, auxiliary: Images, victims: Images) -> "Recovery":
        images, originals = answer.reconstructions, victims.floats()
        scores = {name: measure(s, images, originals).summary for name, s in _MEASURES.items()}
        scores |= control_scores(_MEASURES, auxiliary, victims)
        return cls(scores, answer.flags, pictures(images, originals))


def _number(name: str, value: float | None) -> str:
    score = _MEASURES.get(name)
    return number(sheet.column_of(name, score) if score else Column(name=name), value)


@dataclass
class Finding:
    cut: str
    shape: tuple[int, ...]
    defense: str
    accuracy: float | None = None
    agreement: float | None = None
    recoveries: dict[str, Recovery] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def strongest(self) -> str | None:
        def strength(name: str) -> tuple[bool, float]:
            return not shows_leak(self.recoveries[name].scores), self.recoveries[name].scores["mse"]

        return min(self.recoveries, key=strength, default=None)

    def row(self) -> dict[str, Any]:
        best = self.recoveries[self.strongest] if self.strongest else None
        leaks = best is not None and shows_leak(best.scores)
        return {
            "cut": self.cut,
            "shape": list(self.shape),
            "defense": self.defense,
            "verdict": LEAKS if leaks else INCOMPLETE if self.errors else NOT_RECOVERED,
            "attack": self.strongest,
            **{name: best.scores[name] if best else None for name in _SCORES},
            "accuracy": self.accuracy,
            "agreement": self.agreement,
            "flags": best.flags if best else [],
            "errors": [f"{name} failed. {error}" for name, error in self.errors.items()],
        }


def table(rows: Sequence[dict[str, Any]]) -> Table:
    shares = ["accuracy"] * any(row["accuracy"] is not None for row in rows)
    shares += ["agreement"] * any(row["defense"] != "none" for row in rows)
    cells = [
        [
            f"{row['cut']} ({'×'.join(map(str, row['shape']))})",
            row["defense"],
            row["verdict"],
            *(_number(name, row[name]) for name in ("mse", "ssim", "psnr", *shares)),
            row["attack"] or "",
            ", ".join(row["flags"]),
        ]
        for row in rows
    ]
    notes = [
        f"Guessing the mean image scores MSE {_number('mse', row['baseline_mse'])} and SSIM "
        f"{_number('ssim', row['baseline_ssim'])}. A cut leaks if an attack gets below "
        f"{MSE_SHARE:.0%} of that MSE or {SSIM_GAIN} above that SSIM."
        for row in [row for row in rows if row["attack"]][:1]
    ]
    notes.append("More auxiliary images, a larger budget or a new attack may recover more.")
    if "agreement" in shares:
        notes.append("Agreement: how often the top output is the same as without the defense.")
    present = {flag for row in rows for flag in row["flags"]}
    notes += [
        f"{flag}: {meaning}." for flag, meaning in (FLAGS | sheet.FLAGS).items() if flag in present
    ]
    notes += [f"{row['cut']}, {row['defense']}: {e}" for row in rows for e in row["errors"]]
    headings = ["Cut", "Defense", "Verdict", "MSE", "SSIM", "PSNR", *map(str.title, shares)]
    numeric = [False] * 3 + [True] * (3 + len(shares)) + [False] * 2
    return Table("Audit", [*headings, "Attack", "Notes"], numeric, cells, notes)


def page(findings: Sequence[Finding], subtitle: str) -> str:
    details = []
    for finding in findings:
        if finding.strongest:
            arrays = {
                k: v.cpu().numpy()
                for k, v in finding.recoveries[finding.strongest].pictures.items()
            }
            shown = 6 if arrays["originals"].shape[-1] > 96 else None
            strips = {
                name: png_uri(
                    [arrays[f"{prefix}{side}"][:shown] for side in ("originals", "reconstructions")]
                )
                for name, prefix in (("worst", "worst_"), ("first", ""))
            }
            scores = [
                f"{name}: MSE {o.scores['mse']:.4f}, SSIM {o.scores['ssim']:.3f}"
                for name, o in finding.recoveries.items()
            ]
            details.append(finding.row() | strips | {"attacks": scores})
    rows = [finding.row() for finding in findings]
    return render("audit.html", table=table(rows), details=details, subtitle=subtitle)
