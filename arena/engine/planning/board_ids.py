"""A board's id: a hash of every resolved value that decides its scores."""

from arena.api.attack import Attack
from arena.engine.stages.graph import ResolvedProtocol
from arena.engine.stages.stage import RESULT_VERSION
from arena.hashing import digest
from arena.plugins import registry
from arena.plugins.entrants import configurable
from arena.plugins.identity import identify
from arena.tracks.catalogue import TRACKS


def board_id(resolved: ResolvedProtocol) -> str:
    """It is equal for protocols whose results may be compared, whoever plays in them.

    A value counts whether it was typed or is a default, so a changed default starts a new board.
    """
    protocol, plugins = resolved.protocol, configurable()
    # A built-in's budget is the same rule whether or not a user's plugin has taken its name.
    own_names = {other: name for name, other in registry.shadowed().items()}
    budgets = [
        (own_names.get(name, name), registry.is_built_in(plugins[name]), values)
        for name, values in protocol.defaults.items()
        if issubclass(plugins[name], Attack) and values
    ]
    return digest(
        RESULT_VERSION,
        resolved.splits.fingerprint,
        [(identify(model), cut) for model, cut in resolved.models],
        protocol.training.model_dump(),
        {track.name: rules for track in TRACKS if (rules := track.rules(resolved))},
        sorted(map(digest, budgets)),
    )[:12]
