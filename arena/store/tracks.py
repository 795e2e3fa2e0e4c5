"""What a board needs to know of its track, as plain data that is stored with the board."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

RECOVERED = "recovered"
# What rows of boards and of matches have on every track. No score may take these names.
ROW_FIELDS = (
    *("defense", "rank", "status", "tied", "pareto", "accuracy", "accuracy_ci", "points_lost"),
    *("attack", "epoch", "seed", "seeds", "budget", "last_gain", "converged", "seconds"),
    *("parameters", "validation_points_lost", "flags", "guarantee", "reason", "error"),
    *("cut", "bytes_sent", "client_macs", "training_seconds", "training_time", "board"),
    *("balanced_accuracy", "client_alone_accuracy", "client_alone_balanced_accuracy"),
    *("server_macs", "expected_gain"),
)


def recovered_share(error: float, guess: float) -> float:
    """Return the share of a guess's error that an attack removes."""
    return min(1.0, max(0.0, 1 - error / guess)) if guess > 0 else 0.0


@dataclass(frozen=True, kw_only=True)
class Column:
    """One score of a row. Its value is the mean over seeds for the strongest attack."""

    name: str
    heading: str = ""
    meaning: str = ""
    private: Literal["higher", "lower"] | None = None
    """Which way is more private. A control has no direction."""
    digits: int | None = None
    """None shows a share, in per cent."""
    shown: Literal["always", "if_known", "never"] = "never"
    """Whether tables, which have less room than JSON, show it."""
    interval: bool = False
    """Whether rows give its interval over seeds even where it does not rank."""
    best_of: str | None = None
    """If set, the column is the least private value of that score under any attack."""
    pooled: bool = False
    """If set, the column is the mean over the matches of every attack."""
    version: str = ""
    """The version of a user's score. Values that another version measured are left out."""

    def privacy(self, value: float) -> float:
        """The value, signed so that higher is more private."""
        return -value if self.private == "lower" else value

    @property
    def most(self) -> float:
        return 1.0 if self.digits is None else math.inf

    @property
    def assumed_gain(self) -> float:
        """More effort is taken to gain this share of the score, until a doubling has told."""
        is_likeness = self.private == "lower" and self.digits is not None  # PSNR moves little.
        return 0.06 if is_likeness else 0.3

    def text(self, value: float) -> str:
        """A share is written in per cent, without the sign. A small score keeps two digits."""
        if self.digits is None:
            return f"{100 * value:.1f}"
        needed = 1 - math.floor(math.log10(abs(value))) if 1e-8 < abs(value) < 0.1 else 0
        return f"{value:.{max(self.digits, needed)}f}"


@dataclass(frozen=True)
class Note:
    """A line under the table. Each {} stands for a score of the undefended model's row."""

    text: str
    scores: Sequence[str] = ()


@dataclass(frozen=True)
class Figure:
    """Pictures of a match, by name. Strips of images are stacked, and grids set side by side."""

    pictures: Sequence[str]
    title: str = ""
    caption: str = ""

    @property
    def is_real(self) -> bool:
        """Whether it shows nothing but private originals."""
        return all(name.endswith("originals") for name in self.pictures)


@dataclass(frozen=True, kw_only=True)
class Gallery:
    """A figure for each entry, after those that are drawn only for the undefended model."""

    title: str
    caption: str
    each: Sequence[str]
    once: Sequence[Figure] = ()
    by_class: bool = False
    """Whether its pictures are grids with a row for each class."""


@dataclass(frozen=True, kw_only=True)
class TrackInfo:
    name: str
    title: str
    question: str = ""
    """Tables that set tracks side by side call it so, as in "in use"."""
    about: str = ""
    """Its threat model, in two plain sentences."""
    needs_training: bool = False
    """Whether it attacks the training, so that a model trained elsewhere cannot play."""
    columns: Sequence[Column]
    ranks_by: str
    axis: str
    """How plots name the score that ranks."""
    controls: Sequence[str] = ()
    """An attack must beat all of these to have shown anything. The best is the guess."""
    trials: str | None = None
    """If the ranking score is a share of successes, the score that counts the tries."""
    includes: Sequence[str] = ()
    """Its attacker could do all that these tracks' attackers do, so their matches count too."""
    beside: Sequence[str] = ()
    """The scores that MLflow's narrow table shows beside the ranking one."""
    flags: dict[str, str] = field(default_factory=dict)
    """What the track's own flags mean."""
    doubts: Sequence[str] = ()
    """A row with one of these flags cannot be judged, and is `unmeasured`."""
    last_resorts: Sequence[str] = ()
    """An attack with one of these flags is named as the strongest only if it is the only one."""
    notes: Sequence[Note] = ()
    galleries: Sequence[Gallery] = ()
    thumbnail: Sequence[str] = ()
    """The pictures that MLflow shows for a match."""

    @cached_property
    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @property
    def ranking(self) -> Column:
        return self.by_name[self.ranks_by]
