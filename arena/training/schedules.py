"""How the learning rate rises and falls in a phase. Each function gives a share of its peak."""

from typing import Literal

Schedule = Literal["linear", "steps", "constant"]
RISING_SHARE = 0.15


def decay(progress: float, schedule: Schedule = "steps") -> float:
    """The fall alone. ResSFL's `steps` divide the rate by five at 30%, 60% and 80% of the run."""
    if schedule == "steps":
        return 0.2 ** sum(progress >= milestone for milestone in (0.3, 0.6, 0.8))
    return min(1.0, (1 - progress) / (1 - RISING_SHARE)) if schedule == "linear" else 1.0


def warm_up(done: int, rounds: int, epochs: int, schedule: Schedule) -> float:
    """The rise alone, after `done` rounds. It starts above zero, so that no step is wasted."""
    rising = {"linear": RISING_SHARE * epochs * rounds, "steps": rounds, "constant": 1}[schedule]
    return min(1.0, (done + 1) / rising)
