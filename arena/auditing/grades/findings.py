"""The rows of audit.json: one for each cut and defense, over all seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from arena.auditing.grades import doubts
from arena.auditing.grades.grading import (
    INFER,
    LINK,
    MESSAGE_ONLY,
    REBUILD,
    answers,
    best,
    borrowed,
    by_seed,
    found_by,
    grade,
    strongest,
)
from arena.auditing.grades.matches import matches_of
from arena.auditing.grades.severity import INCONCLUSIVE, Grade, detail_of
from arena.auditing.planning.track import ResolvedAudit
from arena.engine.planning.planner import MatchGroup, Plan
from arena.ranking.statistics import half_width
from arena.store.records import Match

Row = dict[str, Any]
_PLAIN = ("mse", "ssim", "psnr", "baseline_mse", "baseline_ssim", "baseline_psnr")
_UTILITY = ("accuracy", "agreement")
_WITH_INTERVAL = ("mse", "ssim", "psnr", "aligned_mse", "detail", "linkage", "attribute", *_UTILITY)


@dataclass(frozen=True)
class Finding:
    """A finding holds the matches of one defense at one cut."""

    plan: Plan
    groups: Sequence[MatchGroup]
    """There is one group for each seed, in order."""
    matches: Sequence[Match]
    near_duplicates: Sequence[str]
    borrowed: Sequence[Match] = ()
    """These matches were played behind a defense, and count for this undefended row too."""

    @property
    def worst(self) -> list[Match]:
        """Return the matches of the seed that found the most."""
        return max(by_seed([*self.matches, *self.borrowed]), key=grade)

    @property
    def resolved(self) -> ResolvedAudit:
        resolved = self.groups[self.worst[0].seed].resolved
        assert isinstance(resolved, ResolvedAudit)
        return resolved

    def row(self) -> Row:
        worst, cut, matches = self.worst, self.resolved.cut, [*self.matches, *self.borrowed]
        found, search, reasons = grade(worst), worst[0].search, self._doubts()
        figures = list(map(_figures, by_seed(matches)))
        values = {n: [seed[n] for seed in figures if seed[n] is not None] for n in figures[0]}
        means = {name: fmean(own) if own else None for name, own in values.items()}
        plain, clearest, link = strongest(worst), best(worst, REBUILD), best(worst, LINK)
        own = [match for match in (plain, link) if match and match not in self.borrowed]
        flags = [flag for match in own for flag in match.flags if flag != MESSAGE_ONLY]
        return {
            "cut": cut.name,
            "shape": list(cut.sample.shape[1:]),
            "defense": worst[0].defense,
            "attack": plain and plain.attack,
            **{name: means.pop(name) for name in (*_PLAIN, *_UTILITY)},
            "flags": _once([*flags, *search.flags] if search else flags),
            "errors": _once(f"{m.attack} failed. {m.error}" for m in matches if m.error),
            "severity": INCONCLUSIVE if reasons and found is Grade.none else found.name,
            "doubts": reasons,
            "evidence_from": _once(match.defense for match in self.borrowed),
            "clearest_attack": clearest and clearest.attack,
            **means,
            "linkage_gallery": _score(link, "gallery"),
            "linkage_by": _score(link, "by"),
            "linkage_found": any(map(found_by, answers(matches, LINK))),
            "attribute_name": _score(best(worst, INFER), "name"),
            "attribute_found": any(map(found_by, answers(matches, INFER))),
            "agreement_of": cut.reading and cut.reading.kind,
            "tuned": search and search.chosen,
            "tuned_for_agreement": search and round(1 - search.budget / 100, 9),
            "near_duplicates": list(self.near_duplicates),
            "notes": list(cut.notes),
            "seeds": len(self.groups),
            **{f"{name}_ci": half_width(values[name]) for name in _WITH_INTERVAL},
        }

    def _doubts(self) -> list[str]:
        if (found := grade(self.worst)) is Grade.exact:
            return []
        resolved, cut = self.resolved, self.resolved.cut
        attacks = {attack.label: attack.plugin for attack in self.groups[0].attacks}
        private, auxiliary = (len(resolved.splits[role]) for role in ("private", "auxiliary"))
        of_attacks = doubts.of_attacks(self.matches, found, attacks, cut.has_gradient)
        of_images = doubts.of_images(private, auxiliary, resolved.protocol.activations.images)
        return _once([*of_attacks, *of_images, *cut.doubts])


def findings_of(plan: Plan, near_duplicates: Sequence[str]) -> list[Finding]:
    by_cut: dict[str, dict[str, list[MatchGroup]]] = {}
    for group in plan.groups:
        if isinstance(group.resolved, ResolvedAudit):
            by_defense = by_cut.setdefault(group.resolved.cut.name, {})
            by_defense.setdefault(group.defense.version, []).append(group)
    findings = []
    for by_defense in by_cut.values():
        undefended, *others = (
            Finding(plan, seeds, [m for c in seeds for m in matches_of(c, plan)], near_duplicates)
            for seeds in by_defense.values()
        )
        more = borrowed(undefended.matches, [m for other in others for m in other.matches])
        findings += [replace(undefended, borrowed=list(more)), *others]
    return findings


def _figures(matches: Sequence[Match]) -> dict[str, Any]:
    """Compute one seed's figures. The row's own matches must come before the borrowed ones."""
    clearest, link, inference = (best(matches, question) for question in (REBUILD, LINK, INFER))
    return {
        **{name: _score(strongest(matches), name) for name in _PLAIN},
        **{name: _score(matches[0], name) for name in _UTILITY},
        **{name: _score(clearest, name) for name in ("aligned_mse", "baseline_aligned_mse")},
        "detail": detail_of(clearest.scores) if clearest else None,
        "linkage": _score(link, "rate"),
        "linkage_chance": _score(link, "chance"),
        "attribute": _score(inference, "rate"),
        "attribute_majority": _score(inference, "chance"),
    }


def _score(match: Match | None, name: str) -> Any:
    return match and match.scores.get(name)


def _once(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
