"""Why a cut may give away more than the attacks found, and what would settle each doubt."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from arena.api.attack import Attack
from arena.auditing.grades.grading import INFER, LINK, REBUILD, answers, by_seed
from arena.auditing.grades.severity import SUSPICION, Grade, beats_luck, recovers_control
from arena.plugins.identity import label, off_default
from arena.plugins.registry import built_in_name
from arena.store.records import UNCONVERGED, Match

LEAST_PRIVATE, LEAST_AUXILIARY, LEAST_VICTIMS = 16, 48, 4


def doubt(cause: str, cure: str) -> str:
    return f"{cause} (to settle it, {cure})"


def _options(specs: Iterable[str]) -> str:
    return " ".join(f"-a {shlex.quote(spec)}" for spec in specs)


def of_images(private: int, auxiliary: int, victims: int) -> Iterator[str]:
    if private < LEAST_PRIVATE or auxiliary < LEAST_AUXILIARY:
        least = LEAST_PRIVATE + LEAST_AUXILIARY
        yield doubt("there are too few images", f"give {least} or more different ones")
    if victims < min(private, LEAST_VICTIMS):
        yield doubt("too few images were attacked", f"give --victims {LEAST_VICTIMS}")


def of_failures(matches: Sequence[Match]) -> Iterator[str]:
    for match in matches:
        if match.status == "failed":
            is_optional = match.track not in (LINK, INFER, "")
            cure = "fix its error" + ", or name the attacks without it" * is_optional
            yield doubt(f"{match.attack.replace('The ', 'the ')} failed", cure)


def of_attacks(
    matches: Sequence[Match], grade: Grade, attacks: Mapping[str, Attack], has_gradient: bool
) -> Iterator[str]:
    """`matches` are those of one row with every seed, and `attacks` has their plugins by label."""
    yield from of_failures(matches)
    yield from _of_budgets(answers(matches, REBUILD), attacks)
    # Between them, these two rebuild the control at any size.
    able = map(built_in_name, ["linear", "optimize" if has_gradient else "refiner"])
    untried = _options(name for name in able if name not in attacks)
    cure = f"add {untried}" if untried else "give images that show more"
    if answers(matches, LINK) and not any(match.track == REBUILD for match in matches):
        yield doubt("no attack tried to rebuild the images", cure)
    if _misses_control(matches, REBUILD):
        yield doubt("no attack could rebuild the images from a known leak", cure)
    if grade is Grade.none:  # Linkage cannot raise any other grade.
        yield from _of_linkage(matches, attacks)


def _of_budgets(rebuilt: Sequence[Match], attacks: Mapping[str, Attack]) -> Iterator[str]:
    """The advice names every attack with its budget, since `-a` replaces the default attacks."""
    improving = dict.fromkeys(match.attack for match in rebuilt if UNCONVERGED in match.flags)
    specs: dict[str, str | None] = {match.attack: match.attack for match in rebuilt}
    for budget, name in sorted((one.effort.budget, one.attack) for one in rebuilt if one.effort):
        specs[name] = _spec(attacks[name], 2 * budget if name in improving else budget)
    for name in improving:
        cure = f"rebuild with {_options(spec or name for name, spec in specs.items())} instead"
        if attacks[name].budget_parameter is None or specs[name] is None:
            cure = "let it run for longer, or name the attacks without it"
        yield doubt(f"{name} was still improving", cure)


def doubled(attack: Attack) -> str | None:
    """Return the option that names a class attack with twice its steps, if it has any."""
    spec = _spec(attack, 2 * getattr(attack, "steps", 0), "steps")
    return spec and _options([spec])


def _spec(attack: Attack, budget: float, name: str | None = None) -> str | None:
    name = name or str(attack.budget_parameter)
    try:
        return label(replace(attack, **{name: budget}), {*off_default(attack), name})  # type: ignore[type-var]
    except Exception:  # The attack has a limit of its own.
        return None


def _of_linkage(matches: Sequence[Match], attacks: Mapping[str, Attack]) -> Iterator[str]:
    if any(beats_luck(match.scores, SUSPICION) for match in answers(matches, LINK)):
        yield doubt("linkage beat chance, but perhaps by luck", "give more images")
    if _misses_control(matches, LINK):
        ours = built_in_name("linkage")
        cure = "give more images that differ" if ours in attacks else f"add {_options([ours])}"
        yield doubt("linkage could not match the images from a known leak", cure)


def _misses_control(matches: Sequence[Match], question: str) -> bool:
    succeeds = recovers_control if question == REBUILD else beats_luck
    return any(
        answers(seed, question)
        and not any(succeeds(match.scores) for match in answers(seed, question, control=True))
        for seed in by_seed(matches)
    )
