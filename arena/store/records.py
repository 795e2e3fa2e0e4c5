"""The records of a board: its protocol, its entries, and the matches between them.

The store, the reference boards, MLflow and audits all keep these, as `to_json` gives them.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from pydantic import ConfigDict, JsonValue, TypeAdapter, with_config

from arena.hashing import digest
from arena.plugins.literals import nested_as, written
from arena.store.tracks import TrackInfo

UNDEFENDED, UNCONVERGED = "none", "unconverged"
Number = int | float  # Validated as a float alone, 8 channels would be read back as 8.0.
Role = Literal["defense", "attack"]
T = TypeVar("T")


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(frozen=True, kw_only=True)
class BoardInfo:
    id: str
    name: str
    variant: str = ""
    """These are its values of the keys that a study varied."""
    note: str = ""
    accuracy_budget: float
    compute_budget: float | None = None
    tracks: list[TrackInfo]
    """Every track is described, whether it was played or not."""
    protocol: dict[str, Any] = field(default_factory=dict)
    image_counts: dict[str, int] = field(default_factory=dict)
    test_images: int | None = None
    """How many images measure accuracy. Without it, no sampling error is reckoned."""
    evenness: float = 1.0
    """Uneven classes measure balanced accuracy only as well as this share of the images would."""
    majority: float = 0.5
    """What always answering the commonest class scores, in the accuracy that sets the price."""
    epochs: int = 1
    """How many were trained, after `training.min_steps` has had its say."""
    class_names: list[str] = field(default_factory=list)
    pictures_may_leave: bool = False
    """True for published data sets, and when the user has asked for it."""
    versions: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    """The arguments of `arena run` that select this protocol."""
    from_python: bool = False
    """Whether its data or model was passed as an object, which no command can name."""
    plugins: list[str] = field(default_factory=list)
    folder: str = ""
    """Where it was last run. Relative paths start there."""
    plugin_files: list[str] = field(default_factory=list)
    """The absolute paths of the files that its entries came from."""
    fingerprint: str | None = None
    """A hash of its images in their roles."""
    played: float = 0.0

    @property
    def title(self) -> str:
        return f"{self.name} with {self.variant}" if self.variant else self.name


@dataclass(frozen=True)
class Part:
    """One plugin of an entry. A sum of defenses has several."""

    name: str
    parameters: dict[str, JsonValue] = field(default_factory=dict)
    """A tuned one is "tune", and an object that JSON cannot hold is "<its type and hash>"."""
    tuned: dict[str, list[Number]] = field(default_factory=dict)
    """The ends of each range that a search chooses from; empty for the plugin's own."""
    given: list[str] | None = None
    """The parameters that a SPEC or the protocol set. None if it was passed as an object."""

    def is_object(self, key: str) -> bool:
        value = self.parameters[key]
        return isinstance(value, str) and value[:1] + value[-1:] == "<>"

    def text(self, key: str) -> str:
        """A parameter as a SPEC writes it."""
        value = self.parameters[key]
        is_text = key in self.tuned or self.is_object(key)
        return str(value) if is_text else written(nested_as(tuple, value))

    def spec(self, keys: Collection[str]) -> str:
        arguments = ", ".join(f"{key}={self.text(key)}" for key in self.parameters if key in keys)
        return f"{self.name}({arguments})" if arguments else self.name


