"""Pretrained networks from timm (Wightman, 2019) by name, such as `timm/resnet18.a1_in1k`.

timm is imported, and weights are downloaded, only once such a model is named.
"""

import copy
import difflib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import dry_run
from arena.api.model import Model, Normalize
from arena.errors import InputError, StageError, require
from arena.hashing import checksum
from arena.plugins.registry import PRETRAINED_PREFIX, declare, name_of
from arena.seeding import stream

HUB_TIMEOUT_SECONDS = 10
# ImageNet's, per channel.
PHOTO_MEAN, PHOTO_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class Pretrained(Model):
    """A pretrained network with a new classifier.

    Images are scaled to `size`×`size` inside it; by default, to what it was pretrained on.
    The first `frozen` blocks keep their weights: a rate that suits the rest can wreck a stem.
    """

    name: ClassVar[str]
    size: int | None = None
    frozen: int = 0
    weights_hash: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require(self.size is None or 8 <= self.size <= 1024, "size must be from 8 to 1024")
        require(self.frozen >= 0, "frozen must be at least 0")
        self.weights_hash = _weights(self.name)[1]

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        require(channels in (1, 3), "a pretrained model takes grey or RGB images")
        if _weights(self.name)[1] != self.weights_hash:
            raise StageError(
                f"This machine has other weights for {self.name} than the one that began the run; "
                "delete the older ones from the Hugging Face cache"
            )
        blocks = copy.deepcopy(_blocks(self.name, self.size))
        for block in blocks[: self.frozen]:
            block.requires_grad_(False)
        return blocks

    def __reduce__(self) -> tuple[Any, ...]:
        # Its class cannot be imported, and a worker must get the driver's hash, not its own.
        return _blank, (self.name,), vars(self)


@functools.cache
def pretrained(name: str) -> type[Pretrained]:
    """The model class that bears this name."""
    return declare(type(name, (Pretrained,), {"name": name, "__module__": __name__}), name, 1)


def _blank(name: str) -> Pretrained:
    return object.__new__(pretrained(name))


def architecture_of(model: Model) -> object:
    """Equal for models that differ only in their parameters or their pretrained weights."""
    name = name_of(type(model))
    if isinstance(model, Pretrained):
        return name.removeprefix(PRETRAINED_PREFIX).partition(".")[0]
    return name if type(model).__module__.startswith("arena.") else type(model)


def whole_network(name: str, download: bool) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """The network with its own classifier, and what maps images in [0, 1] to its input."""
    config = _config(name)
    side = config.input_size[-1] if config.fixed_input_size else None
    entrance = _Entrance(config.mean, config.std, side)
    network = _network(name, _weights(name)[0] if download else None)
    return network, lambda x: entrance.to(x.device)(x)


def _config(name: str) -> Any:
    try:
        import timm
    except ImportError as error:
        raise InputError("it needs timm: pip install 'inversion-arena[timm]'") from error
    short = name.removeprefix(PRETRAINED_PREFIX)
    known = timm.list_pretrained()
    if short not in known:
        tagged = [other for other in known if other.startswith(f"{short}.")]
        close = tagged[:1] or difflib.get_close_matches(short, known, n=1)
        hint = f" Did you mean '{PRETRAINED_PREFIX}{close[0]}'?" if close else ""
        raise InputError(f"timm has no weights of that name.{hint} See timm.list_pretrained()")
    config = timm.get_pretrained_cfg(short)
    assert config is not None
    require(config.input_size[0] == 3, "only networks pretrained on RGB images can be used")
    return config


def _weights_file(name: str) -> Path | None:
    """The file in the Hugging Face cache. If it is not there yet, only a real run fetches it."""
    config = _config(name)
    import huggingface_hub as hub

    repository, file = config.hf_hub_id, config.hf_hub_filename or ""
    refusal = "its weights are not published as safetensors, and nothing else is ever read"
    require(bool(repository), refusal)
    file = file if file.endswith(".safetensors") else "model.safetensors"
    if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    if dry_run.CURRENT.get():
        return None
    try:
        # Without a network this fails at once, where the download would keep retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=HUB_TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(
            f"cannot download {file} from {repository} on Hugging Face ({reason}). Weights are "
            "read only as safetensors. Without a network, copy them into its cache (HF_HOME)"
        ) from error


@functools.cache
def _weights(name: str) -> tuple[dict[str, Tensor], str]:
    """The state dict, and the hash of the very bytes that it was read from."""
    if (path := _weights_file(name)) is None:
        return _made_up_weights(name), "made up"
    try:
        content = path.read_bytes()
        return safetensors.torch.load(content), checksum(content)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} ({error}); delete it to download it again") from error


def _made_up_weights(name: str) -> dict[str, Tensor]:
    dry = dry_run.CURRENT.get()
    assert dry is not None
    weights: dict[str, Tensor] = _network(name, None).state_dict()
    dry.made_up, dry.downloads[name] = True, sum(weight.nbytes for weight in weights.values())
    dry.undo.callback(_weights.cache_clear)
    dry.undo.callback(_blocks.cache_clear)
    return weights


