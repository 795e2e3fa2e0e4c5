"""A board's id: a hash of every resolved value that decides its scores."""

from arena.api.attack import Attack
from arena.engine.stages.graph import Setting
from arena.engine.stages.stage import RESULT_VERSION
from arena.hashing import digest
from arena.plugins import registry
from arena.plugins.identity import identify
from arena.tracks.catalogue import TRACKS


def board_id(setting: Setting) -> str:
    """It is equal for protocols whose results may be compared, whoever plays in them.

    A value counts whether it was typed or is a default, so a changed default starts a new board.
    """
    protocol, attacks = setting.protocol, registry.registered(Attack)
    return digest(
        RESULT_VERSION,
        setting.splits.fingerprint,
        [(identify(model), cut) for model, cut in setting.models],
        protocol.training.model_dump(),
        {track.name: rules for track in TRACKS if (rules := track.rules(setting))},
        {name: values for name, values in protocol.defaults.items() if name in attacks and values},
    )[:12]