def prefixes(names: Sequence[str]) -> list[str]:
    """What tells the parameters of a sum's parts from each other."""
    return [f"{name}." for name in names] if len(names) > 1 else [""] * len(names)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A defense or attack on a board. Only the roster says whether it still counts."""

    role: Role
    version: str
    """A hash of its code and parameters, by which matches point at it."""
    label: str
    parts: list[Part] = field(default_factory=list)
    summary: str = ""
    code: dict[str, str] = field(default_factory=dict)
    """The version or source hash of each plugin and module that it rests on."""
    trained_elsewhere: bool = False
    """Its model came trained, so it plays no track that attacks the training."""
    mark: Literal["edited", "dropped"] | None = None
    dropped_until: float | None = None
    """The date of its last match before it was dropped. Those stay off if it plays again."""
    played: float = 0.0

    @property
    def family(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: part.parameters[key] for name, part, key in self._keys()}

    @property
    def texts(self) -> dict[str, str]:
        """Its parameters as a SPEC writes them."""
        return {name: part.text(key) for name, part, key in self._keys()}

    @property
    def spec(self) -> str | None:
        """What plays it again. None for an object passed from Python."""
        specs = [part.spec(part.given) for part in self.parts if part.given is not None]
        return "+".join(specs) or None

    def _keys(self) -> list[tuple[str, Part, str]]:
        named = zip(prefixes([part.name for part in self.parts]), self.parts, strict=True)
        return [(prefix + key, part, key) for prefix, part in named for key in part.parameters]


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How far an attack's budget was doubled."""

    budget: Number
    doublings: int = 0
    last_gain: float | None = None
    """The share of the score that the last doubling took off, on the attacker's own images."""
    converged: bool | None = None
    """An audit sets this. On a board it depends on the rivals, so ranking decides it."""
    expected_gain: float | None = None
    """This is the share of the score that 16 times the budget is expected to take off."""

    def settle(self, flags: Sequence[str]) -> list[str]:
        """A doubling that was tried tells more about convergence than the look of a curve."""
        if self.last_gain is None:
            return list(flags)
        others = [flag for flag in flags if flag != UNCONVERGED]
        return others + [UNCONVERGED] * (self.converged is False)


@dataclass(frozen=True)
class Point:
    """One setting that a search tried, on validation images. Without an accuracy, it diverged."""

    parameters: dict[str, Number]
    accuracy: float | None
    score: float | None
    """The guide attacks only the settings among which privacy may decide."""


@dataclass(frozen=True, kw_only=True)
class Search:
    """How a tuned defense got its setting, for one seed."""

    guide: str
    """Each point has this track's ranking score, under a cheap attack."""
    chosen: dict[str, Number]
    budget: float
    points_lost: float | None
    """The price is measured on validation images."""
    limit: Literal["nothing_fits", "all_fits"] | None
    points: list[Point]
    idle: list[str] = field(default_factory=list)
    """These parameters changed neither the price nor the privacy."""

    @property
    def flags(self) -> list[str]:
        return ["no_effect"] * bool(self.idle) + ([self.limit] if self.limit else [])


@dataclass(frozen=True, kw_only=True)
class Match:
    """One defense against one attack with one seed, on one track and perhaps at one `epoch`."""

    track: str
    defense: str
    attack: str
    """`defense` and `attack` are the versions of entries."""
    seed: int
    epoch: int | None = None
    status: Literal["pending", "done", "failed"]
    error: str | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    samples: list[float] = field(default_factory=list)
    """The ranking score on each of some groups of images, which are the same for every entry."""
    training: str | None = None
    """Matches with the same key here met the same trained model."""
    score_versions: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    guarantee: str | None = None
    seconds: float | None = None
    effort: Effort | None = None
    held_out_privacy: float | None = None
    """This is the signed ranking score on the attacker's own images, which steers later runs."""
    search: Search | None = None
    stages: list[str] = field(default_factory=list)
    """The stage that scored it, the one that measured accuracy, then all others that it needs."""
    attack_stages: list[str] = field(default_factory=list)
    """The stages that ran the attack or read its answer, the nearest to the score first."""
    played: float = 0.0

    @property
    def expected_gain(self) -> float | None:
        return self.effort.expected_gain if self.effort else None

    @cached_property
    def slot(self) -> str:
        return digest(self.track, self.defense, self.attack, self.seed, self.epoch)


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def to_json(record: object) -> Any:
    return _adapter(type(record)).dump_python(record, mode="json")


def from_json(kind: type[T], value: Any) -> T:
    """Raises pydantic's ValidationError if the value is no such record."""
    record: T = _adapter(kind).validate_python(value)
    return record
