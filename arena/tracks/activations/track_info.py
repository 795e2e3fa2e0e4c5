"""How the boards read the activation track: its scores, controls, flags and pictures."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from arena.api.score import Score
from arena.plugins.entrants import Entrant
from arena.plugins.registry import summary_of
from arena.scores.aligned_mse import AlignedMse
from arena.scores.mse import Mse
from arena.scores.psnr import Psnr
from arena.scores.ssim import Ssim
from arena.store.tracks import RECOVERED, Column, Figure, Gallery, Note, TrackInfo, recovered_share

BUILT_IN: dict[str, Score] = {
    "mse": Mse(),
    "aligned_mse": AlignedMse(),
    "ssim": Ssim(),
    "psnr": Psnr(),
}
GUESSES = {
    "baseline": "The mean image",
    "class_mean": "The class's mean image",
    "stranger": "Another image of the class",
}
_RECOVERED = Column(
    name=RECOVERED,
    heading="Recovered",
    meaning="How much of the image the attack gets back: 0% is no better than a guess, and 100% "
    "is a perfect copy. It is the share of the guess's error that the attack removes.",
    private="lower",
    shown="always",
)
CONVERGED_GAIN = 0.03
FLAGS = {
    "bypassed": "the defense, or a part of it, can do nothing against this attacker, as with a "
    "mere disguise, noise that is added only after training, or a detector of forged gradients",
    "secret": "the defense rests on a fixed secret, and is scored as if the attacker had learnt it",
}


def recovered(scores: Mapping[str, float], name: str, score: Score) -> float:
    """A likeness, such as SSIM, is no error, so the aligned error then stands in for it."""
    error = name if score.private == "higher" else "aligned_mse"
    return recovered_share(scores[error], min(scores[f"{guess}_{error}"] for guess in GUESSES))


def scores_of(added: Mapping[str, Entrant[Score]]) -> dict[str, Score]:
    return BUILT_IN | {label: entrant.plugin for label, entrant in added.items()}


def column_of(name: str, score: Score) -> Column:
    return Column(
        name=name,
        heading=score.heading if score.heading and "(" not in name else name,
        meaning=summary_of(type(score)),
        private=score.private,
        digits=score.digits,
        shown="always",
        interval=name == "mse",
    )


def describe(
    name: str, added: Mapping[str, Entrant[Score]], ranks_by: str, doublings: int
) -> TrackInfo:
    measured = {label: column_of(label, score) for label, score in scores_of(added).items()}
    measured |= {n: replace(measured[n], version=entrant.version) for n, entrant in added.items()}
    ranking = measured[ranks_by]
    shown = [ranking, *(column for column in measured.values() if column is not ranking)]
    adjusts = type(scores_of(added)[ranks_by]).adjust is not Score.adjust
    adjusted = f" They are shown as {ranking.heading} sees them." * adjusts
    return TrackInfo(
        name=name,
        title="Leakage in use",
        question="in use",
        about="A curious server knows the client's weights and its defense, and has similar "
        "images of its own. It rebuilds each image that the trained model is used on, from "
        "the activations that the client sends.",
        columns=[_RECOVERED, *shown, *_derived(measured)],
        ranks_by=ranks_by,
        axis=f"{ranking.heading} of the strongest attack",
        controls=[f"{guess}_{ranks_by}" for guess in GUESSES],
        beside=[shown[1].name, *added],
        flags=FLAGS,
        notes=list(_notes(shown, doublings)),
        galleries=[
            Gallery(
                title="Reconstructions",
                caption="The first attacked images, not chosen by anyone, under each defense's "
                f"strongest attack.{adjusted}",
                each=["reconstructions"],
                once=[Figure(["originals"], "Originals", "the attacked images")],
            ),
            Gallery(
                title="From the most exposed images to the least",
                caption="The four with the lowest error for their own contrast, the four in the "
                "middle, and the four with the highest: originals above, reconstructions below."
                + adjusted,
                each=["spread_originals", "spread_reconstructions"],
            ),
        ],
        thumbnail=["originals", "reconstructions"],
    )


def _derived(measured: Mapping[str, Column]) -> Iterator[Column]:
    for name in ("ssim", "psnr"):
        yield replace(measured[name], name=f"best_{name}", best_of=name, shown="never")
    for guess in GUESSES:
        for name, column in measured.items():
            yield Column(name=f"{guess}_{name}", digits=column.digits, version=column.version)


def _notes(shown: list[Column], doublings: int) -> Iterator[Note]:
    def plain(text: str) -> str:
        return text.replace("{", "{{").replace("}", "}}")

    for column in shown:
        if column.name not in ("mse", "ssim", "psnr") and column.meaning:
            yield Note(plain(f"{column.heading}: {column.meaning}"))
    for guess, words in GUESSES.items():
        listed = ", ".join(f"{plain(column.heading)} {{}}" for column in shown)
        yield Note(f"{words} scores {listed}.", [f"{guess}_{column.name}" for column in shown])
    if doublings:
        yield Note(
            f"Attacks got up to {2**doublings} times their budgets, while a rank was open. "
            "Expected gain: the share of the score that 16 times the effort would still take off, "
            "going by the doublings so far."
        )
    else:
        yield Note(
            "No attack was played to convergence, so any entry may leak more than shown. "
            "To find out, add --set activations.doublings=3."
        )
