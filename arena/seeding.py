"""Named random streams over the global generators that plugins draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from arena.hashing import digest


def stream_seed(*name: object) -> int:
    return int(digest(*name)[:8], 16)


def generator(*name: object) -> torch.Generator:
    return torch.Generator().manual_seed(stream_seed(*name))


def random_state() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def stream(*name: object) -> Iterator[None]:
    """Draw from the named stream inside the block, and carry on with the old one after it."""
    before = random_state()
    seed = stream_seed(*name)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():  # torch.manual_seed would format a stack trace for each device.
        torch.cuda.manual_seed_all(seed)
    try:
        yield
    finally:
        set_random_state(before)
