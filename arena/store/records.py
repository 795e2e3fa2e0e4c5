"""The records of a board: its protocol, its entries, and the matches between them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from arena.hashing import digest
from arena.store.sheets import Sheet, sheet_from

UNDEFENDED = "none"
Number = int | float  # Validated as a float alone, 8 channels would be read back as 8.0.
Role = Literal["defense", "attack"]


@dataclass(frozen=True, kw_only=True)
class BoardInfo:
    id: str
    name: str
    note: str = ""
    accuracy_budget: float
    sheets: list[Sheet]
    """One for each track, played or not."""
    protocol: dict[str, Any] = field(default_factory=dict)
    image_counts: dict[str, int] = field(default_factory=dict)
    test_images: int = 0
    """How many images measure accuracy; 0 where the board's release did not say."""
    majority: float = 0.0
    """The accuracy of always answering the commonest class; 0 likewise."""
    epochs: int = 0
    """As trained, which `training.min_steps` may have raised; 0 likewise."""
    class_names: list[str] = field(default_factory=list)
    pictures_may_leave: bool = False
    """True for published data sets, and when the user has asked for it."""
    versions: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    """Those of `arena run` that select this protocol."""
    from_python: bool = False
    """Whether its data or model was passed as an object, which no command can name."""
    plugins: list[str] = field(default_factory=list)
    folder: str = ""
    """Where it was last run, which is what relative paths start from."""
    plugin_files: list[str] = field(default_factory=list)
    """All that its entries came from, as absolute paths."""
    fingerprint: str = ""
    """Of its images in their roles."""
    same_seeds: bool = True
    """False for a board of format 1, which keeps the ranks that it had until it is played again."""
    played: float = 0.0

    @property
    def last_epoch(self) -> int:
        return self.epochs or int(self.protocol["training"]["epochs"])


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A defense or attack on a board. Only the roster says whether it still counts."""

    role: Role
    version: str
    """A hash of its code and parameters, by which matches point at it."""
    label: str
    family: str = ""
    summary: str = ""
    parameters: dict[str, str] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    """The source hash of each plugin and module that it rests on."""
    spec: str | None = None
    """What plays it again; None for an object passed from Python."""
    mark: Literal["edited", "dropped"] | None = None
    dropped_until: float | None = None
    """The date of its last match before it was dropped. Those stay off if it plays again."""
    played: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How far an attack's budget was doubled."""

    budget: Number
    doublings: int = 0
    last_gain: float | None = None
    """The share of the score that the last doubling took off, on the attacker's own images."""
    converged: bool | None = None


@dataclass(frozen=True)
class Point:
    """One setting that a search tried, on validation images. Without figures, it diverged."""

    parameters: dict[str, Number]
    accuracy: float | None
    score: float | None


@dataclass(frozen=True, kw_only=True)
class Search:
    """How a tuned defense got its setting, for one seed."""

    guide: str
    """The track whose ranking score, under a cheap attack, its points have."""
    chosen: dict[str, Number]
    budget: float
    points_lost: float | None
    """By validation accuracy."""
    limit: Literal["nothing_fits", "all_fits"] | None
    points: list[Point]


@dataclass(frozen=True, kw_only=True)
class Match:
    """One defense against one attack with one seed, at the end of training or at `epoch`."""

    track: str
    defense: str
    attack: str
    """Both are the versions of entries."""
    seed: int
    epoch: int | None = None
    status: Literal["pending", "done", "failed"]
    error: str | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    score_versions: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    guarantee: str | None = None
    seconds: float | None = None
    effort: Effort | None = None
    search: Search | None = None
    stages: list[str] = field(default_factory=list)
    """The stage that scored it, the one that measured accuracy, then all others that it needs."""
    attack_stages: list[str] = field(default_factory=list)
    """Those of them that ran the attack or read its answer, the nearest to the score first."""
    played: float = 0.0

    @cached_property
    def slot(self) -> str:
        return digest(self.defense, self.attack, self.seed, self.epoch)


def info_from(value: dict[str, Any]) -> BoardInfo:
    return replace(BoardInfo(**value), sheets=list(map(sheet_from, value["sheets"])))


def match_from(value: dict[str, Any]) -> Match:
    effort, search = value["effort"], value.get("search")
    if search:
        search = replace(Search(**search), points=[Point(**point) for point in search["points"]])
    return replace(Match(**value), effort=effort and Effort(**effort), search=search)
