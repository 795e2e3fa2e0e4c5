"""The attack contract."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from arena.api.context import Context
from arena.api.views import ClassView


class Preparation:
    """Costly groundwork on a `ClassView`, run as its own stage and shared by equal instances."""

    def run(self, view: ClassView, ctx: Context) -> Any:
        """Return tensors, numbers and containers of them, such as state dicts."""
        raise NotImplementedError


class Attack:
    """Subclass as a dataclass and annotate `view` with the view that the attacker has."""

    adaptive = True
    """False labels an attacker that ignores the defense."""
    targets = 1
    """How many models a `ClassView` holds."""
    queries = 100_000
    """What a `LabelView` answers for each image that is to be returned."""
    budget_parameter: str | None = None
    """The field that buys more effort, such as "steps". The arena may double it."""

    def needs(self) -> Mapping[str, Preparation]:
        """Groundwork whose results appear in `ctx.prepared` under the same names."""
        return {}

    def unopposed(self) -> "Attack":
        """An attack that does the same where `encode` is just `client`, and shares its stage."""
        return self

    def run(self, view: Any, ctx: Context) -> Tensor:
        """Return an image in [0, 1] for each of the view's `activations` or `labels`."""
        raise NotImplementedError
