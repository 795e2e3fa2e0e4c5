"""The schema of a protocol file."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from arena.plugins.limits import ENDLESS

Count = Annotated[int, Field(ge=1)]
# The upper limits refuse only what no machine could finish.
Repeats = Annotated[int, Field(ge=1, lt=ENDLESS)]
MAX_IMAGES_AT_ONCE, MAX_CORES = 10**8, 8192
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Amount = Annotated[int, Field(ge=2)] | Annotated[float, Field(gt=0, lt=1)]
Classes = Count | Annotated[list[int | str], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class DataSection(Section):
    name: str = "digits"
    root: str = "~/.cache/inversion-arena"
    folders: Literal["auto", "classes", "splits"] = "auto"
    size: Annotated[int, Field(ge=4, le=1024)] | None = None
    channels: Count | None = None
    limit: Count | None = None
    test: Amount = 0.1
    validation: Amount | Literal[0] = 0.1
    auxiliary: Amount = 0.2
    auxiliary_from: Literal["train", "test"] = "train"
    source: Amount | Literal[0] = 0.2
    source_data: str | None = None
    split_seed: int = 0


class ModelSection(Section):
    """Further keys are the parameters of the model."""

    model_config = ConfigDict(extra="allow")
    name: str = "small"
    cut: int = 2


class TrainingSection(Section):
    epochs: Repeats = 10
    min_steps: Annotated[int, Field(ge=0, lt=ENDLESS)] = 0
    clients: Count = 2
    participation: Share = 1.0
    class_share: Share | None = None
    average: Literal["epoch", "round"] = "epoch"
    batch_size: Annotated[int, Field(ge=2, lt=ENDLESS)] = 128
    lr: Positive = 0.05
    schedule: Literal["linear", "steps", "constant"] = "linear"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    augment: list[Literal["crop", "flip", "rotate"]] = []
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    fused: bool = False


class ActivationsSection(Section):
    images: Count = 256
    victims: Literal["test", "private"] = "test"
    epochs: list[Count] | None = None
    doublings: Annotated[int, Field(ge=0, le=20)] = 2
    rank_by: str = "aligned_mse"


class ForgedSection(Section):
    honest_runs: Annotated[int, Field(ge=1, le=1000)] = 5


class GanSection(Section):
    width: Annotated[int, Field(ge=2, le=512)] = 64
    steps: Repeats = 56_000
    batch_size: Annotated[int, Field(ge=2, le=MAX_IMAGES_AT_ONCE)] = 64
    lr: Positive = 2e-4
    critic_lr: Positive = 2e-4
    critic_steps: Count = 5


class ClassesSection(Section):
    people: bool = False
    private: Classes | None = None
    public: Classes | None = None
    public_data: str | None = None
    attacked: Count | None = None
    images_per_class: Annotated[int, Field(ge=1, le=MAX_IMAGES_AT_ONCE)] = 5
    extra_models: list[ModelSection] = []
    evaluator: ModelSection = ModelSection(name="resnet20")
    evaluator_images: Amount = 0.2
    evaluator_epochs: Repeats = 30
    evaluator_lr: Positive | None = None
    gan: GanSection = GanSection()


class RequestSection(Section):
    cpu: Annotated[int, Field(ge=1, le=MAX_CORES)] = 1
    gpu: Annotated[float, Field(ge=0)] | None = None
    time_limit: Positive | None = None

    @field_validator("gpu")
    @classmethod
    def _whole_above_one(cls, gpu: float | None) -> float | None:
        if gpu is not None and gpu > 1 and gpu % 1:
            raise ValueError("above 1, Ray takes only whole GPUs")
        return gpu


class ResourcesSection(Section):
    train: RequestSection = RequestSection()
    prepare: RequestSection = RequestSection()
    attack: RequestSection = RequestSection()
    score: RequestSection = RequestSection()
    slots: Count | None = None
    retries: Annotated[int, Field(ge=0)] = 2
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0
    autoscaling: bool = False


class Protocol(Section):
    name: Annotated[str, Field(min_length=1, max_length=100)] = "protocol"
    note: str = ""
    defenses: list[str] = []
    attacks: list[str] = []
    scores: list[str] = []
    plugins: list[str] = []
    skip_uninstalled: bool = False
    seeds: Count = 1
    accuracy_budget: Annotated[float, Field(ge=0, le=100)] = 3.0
    compute_budget: Annotated[float, Field(ge=0)] = 0.5
    store: str | None = None
    share_pictures: bool = False
    data: DataSection = DataSection()
    model: ModelSection = ModelSection()
    training: TrainingSection = TrainingSection()
    activations: ActivationsSection = ActivationsSection()
    classes: ClassesSection = ClassesSection()
    forged: ForgedSection = ForgedSection()
    defaults: dict[str, dict[str, Any]] = {}
    resources: ResourcesSection = ResourcesSection()


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A table's values by their dotted keys."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
