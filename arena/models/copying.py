"""A private copy of a user's model, however it was pruned, wrapped, patched or compiled."""

import copy
import gc
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from arena.errors import InputError, explain

_DEEPEST = 8


class _Shared(BaseException):
    """A model's `except Exception` cannot swallow this."""


class _Intercepting(TorchFunctionMode):
    """This mode hands every call of a torch function to `handler`, which makes the call."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self.handler(function, args, kwargs or {})


def _detaching(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """This copies computed tensors too, such as the weights that pruning and weight_norm derive."""
    if function is Tensor.__deepcopy__ and not args[0].is_leaf:
        return args[0].detach().clone()
    return function(*args, **kwargs)


def private_copy(model: nn.Module) -> nn.Module:
    """What cannot be copied, such as a lock or an open file, is shared."""
    modules = {id(module): module for module in model.modules()}
    try:
        with _Intercepting(_detaching), torch.no_grad():
            memo = {
                id(value): value
                for module in modules.values()
                for name, value in vars(module).items()
                if name not in vars(nn.Identity()) and not _can_be_copied(value, modules)
            }
            twin = copy.deepcopy(model, memo)
            _Rebinder(memo).rebind_all()
    except Exception as error:
        raise InputError(
            f"Cannot copy the model, to leave yours as it is: {explain(error)}"
        ) from error
    return twin


def _can_be_copied(value: Any, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return False
    return True


class _Rebinder:
    """deepcopy shares functions, so a patched `forward` or a hook would still run the original."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.memo = memo
        self.copies: set[int] = set()

    def rebind_all(self) -> None:
        """A function may capture objects that were not copied yet, so this takes several rounds."""
        while fresh := [
            twin
            for key, twin in self.memo.items()
            if key not in (id(twin), id(self.memo)) and id(twin) not in self.copies
        ]:
            self.copies.update(map(id, fresh))
            for twin in fresh:
                if isinstance(twin, partial):
                    state = *self._held((twin.func, twin.args)), twin.keywords, vars(twin)
                    twin.__setstate__(state)  # type: ignore[attr-defined]
                elif isinstance(twin, list):
                    twin[:] = map(self._held, twin)
                elif not isinstance(twin, FunctionType | MethodType):
                    members = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
                    for key, member in list(members.items()):
                        if (new := self._held(member)) is not member:
                            members[key] = new

    def _held(self, value: Any) -> Any:
        """A member of a copy needs rebinding only if deepcopy shared it, wholly or in part."""
        if isinstance(value, MethodType):
            return MethodType(self.rebound(value.__func__), value.__self__)
        if type(value) is tuple:
            return tuple(map(self._held, value))
        return self.rebound(value) if isinstance(value, FunctionType | weakref.ref) else value

    def rebound(self, value: Any) -> Any:
        """Return the value as the copy must see it. A value that leads to no model stays shared."""
        if _is_compiled(value):  # Hooks do not work in compiled code, so the copy runs eagerly.
            return self.rebound(value._torchdynamo_orig_callable)
        if id(value) in self.memo or not self._leads_to_model(value):
            return self.memo.get(id(value), value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, weakref.ref):
            return weakref.ref(self.rebound(value()))
        if not _can_be_copied(value, self.memo):
            return value
        return self._held(copy.deepcopy(value, self.memo))

    def _function(self, old: FunctionType) -> Any:
        cells = {id(cell): CellType() for cell in old.__closure__ or ()}
        new = FunctionType(old.__code__, dict(old.__globals__), closure=tuple(cells.values()))
        self.memo[id(old)] = new  # It may capture itself.
        self.copies.add(id(new))
        for cell in old.__closure__ or ():
            with suppress(ValueError):  # A cell may be empty.
                cells[id(cell)].cell_contents = self.rebound(cell.cell_contents)
        new.__globals__.update({key: self.rebound(one) for key, one in _globals_of(old).items()})
        new.__defaults__ = tuple(map(self.rebound, old.__defaults__ or ()))
        new.__kwdefaults__ = {k: self.rebound(one) for k, one in (old.__kwdefaults__ or {}).items()}
        vars(new).update(vars(old))
        return new

    def _leads_to_model(self, value: Any) -> bool:
        level, seen = [value], set(self.copies)
        for _ in range(_DEEPEST):
            fresh = {id(one): one for one in level if id(one) not in seen}
            for key, one in fresh.items():
                if issubclass(type(one), nn.Module) or self.memo.get(key, one) is not one:
                    return True
            seen.update(fresh)
            level = [member for one in fresh.values() for member in _referents(one)]
        return False


def _is_compiled(value: Any) -> bool:
    home = type(value) is FunctionType and value.__globals__.get("__name__")
    return home == "torch._dynamo.eval_frame" and hasattr(value, "_torchdynamo_orig_callable")


def _referents(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        captured = value.__closure__, value.__defaults__, value.__kwdefaults__
        return [*gc.get_referents(*captured), *_globals_of(value).values()]
    if issubclass(type(value), weakref.ref):
        return [value()]
    return [] if issubclass(type(value), type | ModuleType) else gc.get_referents(value)


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function names, unless it belongs to torch or to Python."""

    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        yield from (n for one in code.co_consts if isinstance(one, CodeType) for n in names(one))

    scope = function.__globals__
    if scope.get("__name__", "").partition(".")[0] in {"torch", *sys.stdlib_module_names}:
        return {}
    return {name: scope[name] for name in names(function.__code__) if name in scope}


@contextmanager
def guarded(model: nn.Module) -> Iterator[None]:
    """Refuse any use of this model, so that a copy that still reaches it cannot change it."""
    named = [*model.named_modules(), *model.named_parameters(), *model.named_buffers()]
    names = {id(part): name or "forward" for name, part in named}

    def check(*used: Any) -> None:
        for part in used:
            if id(part) in names:
                raise _Shared(names[id(part)])

    def checking(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        check(*args, *kwargs.values())
        return function(*args, **kwargs)

    hook = nn.modules.module.register_module_forward_pre_hook(lambda layer, _: check(layer))
    try:
        with hook, _Intercepting(checking), warnings.catch_warnings(action="ignore"):
            yield
    except _Shared as shared:
        raise InputError(
            f"Cannot copy the model, to leave yours as it is: the copy still uses your model's "
            f"{shared}, through a global, a class or an object that cannot be copied. Reach it "
            "through self, or audit the model before it is patched"
        ) from None


def unwrapped(model: nn.Module) -> tuple[nn.Module, str]:
    """Undo torch.compile and DataParallel, and return the prefix that they give the layers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        name = "module"
    elif isinstance(getattr(model, "_orig_mod", None), nn.Module):
        name = "_orig_mod"
    else:
        return model, ""
    inner, prefix = unwrapped(getattr(model, name))
    return inner, f"{name}.{prefix}"
