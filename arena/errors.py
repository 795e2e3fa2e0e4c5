"""Errors meant for the user, and pointing at the line of a plugin that caused one."""

import difflib
import inspect
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# Frames in these packages are the scene of a plugin's fault, not its cause.
_LIBRARIES = ("arena", "torch", "numpy", "ray", "importlib", "contextlib", "dataclasses", "copy")
_BUILT_IN_PLUGINS = ("arena.attacks.", "arena.defenses.")


class InputError(ValueError):
    """Something the user gave cannot be used. The message is complete without a traceback."""


class StageError(RuntimeError):
    """A stage cannot give a result. The message is complete without a traceback."""


class Diverged(StageError):
    """Training gave no usable model. The same stage would do so again."""


def require(condition: bool, message: str) -> None:
    """Refuse a parameter, typically from a plugin's `__post_init__`."""
    if not condition:
        raise InputError(message)


def unknown(what: str, name: object, choices: Iterable[object]) -> InputError:
    valid = [str(choice) for choice in choices]
    close = difflib.get_close_matches(str(name), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {what} {name!r}.{hint} Choices: {', '.join(valid) or '(none)'}")


def location(function: Callable[..., Any]) -> str:
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def explain(error: BaseException) -> str:
    """One line on what went wrong, led by the plugin line that was running."""
    if isinstance(error, StageError):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    culprit: tuple[str, int] | None = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if module.split(".")[0] in _LIBRARIES and not module.startswith(_BUILT_IN_PLUGINS):
            continue
        # Follow calls among the plugin's own files, but not into the libraries they use.
        if culprit is None or Path(file).is_relative_to(Path(culprit[0]).parent):
            culprit = (file, line)
    where = f"{culprit[0]}:{culprit[1]}: " if culprit else ""
    return f"{where}{type(error).__name__}: {error}"
