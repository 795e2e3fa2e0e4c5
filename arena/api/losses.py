"""Loss terms that a defense adds from inside its forward pass."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Terms = list[tuple[str, Tensor]]
"""Each term comes after the file and line that added it."""
_terms: ContextVar[Terms | None] = ContextVar("terms", default=None)


def add_loss(term: Tensor) -> None:
    """Add a scalar, or a value for each image, to the loss of the training step that is running.

    Call it from `release`, `server_restore` or a layer's `forward`. It does nothing in any other
    pass, such as an attacker's.
    """
    if torch.is_grad_enabled() and (terms := _terms.get()) is not None:
        caller = sys._getframe(1)
        terms.append((f"{caller.f_code.co_filename}:{caller.f_lineno}", term))


@contextmanager
def collecting_losses() -> Iterator[Terms]:
    terms: Terms = []
    token = _terms.set(terms)
    try:
        yield terms
    finally:
        _terms.reset(token)
