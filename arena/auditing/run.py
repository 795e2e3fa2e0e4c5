"""Running an audit: the tournament's planner and serial runner, with no Ray, MLflow or board."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import torch
from torch import nn

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.auditing.estimate import forecast
from arena.auditing.grades import report
from arena.auditing.grades.findings import Finding as CutFinding
from arena.auditing.grades.findings import Row, findings_of
from arena.auditing.images.accuracy import known_classes, with_answers
from arena.auditing.images.framing import framed
from arena.auditing.images.roles import named_duplicates, splits_of
from arena.auditing.images.sight import require_sight
from arena.auditing.model.cuts import Cut, cut_at
from arena.auditing.model.loading import frozen_copy, subject_of
from arena.auditing.model.subject import Subject
from arena.auditing.model.utility import kind_named
from arena.auditing.planning import entrants
from arena.auditing.planning.groups import groups_of, protocol_of
from arena.auditing.published import planning as published
from arena.auditing.published.findings import Finding
from arena.data.collection import Collection, Geometry
from arena.data.dealing import grouped
from arena.data.reading import Reader, is_public
from arena.data.splits import Splits
from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.runners.job import Job
from arena.engine.runners.serial import run_serially
from arena.errors import require
from arena.leaderboards.pages.render import Page, pictures_beside
from arena.leaderboards.tables.formats import as_json
from arena.models.copying import unwrapped
from arena.notices import notice
from arena.plugins.importing import load_file
from arena.store.output import DEFAULT_OUT, Output

if TYPE_CHECKING:
    import pandas

REPORT, ROWS = "audit.html", "audit.json"
P = ParamSpec("P")
_FILES = [REPORT, ROWS, f"{pictures_beside(REPORT)}/*"]
MIN_IMAGES, SAMPLE_IMAGES = 8, 32


def _as_frame(run: Callable[P, tuple[list[Row], bytes]]) -> "Callable[P, pandas.DataFrame]":
    @wraps(run, assigned=["__doc__"])
    def audit(*arguments: P.args, **options: P.kwargs) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(run(*arguments, **options)[0])

    return audit


def rows_and_page(
    model: nn.Module,
    cuts: str | Sequence[str],
    images: Any,
    *,
    public: Any = None,
    weights: str | Path | None = None,
    preprocess: Callable[..., Any] | None = None,
    defenses: Sequence[str | Defense] = (),
    attacks: Sequence[str | Attack] = (),
    plugins: Sequence[str | Path] = (),
    size: int | None = None,
    channels: int | None = None,
    victims: int = 16,
    seeds: int = 1,
    agreement: float = 0.97,
    agreement_of: str | None = None,
    device: str | torch.device | None = None,
    out: str | Path = DEFAULT_OUT,
    share_pictures: bool = False,
    force: bool = False,
) -> tuple[list[Row], bytes]:
    """Attack the outputs of the named layers, and return a graded row per cut and defense.

    A cut may also be "output" or "output.KEY". `images` is a path, a torch Dataset or arrays, with
    or without labels. `preprocess` maps a batch of images in [0, 1] to the model's input. A defense
    with `tune` gets the strongest setting that keeps `agreement`. The report is `out`/audit.html,
    and holds no picture of your images without `share_pictures`. Only `force` replaces a file
    there that the arena did not write.

    The cut "weights" asks what the whole classifier tells of its classes. It needs labelled
    `images`, and `public` ones of other classes for the attacker.
    """
    names = list(dict.fromkeys([cuts] if isinstance(cuts, str) else cuts))
    require(
        isinstance(model, nn.Module), f"The model must be an nn.Module, not {type(model).__name__}"
    )
    require(not isinstance(model, torch.jit.ScriptModule), "A TorchScript model cannot be cut")
    require(bool(names), "Name at least one layer to cut at")
    require(victims >= 2, "At least two images must be attacked")
    require(size is None or 4 <= size <= 1024, "The size must be from 4 to 1024")
    require(1 <= seeds <= 100, "The number of seeds must be from 1 to 100")
    require(0 <= agreement <= 1, "The agreement is a share, from 0 to 1")
    kind_named(agreement_of)  # It refuses an unknown word before the images are read.
    for path in plugins:
        load_file(Path(path))
    on_classes = [attack for attack in attacks if entrants.on_classes(attack)]
    attacks = [attack for attack in attacks if not any(attack is one for one in on_classes)]
    class_attackers = published.attackers(on_classes)
    defenders, attackers = entrants.defenders(defenses), entrants.attackers(attacks)
    names = _layers(
        names, unwrapped(model)[0], public, on_classes, len(attacks) + len(defenders) - 1
    )
    output, where = Output(out, force=force), _device(device)
    output.volume.claim(force)
    output.files.claim(_FILES)
    original, prefix = unwrapped(model)
    model = frozen_copy(original, weights, where)

    geometry = Geometry(size, channels, largest_kept=512, largest_chosen=224)
    read = Reader(geometry, cache=output.cache, folders=None).read(images, labelled=False)
    require(len(read.images) >= MIN_IMAGES, f"An audit needs at least {MIN_IMAGES} images")
    (read,) = grouped(read)
    with torch.cuda.device(where) if where.type == "cuda" else nullcontext():
        subject = subject_of(model, original, preprocess or (lambda x: x), read.images, where)
        marks = 0 if read.images.attributes is None else read.images.attributes.shape[1]
        classes = len(known_classes(read))
        cut = [cut_at(subject, name, classes, marks, prefix, agreement_of) for name in names]
        groups, of_weights, subtitles, pairs = list[MatchGroup](), [], [], list[str]()
        if cut:
            splits = [splits_of(read, victims, subject.probe.shape[1], n) for n in range(seeds)]
            prepared = [_prepared(one, splits, subject, read) for one in cut]
            private, auxiliary = splits[0]["private"], splits[0]["auxiliary"]
            protocol = protocol_of(min(victims, len(private)), agreement, where)
            subtitles.append(
                f"{type(model).__name__} on {len(read.images):,} images of "
                f"{'×'.join(map(str, private.shape))}: the attacker knows the model and "
                f"{len(auxiliary):,} of them, and tries to match {len(private)} others and to "
                f"rebuild {protocol.activations.images}."
            )
            pairs = list(dict.fromkeys(p for one in splits for p in named_duplicates(one, read)))
            warnings = [report.duplicates_warning(pairs)] * bool(pairs)
            notes = [note for one, _ in prepared for note in one.notes]
            for remark in dict.fromkeys([*subtitles, *warnings, *notes]):
                notice(remark)
            if not attacks:
                attackers = entrants.attackers([], private.pixels[0, 0].numel())
            for one, own in prepared:
                groups += groups_of(protocol, one, own, defenders, attackers, bool(attacks))
        if public is not None:
            resolved = published.resolved_weights(
                subject, read, public, victims, bool(on_classes), where, output.cache
            )
            of_weights = published.groups_of(resolved, class_attackers, seeds)
            subtitles.append(published.subtitle(resolved))
            for remark in (subtitles[-1], *resolved.notes):
                notice(remark)
        plan = Plan([*groups, *of_weights], output.results)
        _play(plan, output)
    findings, whole = findings_of(plan, pairs), Finding(plan, of_weights) if of_weights else None
    every: list[CutFinding | Finding] = [*findings, *filter(None, [whole])]
    rows = [finding.row() for finding in every]
    # Cuts and weights have different scores, and a table needs the same fields in every row.
    rows = [dict.fromkeys(name for one in rows for name in one) | row for row in rows]
    output.keep_audit([match for finding in every for match in finding.matches], plan.stages)
    is_ours = is_public(images) and (public is None or is_public(public))
    page = Page(REPORT, share_pictures or is_ours)
    files = report.page_files(page, findings, whole, rows, " ".join(subtitles))
    output.files.write(files | {ROWS: as_json(rows).encode()}, replacing=_FILES)
    return rows, files[REPORT]


audit = _as_frame(rows_and_page)


def _layers(
    names: list[str], model: nn.Module, public: Any, on_classes: Sequence[object], on_cuts: int
) -> list[str]:
    """Return the cuts other than the weights, and refuse whatever would go unused.

    `on_cuts` counts the attacks and defenses that only such a cut can use.
    """
    word = published.WEIGHTS
    if public is None:
        is_layer = word in dict(model.named_modules())
        require(
            word not in names or is_layer,
            f"--cut {word} needs --public DIR: images like yours, but of other classes",
        )
        require(not on_classes, f"An attack on classes needs --cut {word} and --public DIR")
        return names
    require(word in names, f"--public is for --cut {word}")
    layers = [name for name in names if name != word]
    require(
        bool(layers) or not on_cuts,
        f"With --cut {word} nothing is sent, so only attacks on classes apply, and no defense. To "
        "compare defenses that change training, use arena run faces --data DIR",
    )
    return layers


def _prepared(
    cut: Cut, splits: list[Splits], subject: Subject, read: Collection
) -> tuple[Cut, list[Splits]]:
    """Each cut gets its own version of the images, since each may see another part of them."""
    sample = splits[0]["auxiliary"][:SAMPLE_IMAGES].floats().to(cut.probe.device)
    require_sight(cut, subject.entering, sample)
    return framed(*with_answers(cut, splits, read), subject.entering, sample)


def _play(plan: Plan, output: Output) -> None:
    notice(forecast(plan) if plan.open else "Every stage is cached.")

    def begin() -> None:
        output.prepare()
        # After an interruption, the last audit's files would pass for this one's.
        output.files.write({}, replacing=_FILES)

    job = Job.of(plan, begin)
    with job.progress:
        run_serially(job)


def _device(name: str | torch.device | None) -> torch.device:
    text = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *["cuda"] * bool(gpus), *gpus]
    require(text in known, f"There is no device {text!r} here. Choices: {', '.join(known)}")
    return torch.device(text)