def _network(name: str, weights: dict[str, Tensor] | None, **options: Any) -> Any:
    import timm

    # Given the weights, timm fetches nothing, but still fits position embeddings to the size.
    overlay = {"state_dict": dict(weights or {}), "custom_load": False}
    with stream("pretrained"):  # A first use must draw no more from the caller than a later one.
        network: Any = timm.create_model(
            name.removeprefix(PRETRAINED_PREFIX),
            pretrained=weights is not None,
            pretrained_cfg_overlay=overlay,
            **options,
        )
    network.pretrained_cfg.pop("state_dict", None)
    return network.eval()


class _Entrance(nn.Module):
    """Normalises and scales images. A grey channel is broadcast to three."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], side: int | None) -> None:
        super().__init__()
        self.side, self.normalise = side, Normalize(3)
        self.normalise.mean.copy_(torch.tensor(mean).view(-1, 1, 1))
        self.normalise.std.copy_(torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.normalise(x)
        if self.side is not None:
            shrinks = max(x.shape[2:]) > self.side
            x = F.interpolate(x, (self.side, self.side), mode="bilinear", antialias=shrinks)
        return x


@functools.cache
def _blocks(name: str, size: int | None) -> list[nn.Module]:
    config = _config(name)
    side = size or config.input_size[-1]
    options = {"img_size": side} if config.fixed_input_size else {}
    network = _network(name, _weights(name)[0], **options)
    with stream("pretrained"), torch.no_grad():
        network.reset_classifier(0)
        first, *others = _cut_up(network, torch.randn(2, 3, side, side))
    # A split model standardises its images, so they arrive as photographs in standard units.
    mean = [(own - m) / s for own, m, s in zip(config.mean, PHOTO_MEAN, PHOTO_STD, strict=True)]
    std = [own / s for own, s in zip(config.std, PHOTO_STD, strict=True)]
    blocks: list[nn.Module] = [nn.Sequential(_Entrance(mean, std, side), *first), *others]
    return [block.train() for block in blocks]


@dataclass(frozen=True)
class _Call:
    path: str
    given: Tensor | None
    """None if the layer needed more than one tensor."""
    returned: Any


def _layers(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The network's children, with plain rows of layers opened."""
    for name, child in network.named_children():
        if isinstance(child, nn.ModuleList) or type(child).forward is nn.Sequential.forward:
            yield from ((f"{name}.{inner}", layer) for inner, layer in child.named_children())
        else:
            yield name, child


def _calls(network: nn.Module, method: str, x: Tensor) -> tuple[list[_Call], Tensor]:
    calls = []

    def record(path: str, _: nn.Module, arguments: Any, keywords: Any, returned: Any) -> None:
        given = [value for value in (*arguments, *keywords.values()) if value is not None]
        alone = len(given) == 1 and isinstance(given[0], Tensor)
        calls.append(_Call(path, given[0] if alone else None, returned))

    with ExitStack() as hooks:
        for path, layer in _layers(network):
            hook = functools.partial(record, path)
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        return calls, getattr(network, method)(x)


class _Skip(nn.Module):
    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x


class _Remnant(nn.Module):
    """One of a network's methods, with some of its layers taken out."""

    def __init__(self, network: nn.Module, method: str, without: Sequence[_Call]) -> None:
        super().__init__()
        skips = {id(network.get_submodule(call.path)): _Skip() for call in without}
        self.network, self.method = copy.deepcopy(network, skips), method

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = getattr(self.network, self.method)(x)
        return out


def _cut_up(network: nn.Module, probe: Tensor) -> list[nn.Sequential]:
    """A row of blocks that computes the network's pooled features.

    The last layers of the body that each only feed the next are taken out, and each that has a
    weight matrix begins a block. The network's own code does what comes before and after them,
    such as adding position embeddings, and pooling.
    """
    body, maps = _calls(network, "forward_features", probe)
    head, features = _calls(network, "forward_head", maps)
    start, flowing = len(body), maps
    while start and body[start - 1].returned is flowing:
        if (given := body[start - 1].given) is None:
            break
        start, flowing = start - 1, given
    blocks = []
    if flowing is not probe:
        blocks.append(nn.Sequential(_Remnant(network, "forward_features", [*body[start:], *head])))
    for call in body[start:]:
        layer = network.get_submodule(call.path)
        if not blocks or any(weight.ndim > 1 for weight in layer.parameters()):
            blocks.append(nn.Sequential())
        blocks[-1].append(layer)
    pooling = _Remnant(network, "forward_head", body)
    for name, _ in network.named_parameters(recurse=False):  # Embeddings, which the stem holds.
        setattr(pooling.network, name, None)
    blocks.append(nn.Sequential(pooling))
    faithful = torch.allclose(nn.Sequential(*blocks)(probe), features, rtol=1e-3, atol=1e-5)
    require(faithful, "its layers do not form a row that can be cut")
    return blocks
