"""Checks for NaN and infinity that make no step wait for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from arena.errors import StageError

Fault = tuple[type[StageError], str]
_pending: ContextVar[dict[Fault, Tensor] | None] = ContextVar("pending", default=None)


def _is_spoilt(values: Tensor) -> Tensor:
    """Only finite values give zero when multiplied by it, and this is faster than `isfinite`."""
    return (values.detach() * 0).sum().isnan()


def require_finite(values: Tensor, fault: Fault, given: Tensor | None = None) -> None:
    """Raise the fault unless the values are finite, or what they were computed from was not."""
    spoilt, pending = _is_spoilt(values), _pending.get()
    if spoilt.is_cpu and not spoilt:
        return
    if given is not None:
        spoilt = spoilt > _is_spoilt(given)
    if pending is None or spoilt.is_cpu:
        _raise_first({fault: spoilt})
    else:
        pending[fault] = pending[fault] | spoilt if fault in pending else spoilt


@contextmanager
def checking_later() -> Iterator[None]:
    """Leave the checks' answers on the GPU until the block ends, or until `raise_pending`."""
    token = _pending.set({})
    try:
        yield
    except Exception:
        raise_pending()  # A NaN that went unnoticed is the likely cause, and names the culprit.
        raise
    else:
        raise_pending()
    finally:
        _pending.reset(token)


def raise_pending() -> None:
    _raise_first(_pending.get() or {})


def _raise_first(checks: dict[Fault, Tensor]) -> None:
    for (error, message), failed in checks.items():
        if failed:
            raise error(message)
