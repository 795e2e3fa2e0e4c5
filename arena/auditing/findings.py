"""The rows of audit.json: one for each cut and defense, over all seeds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from arena.auditing.outcome import Outcome, Result
from arena.auditing.severity import INCONCLUSIVE, Grade, beats_luck, detail_of, shows_leak
from arena.auditing.track import AuditSetting
from arena.engine.planning.planner import Plan
from arena.ranking.statistics import half_width

LEAKS, NOT_RECOVERED, INCOMPLETE = "leaks", "not recovered by these attacks", "incomplete"
Row = dict[str, Any]
_PLAIN = ("mse", "ssim", "psnr", "baseline_mse", "baseline_ssim", "baseline_psnr")
_WITH_INTERVAL = ["mse", "ssim", "psnr", "aligned_mse", "detail", "linkage", "attribute"]
_WITH_INTERVAL += ["accuracy", "agreement"]


@dataclass(frozen=True)
class Finding:
    seeds: Sequence[Outcome]
    near_duplicates: Sequence[str]

    @property
    def worst(self) -> Outcome:
        """What any seed found stands."""
        return max(self.seeds, key=lambda outcome: outcome.grade)

    def row(self) -> Row:
        worst, setting = self.worst, self.worst.contest.setting
        assert isinstance(setting, AuditSetting)
        errors = _once(
            f"{name} failed. {e}" for one in self.seeds for name, e in one.errors.items()
        )
        doubts = _once(doubt for one in self.seeds for doubt in one.doubts())
        leaks = any(shows_leak(r.found.scores) for one in self.seeds for r in one.rebuilt)
        figures, search = self._figures(), worst.lineup.search
        means = {name: fmean(values) if values else None for name, values in figures.items()}
        link, inference = (one.found.scores if one else {} for one in (worst.link, worst.inference))
        flags = [flag for one in (worst.strongest, worst.link) if one for flag in one.found.flags]
        return {
            "cut": setting.cut.name,
            "shape": list(setting.cut.sample.shape[1:]),
            "defense": worst.contest.defense.label,
            "verdict": LEAKS if leaks else INCOMPLETE if errors else NOT_RECOVERED,
            "attack": worst.strongest and worst.strongest.attack,
            **{name: means.pop(name) for name in (*_PLAIN, "accuracy", "agreement")},
            "flags": _once([*flags, *filter(None, [search and search.limit])]),  # type: ignore[list-item]
            "errors": errors,
            "severity": INCONCLUSIVE if doubts and worst.grade is Grade.none else worst.grade.name,
            "doubts": doubts if worst.grade < Grade.exact else [],
            "clearest_attack": worst.clearest and worst.clearest.attack,
            **means,
            "linkage_gallery": link.get("gallery"),
            "linkage_by": link.get("by"),
            "linkage_found": _found(one.link for one in self.seeds),
            "attribute_name": inference.get("name"),
            "attribute_found": _found(one.inference for one in self.seeds),
            "agreement_of": setting.cut.reading and setting.cut.reading.kind,
            "tuned": search and search.chosen,
            "tuned_for_agreement": search and round(1 - search.budget / 100, 9),
            "near_duplicates": list(self.near_duplicates),
            "notes": list(setting.cut.notes),
            "seeds": len(self.seeds),
            **{f"{name}_ci": half_width(figures[name]) for name in _WITH_INTERVAL},
        }

    def _figures(self) -> dict[str, list[float]]:
        """Each seed's value of each number in the row."""

        def scores(pick: Callable[[Outcome], Result | None]) -> list[dict[str, Any]]:
            return [result.found.scores for result in map(pick, self.seeds) if result]

        plain, clearest = scores(lambda one: one.strongest), scores(lambda one: one.clearest)
        links, inferred = scores(lambda one: one.link), scores(lambda one: one.inference)
        utilities = [vars(one.utility) for one in self.seeds]
        return {
            **{name: [one[name] for one in plain] for name in _PLAIN},
            **{n: [u[n] for u in utilities if u[n] is not None] for n in ("accuracy", "agreement")},
            **{n: [one[n] for one in clearest] for n in ("aligned_mse", "baseline_aligned_mse")},
            "detail": list(map(detail_of, clearest)),
            "linkage": [one["rate"] for one in links],
            "linkage_chance": [one["chance"] for one in links],
            "attribute": [one["rate"] for one in inferred],
            "attribute_majority": [one["chance"] for one in inferred],
        }


def findings_of(plan: Plan, near_duplicates: Sequence[str]) -> list[Finding]:
    by_row: dict[tuple[str, str], list[Outcome]] = {}
    for contest in plan.contests:
        assert isinstance(contest.setting, AuditSetting)
        row = contest.setting.cut.name, contest.defense.version
        by_row.setdefault(row, []).append(Outcome(contest, plan))
    return [Finding(seeds, near_duplicates) for seeds in by_row.values()]


def _found(results: Iterable[Result | None]) -> bool:
    return any(result and beats_luck(result.found.scores) for result in results)


def _once(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
