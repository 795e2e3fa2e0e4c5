"""A JSON form of any value, which changes whenever code that uses it could behave differently."""

import copyreg
import dis
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from arena.hashing import checksum, digest
from arena.plugins.memory import is_remembering, remembered
from arena.plugins.registry import is_built_in, versions_of

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def is_interactive(value: Any) -> bool:
    """Whether it was defined in a script, a notebook or a function, and so has no file to hash."""
    module = sys.modules.get(value.__module__)
    if value.__module__ in sys.builtin_module_names:
        return False
    local = "<locals>" in value.__qualname__
    return value.__module__ == "__main__" or local or not hasattr(module, "__file__")


def _is_users(module: str) -> bool:
    """Whether the module is a file that its user may edit, and not part of an installation."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        with suppress(ImportError, ValueError):  # It is imported only when a function runs.
            file = getattr(importlib.util.find_spec(module), "origin", None)
    if module.split(".")[0] in ("arena", "__main__") or not str(file).endswith(".py"):
        return False
    parts = Path(str(file)).parts
    installed = "site-packages" in parts or any(map(Path(str(file)).is_relative_to, _INSTALLED))
    return not installed


class Described:
    """A large value that never changes, so that it is described only once and never copied."""

    def __init__(self, title: str, value: Any, description: Any, describer: "Describer") -> None:
        self.title, self.value = title, value
        self.digest, self.modules = digest(description), frozenset(describer.modules)

    def __deepcopy__(self, memo: object) -> "Described":
        return self

    def __repr__(self) -> str:
        return f"<{self.title}>"


class Describer:
    """Describes interactive code by its bytecode and globals, and code in files by its name."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        """The user's modules that were named, and whose text therefore matters too."""

    def _name(self, module: str | None) -> None:
        if module and _is_users(module):
            self.modules.add(module)

    def __call__(self, value: Any, seen: frozenset[int] = frozenset()) -> Any:
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, Described):
            self.modules |= value.modules
            return value.digest
        if isinstance(value, bytes | complex | range | slice | Enum | PurePath | torch.dtype):
            return repr(value)
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray | np.generic):
            return [value.shape, checksum(value.tobytes())]
        if isinstance(value, list | tuple):
            return [self(item, seen) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(digest(self(item, seen)) for item in value)
        if isinstance(value, ModuleType):
            self._name(value.__name__)
            return value.__name__
        if isinstance(value, CodeType):
            for module in _imported_by(value):
                self._name(module)
            return [value.co_code.hex(), value.co_names, self(value.co_consts, seen)]
        if isinstance(value, dict):
            return {str(key): self(item, seen) for key, item in value.items()}
        if isinstance(value, staticmethod | classmethod):
            return self(value.__func__, seen)
        if isinstance(value, property):
            return self(value.fget, seen)
        if isinstance(value, functools.partial):
            return self([value.func, value.args, value.keywords], seen)
        name = getattr(value, "__qualname__", type(value).__qualname__)
        if id(value) in seen:
            return name
        if not isinstance(value, type | FunctionType):
            return self._instance(value, name, seen | {id(value)})
        if not is_remembering():
            return self._code(value, name, seen | {id(value)})
        description, modules = _described(value)
        self.modules |= modules
        return description

    def _instance(self, value: Any, name: str, seen: frozenset[int]) -> Any:
        if isinstance(value, MethodType):
            return self([value.__func__, value.__self__], seen)
        if isinstance(value, BuiltinMethodType) and not isinstance(
            value.__self__, ModuleType | None
        ):
            return [name, self(value.__self__, seen)]
        if hasattr(value, "__wrapped__"):
            return self(value.__wrapped__, seen)
        state = getattr(value, "__dict__", None)
        if state is None:  # Slots, or state kept in C, as a generator's or a pattern's is.
            with suppress(Exception):
                reduce = copyreg.dispatch_table.get(type(value), lambda v: v.__reduce_ex__(4))
                if not isinstance(parts := reduce(value), str):
                    state = [list(p) if isinstance(p, Iterator) else p for p in parts[1:]]
        if is_built_in(type(value)):
            return [versions_of(type(value)), self(state, seen)]
        return [name, self([type(value), state], seen), *versions_of(type(value))]

    def _code(self, value: Any, name: str, seen: frozenset[int]) -> Any:
        if hasattr(value, "__wrapped__"):
            self._name(getattr(value, "__globals__", {}).get("__name__"))  # The decorator's.
            if getattr(value, "__globals__", {}).get("__name__") != "__main__":
                return self(value.__wrapped__, seen)
        if not is_interactive(value):
            self._name(value.__module__)
            return name
        if isinstance(value, type):
            bases = [self(base, seen) for base in value.__bases__]
            # Dunder values hold bookkeeping, such as line numbers, that does not affect behaviour.
            return {
                key: self(member, seen)
                for key, member in vars(value).items()
                if not key.startswith(("__", "_abc")) or isinstance(member, FunctionType)
            } | {f"base {i}": base for i, base in enumerate(bases) if isinstance(base, dict)}
        used = {n: value.__globals__[n] for n in _names(value.__code__) if n in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return self([value.__code__, value.__defaults__, value.__kwdefaults__, used, cells], seen)


@remembered
def _described(code: type | FunctionType) -> tuple[Any, set[str]]:
    describe = Describer()
    return describe(code), describe.modules


def _names(code: CodeType) -> set[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def _imported_by(code: CodeType) -> list[str]:
    """The modules that a function imports when it runs, and what it takes from them."""
    modules = []
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            modules.append(package := step.argval)
        elif step.opname == "IMPORT_FROM":
            modules.append(f"{package}.{step.argval}")
    return modules
